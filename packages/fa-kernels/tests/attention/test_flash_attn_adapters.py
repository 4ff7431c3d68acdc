"""The adapters behind `install_as_flash_attn()`. tests-integration/dropin has the installing."""

import inspect

import pytest
import torch

import fa_kernels
from fa_kernels import reference
from fa_kernels.integrations.flash_attn import adapters_in, version_2, version_3


@pytest.fixture
def fa(fa_default):
    return fa_default


def in_two_halves(forward, backward, q, k, v, d_out, buffer):
    """What ring attention does: the backward pass of each half is given the merged results."""
    halves = list(zip(k.chunk(2, -3), v.chunk(2, -3), strict=True))
    out, lse = fa_kernels.merge_attention(
        *zip(*(forward(q, *kv)[:2] for kv in halves), strict=True)
    )
    parts = [[buffer(x) for x in (q, *kv)] for kv in halves]
    for kv, buffers in zip(halves, parts, strict=True):
        backward(d_out, q, *kv, out, lse, *buffers)
    d_q, d_k, d_v = zip(*parts, strict=True)
    return d_q[0] + d_q[1], torch.cat(d_k, -3), torch.cat(d_v, -3)


def with_gaps(x):
    return torch.full_like(x, torch.nan).repeat_interleave(2, -3)[..., ::2, :, :]


def unaligned(x):
    return torch.full((x.numel() + 1,), torch.nan).to(x)[1:].view(x.shape)


@pytest.mark.parametrize(("d", "buffer"), [(64, with_gaps), (64, unaligned), (20, with_gaps)])
@pytest.mark.parametrize("version", [2, 3])
def test_the_private_passes_merge(fa, version, d, buffer):
    def forward(*qkv):
        if version == 2:
            return version_2._flash_attn_forward(*qkv, 0.0, None, False, -1, -1, 0.0, None, False)
        return version_3._flash_attn_forward(*qkv)

    def backward(*tensors):
        if version == 2:
            return version_2._flash_attn_backward(
                *tensors, 0.0, None, False, -1, -1, 0.0, None, False
            )
        return version_3._flash_attn_backward(*tensors[:6], *[None] * 6, *tensors[6:])

    qkv, d_out = fa.qkv(20, 40, batch=2, d=d), fa.randn(2, 20, 4, d)
    fa.compare_gradients(in_two_halves(forward, backward, *qkv, d_out, buffer), qkv, (d_out,))


@pytest.mark.parametrize("version", [2, 3])
def test_the_private_passes_of_a_ragged_batch(fa, version):
    qkv, d_out = [x[0] for x in fa.qkv(20, 30)], fa.randn(20, 4, 64)
    cu, found = (fa.offsets([5, 15]), fa.offsets([10, 20])), [with_gaps(x) for x in qkv]
    if version == 2:
        rest = *cu, 15, 20, 0.0, 0.2, True
        out, lse, _, _ = version_2._flash_attn_varlen_forward(*qkv, *rest)
        version_2._flash_attn_varlen_backward(d_out, *qkv, out, lse, *found, *rest)
    else:
        forward = *qkv, None, None, None, None, *cu
        out, lse, _, _ = version_3._flash_attn_forward(*forward, softmax_scale=0.2, causal=True)
        backward = d_out, *qkv, out, lse, *cu, None, None, 15, 20, *found, 0.2, True
        version_3._flash_attn_backward(*backward)
    options = {"softmax_scale": 0.2, "causal": True}
    fa.compare((out, lse), reference.ragged_attention, *qkv, *cu, **options)
    fa.compare_gradients(found, (*qkv, *cu), (d_out,), **options)


def test_rng_state_carries_dropout_to_the_backward_pass(fa):
    qkv, d_out = fa.qkv(20, 30), fa.randn(1, 20, 4, 64)
    out, lse, _, rng_state = version_2._flash_attn_forward(*qkv, 0.5, None, False)
    found = [with_gaps(x) for x in qkv]
    arguments = d_out, *qkv, out, lse, *found, 0.5, None, False
    version_2._flash_attn_backward(*arguments, rng_state=rng_state)
    fa.compare_gradients(found, qkv, (d_out,), dropout_p=0.5, dropout_seed=rng_state)
    with pytest.raises(ValueError, match="pass the rng_state"):
        version_2._flash_attn_backward(*arguments)


def test_a_buffer_of_the_wrong_shape_is_refused(fa):
    q, k, v = fa.qkv(20, 30)
    results = fa_kernels.flash_attn_func(q, k, v, return_lse=True)
    with pytest.raises(ValueError, match="dk must have the shape"):
        version_2._flash_attn_backward(q, q, k, v, *results, q, q, v, 0.0, None, False)


