"""Seeded random shapes, strides and options against the reference."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

# Each entry is one kernel, and everything that is drawn is a run-time argument of it.
KERNELS = {
    "plain": [],
    "causal": ["causal"],
    "window": ["window_size"],
    "everything": ["window_size", "softcap", "alibi_slopes", "sinks"],
}
EACH_KERNEL = pytest.mark.parametrize("kernel", KERNELS)
EXAMPLES = settings(max_examples=12, suppress_health_check=list(HealthCheck))
LENGTHS = st.integers(0, 280) | st.sampled_from([1, 63, 64, 65, 127, 128, 129, 192, 256])


class Draw:
    def __init__(self, fa, data):
        self._fa, self._draw = fa, data.draw
        torch.manual_seed(self(st.integers(0, 99)))
        self.kv_heads = self(st.integers(1, 2))
        self.heads = self.kv_heads * self(st.integers(2, 3))
        self.d = self(st.sampled_from([8, 24, 56]))
        self.batch = self(st.integers(1, 3))

    def __call__(self, strategy):
        return self._draw(strategy)

    def lengths(self):
        return [self(LENGTHS) for _ in range(self.batch)]

    def view(self, *shape):
        """Random values, with the outer axes in any order and NaN in the gaps between them."""
        order = [*self(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        gaps = [self(st.integers(0, 1)) for _ in shape[:-1]] + [self(st.sampled_from([0, 8, 3]))]
        memory = self._fa.randn(*(shape[axis] + gaps[axis] for axis in order)).fill_(torch.nan)
        whole = memory.permute([order.index(axis) for axis in range(len(shape))])
        return whole[tuple(slice(size) for size in shape)].copy_(self._fa.randn(*shape))

    def qkv(self, q_rows, k_rows):
        q = self.view(*q_rows, self.heads, self.d)
        return q, *(self.view(*k_rows, self.kv_heads, self.d) for _ in "kv")

    def options(self, kernel):
        choices = {
            "causal": True,
            "window_size": (self(LENGTHS), self(LENGTHS)),
            "softcap": self(st.sampled_from([1.0, 20.0])),
            "alibi_slopes": self._fa.randn(self.batch, self.heads).float().abs() / 8,
            "sinks": self._fa.randn(self.heads).float() * 3,
        }
        scale = self(st.sampled_from([None, 0.01, 2.0]))
        return {"softmax_scale": scale} | {name: choices[name] for name in KERNELS[kernel]}


@EACH_KERNEL
@EXAMPLES
@given(data=st.data())
def test_dense(fa, kernel, data):
    draw = Draw(fa, data)
    tensors = draw.qkv((draw.batch, draw(LENGTHS)), (draw.batch, draw(LENGTHS)))
    fa.check_dense(*tensors, **draw.options(kernel))


@EACH_KERNEL
@EXAMPLES
@given(data=st.data())
def test_ragged(fa, kernel, data):
    draw = Draw(fa, data)
    lengths_q, lengths_k = draw.lengths(), draw.lengths()
    tensors = draw.qkv((sum(lengths_q),), (sum(lengths_k),))
    fa.check_ragged(*tensors, fa.offsets(lengths_q), fa.offsets(lengths_k), **draw.options(kernel))


@pytest.mark.parametrize("kernel", ["plain", "everything"])
@EXAMPLES
@given(data=st.data())
def test_cached(fa, kernel, data):
    draw = Draw(fa, data)
    ends, options = draw.lengths(), draw.options(kernel)
    starts = [draw(st.integers(0, end)) for end in ends]
    q, k, v = draw.qkv((draw.batch, draw(st.integers(1, 40))), (draw.batch, max(ends)))
    tables = {"cache_seqlens": fa.int32(ends), "cache_leftpad": fa.int32(starts)}
    result = fa.cached(q, k, v, num_splits=draw(st.integers(2, 9)), **tables, **options)
    sequences = ([x[b, starts[b] : ends[b]] for b in range(draw.batch)] for x in (k, v))
    fa.compare_to_sequences(result, q, *sequences, **options)
