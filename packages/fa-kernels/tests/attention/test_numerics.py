"""Values that strain the online softmax, and above all its speculative form."""

import pytest
import torch

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
MASKS = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def with_logits(fa, logits, **dtype):
    """q, k and v for which every query's logit for key j is logits[j], give or take 0.1."""
    q, k, v = fa.qkv(130, len(logits), heads=(2, 1), **dtype)
    q, k = q / 4, k / 4
    q[..., 0] = 8
    k[0, :, 0, 0] = logits
    return q, k, v


@DTYPES
@MASKS
def test_wide_logits(fa, dtype, causal):
    q, k, v = fa.qkv(200, 900, heads=(2, 1), d=128, dtype=dtype)
    for width in (4, 16, 200):
        fa.check_dense(q * width, k, v, causal=causal)


@DTYPES
def test_logits_that_rise_or_fall_from_tile_to_tile(fa, dtype):
    for span in (-400, -40, -12, 12, 40, 400):
        fa.check_dense(*with_logits(fa, torch.linspace(0, span, 1000), dtype=dtype))


@DTYPES
def test_one_key_far_above_the_rest(fa, dtype):
    for key in (0, 400, 799):
        for height in (9, 12, 36, 40, 100):
            logits = torch.zeros(800)
            logits[key] = height
            fa.check_dense(*with_logits(fa, logits, dtype=dtype))


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_huge_and_tiny_values_under_rising_logits(fa, size):
    for span in (-60, -36, 0, 36, 60):
        q, k, v = with_logits(fa, torch.linspace(0, span, 1000))
        fa.check_dense(q, k, v * size)


def test_rows_whose_first_tile_is_wholly_masked(fa):
    # Keys are walked from the last, which a window hides from a tile's upper rows. The logits
    # are far below 0, so a row that took 0 for its reference would underflow.
    q, k, v = with_logits(fa, torch.full((700,), -300.0))
    for window in [(40, 0), (300, 0)]:
        fa.check_dense(q, k, v, window_size=window)
    fa.check_dense(q, k, v, causal=True)


@MASKS
def test_133120_everywhere(fa, causal):
    q, k, v = (tensor.fill_(133120) for tensor in fa.qkv(300, 500))
    out, lse = fa.dense(q, k, v, causal=causal)
    assert (out == 133120).all()
    torch.testing.assert_close(lse, torch.full_like(lse, 8 * 133120.0**2))


def test_nan_in_an_input_reaches_only_the_rows_that_use_it(fa):
    q, k, v = fa.qkv(200, 500)
    q[0, 7, 0, 0] = k[0, 3, 1, 0] = torch.nan
    expected = torch.zeros(200, 4, dtype=torch.bool, device=fa.device)
    expected[7, 0] = expected[:, 2:] = True
    assert torch.equal(fa.dense(q, k, v)[0][0].isnan().any(dim=-1), expected)
