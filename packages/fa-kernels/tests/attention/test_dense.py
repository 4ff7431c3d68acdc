"""flash_attn_func: sizes, masks and score modifiers."""

import pytest
import torch

import fa_kernels

MASKS = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@MASKS
@pytest.mark.parametrize("d", [64, 128, 192, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_every_default_kernel(fa, dtype, d, causal):
    fa.check_dense(*fa.qkv(300, 421, d=d, dtype=dtype), causal=causal)


@MASKS
def test_lengths_around_the_tile_edges(fa, causal):
    for seq_q, seq_k in [(1, 1), (1, 385), (127, 129), (128, 128), (129, 64), (257, 193), (400, 3)]:
        fa.check_dense(*fa.qkv(seq_q, seq_k, batch=2), causal=causal)


@MASKS
@pytest.mark.parametrize("tiles", [4, 5])
def test_more_tiles_than_the_gpu_runs_at_once(fa, tiles, causal):
    batch = 2 if fa.device == "cpu" else 70
    fa.check_dense(*fa.qkv(128 * tiles - 7, batch=batch), causal=causal)


@pytest.mark.parametrize("heads", [(3, 3), (6, 1), (6, 2)], ids=str)
def test_query_heads_read_their_own_kv_head(fa, heads):
    fa.check_dense(*fa.qkv(140, batch=2, heads=heads), causal=True)


@pytest.mark.parametrize("sizes", [(8, 40, 56), (72, 96), (136, 184), (200, 248)], ids=str)
def test_head_sizes_between_the_tile_widths(fa, sizes):
    for d in sizes:
        # Each head lies in a wider one whose other columns are NaN.
        wide = fa.qkv(150, 170, d=d + 8)
        for tensor in wide:
            tensor[..., d:] = torch.nan
        fa.check_dense(*(tensor[..., :d] for tensor in wide))


@pytest.mark.parametrize(("d", "d_value"), [(192, 128), (64, 24)])
def test_values_narrower_than_keys(fa, d, d_value):
    out, _ = fa.check_dense(*fa.qkv(200, 260, d=d, d_value=d_value), causal=d == 192)
    assert out.shape[-1] == d_value


@pytest.mark.parametrize(
    "windows",
    [[(0, 0), (17, 0), (200, 3), (5, 300), (2**40, 2**31 - 1)], [(0, -1), (140, -1)], [(-1, 70)]],
    ids=["both", "left", "right"],
)
def test_windows(fa, windows):
    for window in windows:
        for seq_q, seq_k in [(400, 400), (130, 450), (450, 130)]:
            fa.check_dense(*fa.qkv(seq_q, seq_k, heads=(2, 1)), window_size=window)


def test_causal_overrides_the_right_bound(fa):
    fa.check_dense(*fa.qkv(200), causal=True, window_size=(50, 9))


def test_a_window_never_reads_the_tiles_that_it_hides(fa):
    q, k, v = fa.qkv(100, 1200)
    expected = fa.check_dense(q, k, v, causal=True, window_size=(100, 0))
    k[:, :768] = v[:, :768] = torch.nan
    assert torch.equal(fa.dense(q, k, v, causal=True, window_size=(100, 0))[0], expected[0])


def test_causal_with_34_queries_and_one_key(fa):
    q, k, v = fa.qkv(34, 1)
    out, lse = fa.check_dense(q, k, v, causal=True)
    assert not out[:, :33].any()
    assert lse[..., :33].isneginf().all()
    assert torch.equal(out[:, 33], v[:, 0].repeat_interleave(2, dim=1))


@MASKS
@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (1, 0, 0)])
def test_empty_axes(fa, batch, seq_q, seq_k, causal):
    out, lse = fa.dense(*fa.qkv(seq_q, seq_k, batch=batch), causal=causal)
    assert (out.shape, lse.shape) == ((batch, seq_q, 4, 64), (batch, 4, seq_q))
    assert not out.any()
    assert lse.isneginf().all()


def test_any_softmax_scale(fa):
    for scale in (0.37, 0.0, -0.2, 1e-50):
        fa.check_dense(*fa.qkv(200, 150), softmax_scale=scale, causal=True)


def test_softcap(fa):
    q, k, v = fa.qkv(150, 300)
    for softcap in (2.0, 30.0):
        fa.check_dense(q * 8, k, v, softcap=softcap)


@MASKS
def test_alibi(fa, causal):
    for shape in [(4,), (2, 4)]:
        slopes = fa.randn(*shape, dtype=torch.float32).abs() / 4
        fa.check_dense(*fa.qkv(150, 300, batch=2), alibi_slopes=slopes, causal=causal)


def test_sinks_from_absent_to_overwhelming(fa):
    sinks = torch.tensor([-torch.inf, 0.5, 6, 300], device=fa.device)
    fa.check_dense(*fa.qkv(200, 150), sinks=sinks, causal=True)
    fa.check_dense(*fa.qkv(200, 150), sinks=sinks.bfloat16(), causal=True)


def test_flash_attention_2s_positional_order_and_return_values(fa_default):
    q, k, v = fa_default.qkv(70)
    out, lse = fa_default.check_dense(q, k, v, softmax_scale=0.2, causal=True, window_size=(9, 0))
    arguments = (q, k, v, 0.0, 0.2, True, [9, 0], 0.0, None, True)
    assert torch.equal(fa_kernels.flash_attn_func(*arguments), out)
    same_out, same_lse, probabilities = fa_kernels.flash_attn_func(*arguments, True)
    assert torch.equal(same_out, out)
    assert torch.equal(same_lse, lse)
    assert probabilities is None
