"""What a call shares with earlier ones, and what it still checks and reads for itself."""

import itertools

import pytest
import torch
from recording import ARCHS, empty, planned, symbols

import fa_kernels


@ARCHS
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_calls_with_few_keys_in_sight_share_one_kernel(arch, layout, kv_heads):
    def tensor(batch, rows, heads):
        if layout == "bshd":
            return empty(batch, rows, heads, 64)
        return empty(batch, heads, rows, 64).transpose(1, 2)

    with planned(arch) as launches:
        for batch, seq_q, seq_k in itertools.product([1, 3], [1, 4, 300], [1, 4, 999]):
            kv = tensor(batch, seq_k, kv_heads)
            fa_kernels.flash_attn_func(tensor(batch, seq_q, 4), kv, kv, window_size=(100, 0))
    assert len(launches) == 18
    assert len(symbols(launches)) == 1


def test_a_call_like_an_earlier_one_is_not_planned_again():
    with planned() as launches:
        for _ in range(3):
            fa_kernels.flash_attn_func(*(empty(1, 9, 2, 64) for _ in "qkv"))
    assert len(set(launches)) == 1


@ARCHS
def test_a_new_length_or_batch_is_only_sized(arch):
    with planned(arch) as launches:
        for batch, seq_q, seq_k in itertools.product([2, 3], [4, 300], [4, 99]):
            q, kv = (empty(rows, batch, 2, 64).permute(1, 2, 0, 3) for rows in (seq_q, seq_k))
            fa_kernels.scaled_dot_product_attention(q, kv, kv, is_causal=True)
            problem = launches[-1].params.problem
            assert (problem.batch, problem.seq_q, problem.seq_k) == (batch, seq_q, seq_k)
            assert problem.window_right == seq_q - seq_k
        with pytest.raises(ValueError, match=r"v must have the shape \(3, 2, 99, d_value\)"):
            fa_kernels.scaled_dot_product_attention(q, kv, kv[:, :, :5], is_causal=True)
    assert len({launch.kernel for launch in launches}) == 1


@ARCHS
def test_growing_keys_are_seldom_sized_and_always_checked(arch):
    def step(k, v):
        fa_kernels.scaled_dot_product_attention(
            empty(1, 2, 1, 64), *(empty(1, 2, n, 64) for n in (k, v))
        )

    with planned(arch) as launches:
        for keys in range(129, 257):
            step(keys, keys)
        with pytest.raises(ValueError, match=r"v must have the shape \(1, 2, 250, d_value\)"):
            step(250, 251)
    assert len(launches) >= 128
    assert len(set(launches)) <= 6 * len(launches) / 128


def test_a_growing_int_length_is_seldom_sized_and_always_checked():
    q, cache, new = empty(1, 1, 4, 64), empty(1, 100, 2, 64), empty(1, 1, 2, 64)

    def step(length):
        fa_kernels.flash_attn_with_kvcache(q, cache, cache, new, new, cache_seqlens=length)

    with planned() as launches:
        for length in range(100):
            step(length)
        with pytest.raises(ValueError, match="need 101 rows"):
            step(100)
        with pytest.raises(ValueError, match="must not be negative"):
            step(-1)
    assert len(launches) >= 100
    assert len(set(launches)) <= 9


def test_an_option_that_is_a_tensor_is_read_at_every_call():
    q, scale = empty(1, 9, 2, 64), torch.tensor(0.5)
    with planned() as launches:
        for _ in range(2):
            fa_kernels.flash_attn_func(q, q, q, softmax_scale=scale.mul_(2))
    assert [launch.params.problem.scale for launch in launches] == [1, 2]


def test_none_is_the_default():
    q, offsets = empty(1, 9, 2, 64), torch.zeros(2, dtype=torch.int32)
    nones = {"softcap": None, "dropout_p": None}
    launched = []
    for lengths, options in [
        ((0, 0), {}),
        ((None, None), nones | {"window_size": None}),
        ((None, None), nones | {"window_size": (None, None)}),
    ]:
        with planned() as launches:
            fa_kernels.flash_attn_func(q, q, q, **options)
            fa_kernels.flash_attn_varlen_func(*[q[0]] * 3, offsets, offsets, *lengths, **options)
        launched.append([(launch.kernel.source, bytes(launch.params)) for launch in launches])
    assert launched[0] == launched[1] == launched[2] != []
