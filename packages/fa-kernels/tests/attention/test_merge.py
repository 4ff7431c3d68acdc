"""merge_attention."""

import pytest
import torch

from fa_kernels import merge_attention, reference


def test_parts_from_the_kernels_merge_into_the_whole(fa_default):
    q, k, v = fa_default.qkv(50, 300, batch=2)
    cuts = [slice(0, 100), slice(100, 100), slice(100, 300)]
    parts = [fa_default.dense(q, k[:, cut], v[:, cut]) for cut in cuts]
    fa_default.compare(merge_attention(*zip(*parts, strict=True)), reference.attention, q, k, v)


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_gradients_equal_those_of_the_whole_even_for_rows_that_see_nothing(ragged):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, 2, 8, dtype=torch.float64, requires_grad=True) for n in (9, 6, 6))
    whole = reference.attention(q, k, v, causal=True)
    # Rows 0 to 2 see nothing at all, and rows 3 to 6 nothing of the second part.
    first = reference.attention(q[:, :7], k[:, :4], v[:, :4], causal=True)
    rest = reference.attention(q[:, 7:], k[:, :4], v[:, :4])
    parts = [
        (torch.cat([first[0], rest[0]], dim=1), torch.cat([first[1], rest[1]], dim=2)),
        reference.attention(q, k[:, 4:], v[:, 4:], causal=True),
    ]
    if ragged:
        whole, *parts = [(out[0], lse[0]) for out, lse in (whole, *parts)]
    merged = merge_attention(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, whole)
    seeds = [torch.randn_like(result) for result in whole]
    torch.testing.assert_close(
        torch.autograd.grad(merged, (q, k, v), seeds), torch.autograd.grad(whole, (q, k, v), seeds)
    )
