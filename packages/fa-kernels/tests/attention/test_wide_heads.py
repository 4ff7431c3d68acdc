"""Heads above 256, whose columns are computed in halves, and latent caches."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import fa_kernels
from fa_configs import DType, Workload
from fa_configs.defaults import default_backward_config, default_config
from fa_configs.identity import find_symbol
from fa_kernels import reference, tools
from fa_kernels.integrations.flash_attn import version_3
from fa_kernels.planning import backward, cuts
from fa_kernels.planning.dispatch import forget_plans


def test_both_passes(fa):
    for seq_q, seq_k, d, d_value in [(130, 200, 512, 512), (70, 20, 264, 392), (1, 1, 512, 64)]:
        qkv = fa.qkv(seq_q, seq_k, heads=(2, 1), d=d, d_value=d_value)
        fa.check_dense(*qkv)
        fa.check_gradients(*qkv)


def test_both_halves_are_rescaled_when_the_maximum_moves(fa):
    q, k, v = fa.qkv(64, 200, heads=(2, 1), d=512)
    k = k * torch.linspace(40, 1, 200, device=fa.device).view(-1, 1, 1).to(k.dtype)
    fa.check_dense(q, k, v)


def test_huge_logits_give_the_same_weights_in_both_halves(fa):
    q, k, v = fa.qkv(20, 70, heads=(2, 1), d=512)
    fa.check_gradients(q * 2**12, k * 2**12, v)


def test_a_ragged_batch_with_every_option(fa):
    """Its first queries see no key, its windows cut blocks, and some rows are nobody's."""
    q, k, v = (x[0] for x in fa.qkv(180, 240, heads=(2, 1), d=512, dtype=torch.float16))
    tensors = q, k, v, fa.offsets([100, 0, 70], 3), fa.offsets([20, 9, 200], 5)
    options = {"window_size": (40, 0), "softcap": 5.0}
    options["alibi_slopes"] = fa.randn(2).float().abs() / 8
    fa.check_ragged(*tensors, sinks=fa.randn(2).float(), **options)
    fa.check_gradients(*tensors, deterministic=True, **options)


def test_the_parts_of_a_cut_sum_each_half_apart(fa):
    forget_plans()
    with mock.patch.object(backward, "choose_cut", lambda work: cuts.make_cut(work, 2, 2)):
        fa.check_gradients(*fa.qkv(130, 70, heads=(2, 1), d=512))
    forget_plans()


def test_a_gpu_with_99_kb_of_shared_memory(fa_small):
    qkv = fa_small.qkv(70, 50, heads=(2, 1), d=512)
    fa_small.check_dense(*qkv)
    fa_small.check_gradients(*qkv)


def test_other_hopper_configs(fa_hopper):
    qkv = fa_hopper.qkv(130, 200, heads=(2, 1), d=512)
    forward = default_config("sm_90a", DType.BF16, 512)
    forward = replace(forward, B_c=32, stages=4, ping_pong=False, tma_store=False)
    fa_hopper.check_dense(*qkv, config=replace(forward, prefetch_blocks=2))
    config = replace(
        default_backward_config("sm_90a", DType.BF16, 512), bulk_dq=True, fused_convert=False
    )
    d_o = fa_hopper.randn(*qkv[0].shape)
    fa_hopper.compare_gradients(fa_hopper.gradients(qkv, (d_o,), config=config), qkv, (d_o,))


def test_decoding_with_an_append(fa):
    q, k, v = fa.qkv(2, 150, batch=2, d=512)
    lengths = [148, 30]
    k_cache, v_cache, table = fa.paged(
        [[x[i, :n] for i, n in enumerate(lengths)] for x in (k, v)], 256
    )
    new = [torch.stack([x[i, n : n + 2] for i, n in enumerate(lengths)]) for x in (k, v)]
    tables = {"cache_seqlens": fa.int32(lengths), "block_table": table}
    result = fa.cached(q, k_cache, v_cache, *new, causal=True, num_splits=2, **tables)
    keys, values = ([x[i, : n + 2] for i, n in enumerate(lengths)] for x in (k, v))
    fa.compare_to_sequences(result, q, keys, values, causal=True)


