"""The four functions that take q, k and v, or k and v, in one tensor."""

import inspect
from unittest import mock

import pytest
import torch

import fa_kernels


@pytest.fixture(params=["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def kind(request):
    return request.param


def both_ways(fa, kind, d=64):
    """The leaves, and functions that attend to them packed and apart."""
    ragged = kind.startswith("varlen")
    outer, cu = ((70,), fa.offsets([25, 0, 40])) if ragged else ((2, 35), None)
    if "qkv" in kind:
        leaves, lengths = [fa.randn(*outer, 3, 2, d)], (cu, 40)
    else:
        leaves, lengths = [fa.randn(*outer, 4, d), fa.randn(*outer, 2, 2, d)], (cu, cu, 40, 40)
    function = getattr(fa_kernels, f"flash_attn_{kind}_func")

    def packed(*tensors):
        return function(*tensors, *lengths * ragged, 0.0, 0.2, True, deterministic=True)

    def apart(*tensors):
        qkv, options = (*tensors[:-1], *tensors[-1].unbind(-3)), (0.0, 0.2, True)
        if ragged:
            qkv = (*qkv, cu, cu, 40, 40)
        plain = fa_kernels.flash_attn_varlen_func if ragged else fa_kernels.flash_attn_func
        return plain(*qkv, *options, deterministic=True)

    return [x.requires_grad_() for x in leaves], packed, apart


def results(function, leaves):
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, out.detach())


def test_the_gradient_is_written_in_its_place(fa, kind):
    leaves, packed, apart = both_ways(fa, kind)
    with mock.patch.object(torch, "stack", side_effect=AssertionError("a copy")):
        found = results(packed, leaves)
    assert all(map(torch.equal, found, results(apart, leaves)))


def test_padded_and_compiled_calls_stack_theirs(fa_default):
    leaves, packed, apart = both_ways(fa_default, "qkvpacked", d=20)
    expected = results(apart, leaves)
    compiled = torch.compile(packed, backend="aot_eager", fullgraph=True)
    for function in (packed, compiled):
        assert all(map(torch.equal, results(function, leaves), expected))


def test_with_no_queries_the_gradient_is_zero(fa_default):
    q, kv = fa_default.randn(1, 0, 2, 64), fa_default.randn(1, 9, 2, 2, 64).requires_grad_()
    fa_kernels.flash_attn_kvpacked_func(q, kv).sum().backward()
    assert torch.equal(kv.grad, torch.zeros_like(kv))


def test_the_options_follow_in_flash_attentions_order(kind):
    def options(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.default is not p.empty]

    packed = options(getattr(fa_kernels, f"flash_attn_{kind}_func"))
    assert packed[:8] == options(fa_kernels.flash_attn_func)[:8]


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"qkv must have the shape \(batch, seq, 3, heads, d\)"):
        fa_kernels.flash_attn_qkvpacked_func(torch.empty(1, 8, 2, 4, 64))
    with pytest.raises(TypeError, match="kv must be a tensor"):
        fa_kernels.flash_attn_kvpacked_func(torch.empty(1, 8, 4, 64), None)
