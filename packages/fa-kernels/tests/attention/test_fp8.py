"""FP8 keys and values, with 16-bit queries in both families and with FP8 queries on Hopper."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fa_kernels
from fa_configs import DType, Workload
from fa_configs.defaults import default_config, invariant_config, mixed_config
from fa_configs.enums import SoftmaxMode
from fa_configs.identity import parse_symbol
from fa_configs.traits import Traits
from fa_kernels import reference, tools
from fa_kernels.families import hopper
from fa_kernels.integrations.flash_attn import version_3
from fa_kernels.planning import splits
from fa_kernels.planning.auxiliary import AuxiliaryKernels
from fa_kernels.planning.dispatch import forget_plans

FP8 = torch.float8_e4m3fn
on_gpu = pytest.mark.parametrize(
    "fa_hopper", [pytest.param(("gpu", "hopper"), id="gpu", marks=pytest.mark.gpu)], indirect=True
)


def in_fp8(q, k, v, names="qkv", batch=None):
    """The tensors, and descales that differ widely from head to head and have odd strides."""
    tensors, descales = {"q": q, "k": k, "v": v}, {}
    for name in names:
        tensors[name] = (tensors[name].float() * 64).clamp(-448, 448).to(FP8)
        room = torch.rand(k.shape[-2], 2 * (batch or len(q)), device=q.device)
        descales[f"{name}_descale"] = ((0.5 + room) / 64).T[::2]
    return *tensors.values(), descales


def tall_tiles(d, **changes):
    """Left to itself, so small a call would have its keys split."""
    return replace(default_config("sm_90a", DType.FP8, d), **changes)


# An FP8 cache


@pytest.mark.parametrize("splits", [1, 3])
def test_decoding_from_a_cache_with_nan_beyond_its_end(fa, splits):
    q, k, v, descales = in_fp8(*fa.qkv(2, 300, batch=3, d=128), names="kv")
    lengths = [300, 1, 131]
    for cache, (row, length) in itertools.product((k, v), enumerate(lengths)):
        cache[row, length:] = math.nan
    result = fa.cached(q, k, v, cache_seqlens=fa.int32(lengths), num_splits=splits, **descales)
    keys, values = ([x[row, :length] for row, length in enumerate(lengths)] for x in (k, v))
    fa.compare_to_sequences(result, q, keys, values, **descales)


def test_an_append_to_pages_quantises_and_saturates(fa):
    page_size, d, dtype = (
        (16, 64, torch.float16) if fa.device == "cpu" else (5, 256, torch.bfloat16)
    )
    q, k, v, descales = in_fp8(*fa.qkv(3, 40, batch=2, d=d, dtype=dtype), names="kv")
    _, *new = fa.qkv(3, batch=2, d=d, dtype=dtype)
    new[1][0, 0, 0, :4] = torch.tensor([1e4, -math.inf, 0, 1e-4])
    lengths, expected = [37, 14], []
    for cache, rows, descale in zip((k, v), new, descales.values(), strict=True):
        rounded = (rows.float() / descale[:, None, :, None]).clamp(-448, 448).to(FP8)
        expected.append([torch.cat([cache[b, :n], rounded[b]]) for b, n in enumerate(lengths)])
    *pages, table = fa.paged([[x[0], x[1, :14]] for x in (k, v)], page_size)
    result = fa.cached(
        q, *pages, *new, cache_seqlens=fa.int32(lengths), block_table=table, **descales
    )
    for cache, sequences in zip(pages, expected, strict=True):
        for entries, rows in zip(table, sequences, strict=True):
            assert torch.equal(cache.float()[entries].flatten(0, 1)[: len(rows)], rows.float())
    fa.compare_to_sequences(result, q, *expected, **descales)


def test_an_append_rotates_before_it_quantises(fa_hopper):
    fa = fa_hopper
    q, k, v, descales = in_fp8(*fa.qkv(1, 9, d=128), names="kv")
    _, new_k, new_v = fa.qkv(1, d=128)
    quarter_turn = torch.zeros_like(fa.randn(9, 64)), torch.ones_like(fa.randn(9, 64))
    fa.cached(q, k, v, new_k, new_v, *quarter_turn, 5, **descales)
    turned = torch.stack([-new_k[..., 1::2], new_k[..., ::2]], -1).flatten(-2)[:, 0].float()
    expected = (turned / descales["k_descale"][..., None]).clamp(-448, 448).to(FP8)
    assert torch.equal(k[:, 5].float(), expected.float())


def test_prefill_from_fp8_keys(fa):
    q, k, v, descales = in_fp8(*fa.qkv(140, 200, d=72), names="kv")
    fa.check_dense(q, k, v, causal=True, window_size=(90, 0), softcap=5.0, **descales)


@on_gpu
def test_descales_mean_the_same_beside_16_bits(fa_hopper):
    q, k, v = fa_hopper.qkv(20)
    descales = {name: 64 * x for name, x in in_fp8(q, k, v)[3].items()}
    fa_hopper.check_dense(q, k, v, **descales)


# FP8 queries


@pytest.mark.parametrize("d", [128, 256])
def test_several_spans_of_keys(fa_hopper, d):
    q, k, v, descales = in_fp8(*fa_hopper.qkv(200, 2100, heads=(2, 1), d=d))
    fa_hopper.check_dense(q, k, v, config=tall_tiles(d), **descales)


@pytest.mark.parametrize(
    ("d", "seq_q", "seq_k", "causal"), [(256, 200, 1100, False), (80, 330, 100, True)]
)
def test_transposing_v_beforehand_changes_no_bit(fa_hopper, monkeypatch, d, seq_q, seq_k, causal):
    """NaN follows V's end. The first case runs in clusters; a tile of the second sees no key."""
    batch = 2 if fa_hopper.device == "cpu" else 30
    q, k, v, descales = in_fp8(*fa_hopper.qkv(seq_q, seq_k + 9, batch=batch, heads=(4, 2), d=d))
    v[:, seq_k:] = math.nan
    tensors = q, k[:, :seq_k], v[:, :seq_k]
    options = {"config": tall_tiles(d, multicast=d == 256), "causal": causal, **descales}
    monkeypatch.setattr(hopper, "MIN_KEYS_TIMES_STAGES", 0)
    monkeypatch.setattr(splits, "MAX_FEW_KEYS", 0)
    transpose = mock.Mock(wraps=AuxiliaryKernels.transpose_values)
    monkeypatch.setattr(AuxiliaryKernels, "transpose_values", lambda *args: transpose(*args))
    results = []
    for work in (math.inf, 0):
        monkeypatch.setattr(splits, "MIN_TRANSPOSED_WORK", work)
        forget_plans()
        results.append(fa_hopper.check_dense(*tensors, **options))
        assert transpose.called == (work == 0)
    forget_plans()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("logit_std", [0, 4, 30, 3000])