def latent_call(fa, heads, queries, lengths, page_size=0):
    """The queries, each sequence's keys, a cache that is otherwise NaN, and its tables."""
    q = fa.randn(len(lengths), queries, heads, 576)
    keys = [fa.randn(length, 1, 576) for length in lengths]
    tables = {"cache_seqlens": fa.int32(lengths)}
    if page_size:
        cache, _, tables["block_table"] = fa.paged((keys, keys), page_size)
    else:
        cache = q.new_full((len(keys), max(lengths) + 5, 1, 576), torch.nan)
        for rows, sequence in zip(cache, keys, strict=True):
            rows[: len(sequence)] = sequence
    return q, keys, cache, tables


def check_latent(fa, result, q, keys, **options):
    fa.compare_to_sequences(result, q, keys, [k[..., :512] for k in keys], **options)


@pytest.mark.parametrize(
    ("heads", "queries", "lengths", "page_size", "num_splits"),
    [
        (16, 1, [200, 0, 65], 0, 0),
        (5, 3, [130, 2], 0, 3),
        (16, 1, [1100, 3], 0, 0),  # planned on the GPU
        (128, 2, [140, 0, 65], 64, 0),  # in clusters
        (128, 1, [1030, 1], 64, 0),
        (40, 2, [150, 9], 7, 0),  # gathered
    ],
)
def test_latent_decoding(fa, heads, queries, lengths, page_size, num_splits):
    q, keys, cache, tables = latent_call(fa, heads, queries, lengths, page_size)
    result = fa.cached(q, cache, cache[..., :512], causal=True, num_splits=num_splits, **tables)
    check_latent(fa, result, q, keys, causal=True)


@pytest.mark.parametrize("changes", [{"q_in_registers": False}, {"ping_pong": False}], ids=str)
def test_other_latent_configs(fa_hopper, changes):
    """The last block of the walk moves the maximum, and so both consumers rescale."""
    q, keys, cache, tables = latent_call(fa_hopper, 24, 3, [200, 70])
    for rows in (*keys, *cache):
        rows[:60] *= 16
    config = replace(default_config("sm_90a", DType.BF16, 576), multicast=False, **changes)
    result = fa_kernels.flash_attn_with_kvcache(
        q, cache, cache[..., :512], causal=True, config=config, return_softmax_lse=True, **tables
    )
    check_latent(fa_hopper, result, q, keys, causal=True)


@pytest.mark.parametrize(("heads", "shares_keys"), [(16, False), (128, True)])
def test_only_tiles_that_share_their_keys_prefetch_them(heads, shares_keys):
    step = Workload.decoding(128, 4096, 576, heads=heads, kv_heads=1, d_value=512)
    kernels = (find_symbol(s.symbol) for s in tools.plan(step, tools.Target("sm_90a", "", 132)))
    (config,) = {kernel.config for kernel in kernels if kernel}
    assert config.multicast == bool(config.prefetch_blocks) == shares_keys


def test_even_latent_sequences_are_not_split(fa_hopper):
    """Their partial results would cost more than an idle SM. A split would change the bits."""
    lengths = [1100] * (5 if fa_hopper.device == "cpu" else 250)
    q, _, cache, tables = latent_call(fa_hopper, 16, 1, lengths)
    planned, whole = (
        fa_hopper.cached(q, cache, cache[..., :512], causal=True, num_splits=n, **tables)[0]
        for n in (0, 1)
    )
    assert torch.equal(planned, whole)


def test_a_latent_append(fa):
    q, keys, cache, tables = latent_call(fa, 16, 2, [63, 7])
    new = fa.randn(2, 2, 1, 576)
    result = fa.cached(q, cache, cache[..., :512], new, new[..., :512], causal=True, **tables)
    check_latent(fa, result, q, [*map(torch.cat, zip(keys, new, strict=True))], causal=True)
    assert torch.equal(cache[0, 63:65], new[0])