def test_version_3_has_its_own_order_of_arguments(fa):
    q, k, v = fa.qkv(20, heads=(2, 2))
    cu, descales, masks = fa.offsets([20]), (None,) * 3, ((9, 0), 8, 5.0)
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (9, 0), "softcap": 5.0}
    expected = fa.check_dense(q, k, v, **options, attention_chunk=8)[0]

    def check(out):
        torch.testing.assert_close(out.view_as(q), expected, atol=0.02, rtol=0.02)

    rest = 0.2, True, None, *descales, *masks
    check(version_3.flash_attn_func(q, k, v, *rest))
    check(version_3.flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, 20, 20, None, None, *rest))
    rest = 0.2, True, *descales, *masks, False
    check(version_3.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), *rest))
    check(version_3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), *rest, 2))
    check(version_3.flash_attn_with_kvcache(q, k, v, *[None] * 16, 0.2, True, *masks))


def test_version_3_reads_pages_and_combines(fa):
    q, k, v = fa.qkv(3, 64)
    pages = [x.view(4, 16, 2, 64) for x in (k, v)]
    parts = [
        version_3.flash_attn_with_kvcache(
            q, *pages, page_table=fa.int32([table]), return_softmax_lse=True
        )
        for table in ([0, 3], [2, 1])
    ]
    outs, lses = (torch.stack([part[i] for part in parts]) for i in (0, 1))
    out, lse = version_3.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)
    fa.compare((out, lse.mT), reference.attention, q, k, v)


def test_version_3_passes_on_what_a_server_gives(fa):
    q, k, v = fa.qkv(5, 40, batch=2)
    cu_q, cu_k, used = fa.offsets([1, 4]), fa.offsets([40, 40]), fa.int32([9, 30])
    rows = [torch.cat([x[0, :9], x[1, :30]]) for x in (k, v)]
    tensors = q[0], *rows, cu_q, fa.offsets([9, 30])
    flat = q[0], k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, 4, 40
    results = [
        version_3.flash_attn_varlen_func(*flat, None, used, num_splits=2, return_attn_probs=True),
        version_2._flash_attn_varlen_forward(*flat, 0.0, None, False, seqused_k=used),
        version_3.flash_attn_with_kvcache(
            q[0], k, v, cache_seqlens=used, cu_seqlens_q=cu_q, return_softmax_lse=True
        ),
    ]
    for result in results:
        fa.compare(result[:2], reference.ragged_attention, *tensors)
    split = version_3.flash_attn_func(q, k, v, num_splits=2, return_attn_probs=True)
    fa.compare(split, reference.attention, q, k, v)
    with pytest.raises(NotImplementedError, match="cu_seqlens_k_new"):
        version_3.flash_attn_with_kvcache(q[0], k, v, k[0], v[0], cu_seqlens_k_new=cu_k)


LACKED = [
    "qv",
    "pack_gqa",
    "sm_margin",
    "scheduler_metadata",
    "rotary_seqlens",
    "seqlens_rotary",
    "leftpad_k",
]


@pytest.mark.parametrize("module", [version_2, version_3], ids=["2", "3"])
def test_what_we_lack_is_refused_by_name(module):
    refused = []
    for function in (f for name, f in adapters_in(module).items() if "flash_attn" in name):
        spec = inspect.getfullargspec(function)
        required = [None] * (len(spec.args) - len(spec.defaults or ()))
        taken = {"qv"} if function.__name__ == "flash_attn_with_kvcache" else set()
        for name in set(LACKED) & set(spec.args) - taken:
            with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
                function(*required, **{name: 1})
            refused.append(name)
    assert refused


@pytest.mark.parametrize(
    "call",
    [
        lambda *qkv: version_2.flash_attn_func(*qkv),
        lambda *qkv: version_2._flash_attn_forward(*qkv, 0.0, None, False)[0],
        lambda *qkv: version_3.flash_attn_func(*qkv, None, False, None, sm_margin=0),
        lambda q, k, v: version_3.flash_attn_qkvpacked_func(torch.stack([k, k, v], 2)),
        lambda *qkv: version_3.flash_attn_with_kvcache(*qkv),
    ],
)
def test_an_adapter_compiles_whole_and_only_once(fa, call):
    qkv = fa.qkv(20)
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    compiled(*qkv)
    expected = call(*qkv)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*qkv), expected)