def test_wide_logits(fa_hopper, logit_std):
    q, k, v, descales = in_fp8(*fa_hopper.qkv(70, 1100, heads=(2, 1), d=128))
    descales["k_descale"] *= logit_std
    fa_hopper.check_dense(q, k, v, config=tall_tiles(128), **descales)


def test_a_ragged_batch_with_every_score_option(fa_hopper):
    fa = fa_hopper
    cu_q, cu_k = fa.offsets([300, 0, 17, 5]), fa.offsets([1200, 40, 9, 0])
    q, k, v, descales = in_fp8(*(x[0] for x in fa.qkv(322, 1249, heads=(2, 1))), batch=4)
    options = {"sinks": fa.randn(2).float(), "alibi_slopes": fa.randn(2).float().abs() / 100}
    options |= {"causal": True, "window_size": (400, 0), "softcap": 4.0}
    fa.check_ragged(q, k, v, cu_q, cu_k, config=tall_tiles(64), **options, **descales)


def test_fp8_queries_decode_from_pages_and_append_fp8_as_it_is(fa_hopper):
    fa, page_size = fa_hopper, 16 if fa_hopper.device == "cpu" else 3
    q, k, v, descales = in_fp8(*fa.qkv(1, 1200, batch=2, d=96))
    lengths = [1199, 30]
    *pages, table = fa.paged([[x[0, :1199], x[1, :30]] for x in (k, v)], page_size)
    new = (torch.stack([x[0, 1199:], x[1, 30:31]]) for x in (k, v))
    result = fa.cached(
        q, *pages, *new, cache_seqlens=fa.int32(lengths), block_table=table, **descales
    )
    fa.compare_to_sequences(result, q, [k[0], k[1, :31]], [v[0], v[1, :31]], **descales)