@pytest.mark.parametrize("one_cache", [True, False], ids=["views", "two_caches"])
def test_flash_attention_3_passes_the_latent_part_as_qv(fa_default, one_cache):
    q, keys, cache, tables = latent_call(fa_default, 16, 1, [70, 9])
    new = fa_default.randn(2, 1, 1, 576)
    (qv, q_rope), (v, k), parts = (x.split([512, 64], dim=-1) for x in (q, new, cache))
    v_cache, k_cache = parts if one_cache else (x.contiguous() for x in parts)
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        result = version_3.flash_attn_with_kvcache(
            q_rope, k_cache, v_cache, k, v, qv, causal=True, return_softmax_lse=True, **tables
        )
    assert cat.call_count == (2 if one_cache else 3)  # the queries, the new rows, the cache
    keys = [*map(torch.cat, zip(keys, new, strict=True))]
    check_latent(fa_default, result[:2], q, keys, causal=True)
    assert torch.equal(k_cache[0, 70], k[0, 0]) and torch.equal(v_cache[1, 9], v[1, 0])
    with pytest.raises(ValueError, match="qv must have the head size of v_cache, 512, not 64"):
        version_3.flash_attn_with_kvcache(qv, k_cache, v_cache, qv=q_rope)


def test_a_compiled_latent_step_appends_in_place(fa_default):
    q, keys, cache, tables = latent_call(fa_default, 16, 1, [70, 9])
    new = fa_default.randn(2, 1, 1, 576)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(q, cache, new):
        return fa_kernels.flash_attn_with_kvcache(
            *(q, cache, cache[..., :512], new, new[..., :512]),
            causal=True,
            return_softmax_lse=True,
            **tables,
        )

    keys = [*map(torch.cat, zip(keys, new, strict=True))]
    check_latent(fa_default, step(q, cache, new), q, keys, causal=True)
    assert torch.equal(cache[0, 70], new[0, 0])


def test_what_is_not_a_latent_cache_is_refused(fa_default):
    q, _, cache, tables = latent_call(fa_default, 16, 1, [9])
    values, new = cache[..., :512], fa_default.randn(1, 1, 1, 576)
    decode = fa_kernels.flash_attn_with_kvcache
    decode(q, cache, values, causal=True, **tables)  # a plan that is cached must not hide it
    for other in (values.clone(), cache.clone()[..., :512], cache[..., 64:]):
        with pytest.raises(ValueError, match=r"v_cache must be the view k_cache\[\.\.\., :512\]"):
            decode(q, cache, other, causal=True, **tables)
    with pytest.raises(ValueError, match=r"v must be the view k\["):
        decode(q, cache, values, new, new[..., :512].clone(), causal=True, **tables)
    with pytest.raises(ValueError, match="would rotate"):
        decode(q, cache, values, new, new[..., :512], *fa_default.randn(2, 20, 32), **tables)
    with pytest.raises(ValueError, match="not 576: only a latent cache"):
        fa_kernels.flash_attn_func(q, cache, values)


def test_a_servers_latent_step_with_a_window(fa):
    """Ragged queries, through the other function. On Hopper they run in clusters."""
    queries, options = [1, 3, 0, 2], {"window_size": (70, 0)}
    _, keys, cache, tables = latent_call(fa, 128, 1, [200, 90, 5, 1], 16)
    q, cu_q, cu_k = fa.randn(6, 128, 576), fa.offsets(queries), fa.offsets(map(len, keys))
    config = fa.config(q, decode=True)
    result = fa.ragged(
        *(q, cache, cache[..., :512], cu_q, cu_k),
        block_table=tables["block_table"],
        config=config,
        **options,
    )
    k = torch.cat(keys)
    fa.compare(result, reference.ragged_attention, q, k, k[..., :512], cu_q, cu_k, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_more_tiles_than_the_gpu_has_sms(fa_gpu, causal):
    qkv = fa_gpu.qkv(700, 900, batch=2, heads=(8, 2), d=512)
    fa_gpu.check_dense(*qkv, causal=causal)
    fa_gpu.check_gradients(*qkv, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_a_large_uneven_latent_batch(fa_gpu, heads):
    lengths = [1 + 3 * i * i % 1300 for i in range(150)]
    q, keys, cache, tables = latent_call(fa_gpu, heads, 1, lengths, 64)
    result = fa_gpu.cached(q, cache, cache[..., :512], causal=True, **tables)
    check_latent(fa_gpu, result, q, keys, causal=True)