def test_the_mean_of_128k_values_keeps_its_digits(fa_hopper):
    q, k, v = fa_hopper.qkv(2, 2**17, heads=(1, 1), d=16)
    k = k[:, :1].expand_as(k)  # equal scores, but not zeros
    q, k, v, descales = in_fp8(q, k, 1 + v / 8)
    out, _ = fa_hopper.dense(q, k, v, config=tall_tiles(64, B_r=64, ping_pong=False), **descales)
    mean = v.double().mean(1, keepdim=True) * descales["v_descale"]
    assert (out / mean - 1).abs().max() < 0.005


@pytest.mark.parametrize("place", [0, 4000, 8191])
def test_a_needle_does_not_hide_the_haystack(fa_hopper, place):
    """Each other key has 2^-15 of its weight, which is below FP8's range. They add up to 20%."""
    q, k, v = (torch.zeros_like(x) for x in fa_hopper.qkv(2, 8192, heads=(1, 1), d=16))
    q[..., 0], k[:, place, :, 0], v[:] = 1, 1, 1
    v[:, place] = 0
    options = {"softmax_scale": 15 * math.log(2), "q_descale": torch.ones(1, 1).to(q.device)}
    config = tall_tiles(64, B_r=64, ping_pong=False)
    out, _ = fa_hopper.dense(q.to(FP8), k.to(FP8), v.to(FP8), config=config, **options)
    assert 0.2 * 0.87 < out.min() <= out.max() < 0.201  # only the needle's own span is lost


@pytest.mark.parametrize(
    ("logit_std", "near_one", "constant"), [(0.03, 0.013, 0.03), (1, 0.009, 0.015)]
)
def test_sums_of_one_sign_lose_what_the_docs_say(fa_hopper, logit_std, near_one, constant):
    """The exception to the accuracy rule. Values without a mean need only one of its steps."""
    q, k, v = fa_hopper.qkv(20, 2112, heads=(2, 1), d=128)
    scale = {"softmax_scale": logit_std / 64**2 / math.sqrt(128)}

    def results(values):
        qkv = in_fp8(q, k, values)[:3]
        exact, plain = (
            reference.attention(*qkv, dtype=t, **scale)[0] for t in (torch.float64, FP8)
        )
        return fa_hopper.dense(*qkv, config=tall_tiles(128), **scale)[0], exact, plain

    assert reference.accuracy(*results(v), steps=1).passed
    for values, most_lost in ((1 + v / 8, near_one), (torch.full_like(v, 1.125), constant)):
        out, exact, _ = results(values)
        assert 0 < 1 - out.double().mean() / exact.mean() < most_lost
        assert (out / exact - 1).abs().max() < most_lost + 2**-7


@pytest.mark.parametrize("logit_std", [1, 4])
def test_the_output_has_the_same_bits_without_the_log_sum_exp(fa_hopper, logit_std):
    """That kernel adds no weights up, and checks its guesses in another way."""
    q, k, v, descales = in_fp8(*fa_hopper.qkv(70, 2200, heads=(2, 1), d=128))
    options = descales | {"k_descale": logit_std * descales["k_descale"], "config": tall_tiles(128)}
    expected, _ = fa_hopper.dense(q, k, v, **options)
    assert torch.equal(fa_kernels.flash_attn_func(q, k, v, **options), expected)


def test_a_constant_value_comes_back_exactly(fa_hopper):
    """The divisor is the sum of the weights as they were rounded."""
    q, k, v, descales = in_fp8(*fa_hopper.qkv(70, 1100, heads=(2, 1), d=128))
    descales |= {"k_descale": 3 * descales["k_descale"], "v_descale": None}
    out, _ = fa_hopper.dense(q, k, torch.full_like(v, 2), config=tall_tiles(128), **descales)
    assert out.unique().tolist() == [2]


def test_nan_and_negative_descales_show(fa_hopper):
    q, k, v, descales = in_fp8(*fa_hopper.qkv(20, 100, batch=4, heads=(2, 1), d=128))
    k[0, 50, 0, 3], descales["k_descale"][1], descales["v_descale"][2] = math.nan, -1, -1
    out, _ = fa_hopper.dense(q, k, v, config=tall_tiles(128), **descales)
    assert out[:3].isnan().all() and out[3].isfinite().all()


@on_gpu
@pytest.mark.parametrize(("names", "d"), [("qkv", 128), ("kv", 64)])
def test_batch_invariance(fa_hopper, names, d):
    q, k, v, descales = in_fp8(*fa_hopper.qkv(2300, d=d), names=names)
    descales["k_descale"] *= 4
    options = {"causal": True, "window_size": (1500, 0), **descales}
    with fa_kernels.batch_invariant():
        whole, _ = fa_hopper.dense(q, k, v, **options)
        for end in (1, 1025, 2100, 2300):
            one, _ = fa_hopper.cached(q[:, end - 1 : end], k, v, cache_seqlens=end, **options)
            assert torch.equal(one[:, 0], whole[:, end - 1])


@on_gpu
@pytest.mark.parametrize("d", [64, 128, 192, 256])
@pytest.mark.parametrize("names", ["qkv", "kv"])
def test_whole_waves_of_tiles(fa_hopper, names, d):
    causal = d != 192
    q, k, v, descales = in_fp8(*fa_hopper.qkv(4200, heads=(8, 2), d=d), names=names)
    out, _ = fa_hopper.check_dense(q, k, v, causal=causal, **descales)
    assert torch.equal(fa_kernels.flash_attn_func(q, k, v, causal=causal, **descales), out)


@on_gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"softmax": SoftmaxMode.PLAIN},
        {"softmax": SoftmaxMode.LAZY, "q_in_registers": False, "tma_store": False},
        {"B_r": 128, "B_c": 160, "stages": 1},
    ],
    ids=str,
)
def test_other_configs(fa_hopper, changes):
    q, k, v, descales = in_fp8(*fa_hopper.qkv(200, 2100, heads=(2, 1), d=128))
    descales["k_descale"] *= 3
    fa_hopper.check_dense(q, k, v, config=tall_tiles(128, **changes), causal=True, **descales)


# The layers above the kernels


def test_the_adapter_and_the_operator_take_descales(fa_default):
    q, k, v, descales = in_fp8(*fa_default.qkv(30, heads=(2, 2), d=128))
    expected, _ = fa_default.check_dense(q, k, v, **descales)
    compiled = torch.compile(fa_kernels.flash_attn_func, backend="eager", fullgraph=True)
    assert torch.equal(compiled(q, k, v, **descales), expected)
    assert torch.equal(version_3.flash_attn_func(q, k, v, **descales), expected)
    assert torch.equal(version_3._flash_attn_forward(q, k, v, **descales)[0], expected)
    packed = torch.stack([q, k, v], 2)
    assert torch.equal(version_3.flash_attn_qkvpacked_func(packed, **descales), expected)
    assert fa_kernels.flash_attn_func(*(x.to("meta") for x in (q, k, v))).dtype == torch.bfloat16

    out = fa_kernels.flash_attn_func(q, k, v.requires_grad_(), **descales)
    with pytest.raises(NotImplementedError, match="no gradients through FP8"):
        out.sum().backward()


def test_what_fp8_cannot_do_is_refused_by_name(monkeypatch):
    wide = torch.ones(1, 8, 2, 64, dtype=torch.bfloat16)
    x, one, angles = wide.to(FP8), torch.ones(1, 2), torch.ones(8, 16, dtype=torch.bfloat16)
    dense, cached = fa_kernels.flash_attn_func, fa_kernels.flash_attn_with_kvcache
    portable = default_config("sm_80", DType.BF16, 64)
    calls = {
        "k must be torch.float8_e4m3fn like q": lambda: dense(x, wide, wide),
        "v must be torch.float8_e4m3fn": lambda: dense(wide, x, wide),
        "v must be torch.bfloat16 like q": lambda: dense(wide, wide, x),
        "not torch.float8_e5m2": lambda: dense(wide, *[wide.to(torch.float8_e5m2)] * 2),
        "not torch.float8_e4m3fnuz": lambda: dense(*[wide.to(torch.float8_e4m3fnuz)] * 3),
        r"k_descale must have the shape \(1, 2\)": lambda: dense(x, x, x, k_descale=one.T),
        "FP8 needs a head size up to 256": lambda: dense(*[x.repeat(1, 1, 1, 5)] * 3),
        "takes no dropout_p": lambda: dense(x, x, x, 0.1),
        "takes no attn_mask": lambda: fa_kernels.scaled_dot_product_attention(x, x, x, one > 0),
        "config is for BF16, but q is FP8": lambda: dense(x, x, x, config=portable),
        "FP8 needs a Hopper forward config": lambda: dense(
            x, x, x, config=replace(portable, dtype=DType.FP8)
        ),
        "rotary_cos and rotary_sin need q and the new k in 16 bits": lambda: cached(
            x, x, x, wide, wide, angles, angles, 0
        ),
        "divides by v_descale only for a float8_e4m3fn cache": lambda: cached(
            wide, wide, wide, wide, wide, cache_seqlens=0, v_descale=one
        ),
    }
    for message, call in calls.items():
        with (
            fa_kernels.emulate("sm_90a"),
            pytest.raises((TypeError, ValueError, NotImplementedError), match=message),
        ):
            call()
    with fa_kernels.emulate("sm_89"), pytest.raises(NotImplementedError, match="need a Hopper GPU"):
        dense(x, x, x)
    monkeypatch.setenv("FA_PORTABLE", "1")
    with fa_kernels.emulate("sm_90a"), pytest.raises(NotImplementedError, match="FA_PORTABLE"):
        dense(x, x, x, softcap=7.0)


def test_the_rule_rejects_a_sum_that_lost_3_percent():
    torch.manual_seed(0)
    q, k, v, descales = in_fp8(torch.randn(1, 8, 1, 64), *(1 + torch.randn(2, 1, 2000, 1, 64) / 8))
    exact, _ = reference.attention(q, k, v, **descales)
    assert reference.output_accuracy(exact.bfloat16(), q, k, v, **descales).passed
    assert not reference.output_accuracy((0.97 * exact).bfloat16(), q, k, v, **descales).passed


@pytest.mark.parametrize("d", [64, 128, 192, 256])
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_86", DType.BF16), ("sm_90a", DType.BF16), ("sm_90a", DType.FP8)]
)
def test_every_config_that_a_call_may_get_is_valid(arch, dtype, d):
    for causal in (False, True):
        plain = Traits(causal=causal, descaled=True, fp8_cache=dtype is not DType.FP8)
        packed = replace(plain, pack_gqa=True, split_kv=True)
        for config, traits in (
            (default_config(arch, dtype, d, plain), plain),
            (default_config(arch, dtype, d, packed), packed),
            (mixed_config(arch, dtype, d, plain), packed),
        ):
            config.validate(arch, traits)
            invariant_config(arch, config, traits).validate(arch, traits)


@pytest.mark.parametrize(("length", "block_keys"), [(512, 64), (4096, 96)])
def test_short_sequences_get_shorter_blocks(length, block_keys):
    (source,) = tools.plan(
        Workload.standard(length, dtype=DType.FP8), tools.Target("sm_90a", "", 132)
    )
    kernel = parse_symbol(source.symbol)
    assert kernel.config.B_c == block_keys and kernel.traits.no_lse


def test_long_sequences_get_v_transposed_beforehand():
    workload = Workload.standard(16384, dtype=DType.FP8)
    first, main = tools.plan(workload, tools.Target("sm_90a", "", 132))
    assert first.symbol == "fa_transpose_values_fp8"
    assert parse_symbol(main.symbol).traits.transposed_v
