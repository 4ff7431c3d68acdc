"""`fa` calls the public functions on one kernel family, and holds them to the reference.

Every distinct kernel has to be compiled, so tests stay with the defaults of `qkv` where they can.
"""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_config
from fa_configs.traits import Traits
from fa_kernels import reference
from fa_kernels.planning import dispatch
from fa_kernels.planning.dispatch import forget_plans
from fa_kernels.runtime import cuda
from fa_kernels.runtime.cuda import cuda_backend

GPU = pytest.mark.gpu
FAMILIES = [
    pytest.param(("sm_80", "portable"), id="sm_80"),
    pytest.param(("sm_90a", "hopper"), id="sm_90a"),
    pytest.param(("gpu", "portable"), id="gpu_portable", marks=GPU),
    pytest.param(("gpu", "hopper"), id="gpu_hopper", marks=GPU),
]
# On a whole GPU a small call gets low tiles, and one of them for each block. Planned for three SMs,
# as in the emulator, it keeps every consumer busy and crosses from tile to tile.
CROWDED = pytest.param(("gpu", "hopper", 3), id="gpu_hopper_crowded", marks=GPU)


@contextlib.contextmanager
def nan_in_new_tensors():
    """In deterministic mode torch.empty gives NaN, so a row that no kernel writes shows."""
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


def _allocator_of_nan(like):
    def allocate(shape, strides, dtype):
        return like.new_empty_strided(shape, strides, dtype=dtype).fill_(torch.nan)

    return allocate


def _storage_of_nan(size_bytes, device):
    return torch.full((size_bytes,), 0xFF, dtype=torch.uint8, device=device)


def _differentiate(function, tensors, d_results, options):
    """The gradients of q, k, v and, if there are any, the sinks."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    if "sinks" in options:
        leaves.append(options["sinks"].detach().requires_grad_())
        options = options | {"sinks": leaves[3]}
    results = function(*leaves[:3], *tensors[3:], **options)[: len(d_results)]
    d_results = [d.to(result.dtype) for d, result in zip(d_results, results, strict=True)]
    # Not nan_in_new_tensors: that would make every backward pass the deterministic one.
    launcher = cuda_backend(0).launcher if tensors[0].is_cuda else mock.Mock()
    launcher.uses_scratch = False
    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(dispatch, "allocator_like", _allocator_of_nan),
        mock.patch.object(cuda, "_new_storage", _storage_of_nan),
    ):
        stack.callback(setattr, launcher, "uses_scratch", True)
        return torch.autograd.grad(results, leaves, d_results)


class Harness:
    def __init__(self, device, arch, forces_portable=False):
        self.device, self.arch = device, arch
        self._forces_portable = forces_portable
        torch.manual_seed(0)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device, dtype=dtype)

    def int32(self, values):
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths, start=0):
        return self.int32(list(itertools.accumulate(lengths, initial=start)))

    def qkv(self, seq_q, seq_k=None, *, batch=1, heads=(4, 2), d=64, d_value=None, **dtype):
        seq_k = seq_q if seq_k is None else seq_k
        return (
            self.randn(batch, seq_q, heads[0], d, **dtype),
            self.randn(batch, seq_k, heads[1], d, **dtype),
            self.randn(batch, seq_k, heads[1], d_value or d, **dtype),
        )

    def config(self, q, decode=False):
        """What makes a GPU run the portable family. The emulator chooses by its architecture."""
        if not self._forces_portable:
            return None
        return default_config(
            "sm_80", DType.parse(str(q.dtype)), q.shape[-1], Traits(pack_gqa=decode)
        )

    def dense(self, q, k, v, *, config=None, **options):
        with nan_in_new_tensors():
            config = config or self.config(q)
            return fa_kernels.flash_attn_func(q, k, v, return_lse=True, config=config, **options)

    def ragged(self, q, k, v, cu_q, cu_k, *, config=None, **options):
        longest = (options.pop("max_seqlen_q", len(q)), len(k))
        with nan_in_new_tensors():
            return fa_kernels.flash_attn_varlen_func(
                q,
                k,
                v,
                cu_q,
                cu_k,
                *longest,
                return_lse=True,
                config=config or self.config(q),
                **options,
            )

    def cached(self, q, *arguments, **options):
        config = self.config(q, decode=q.dim() == 4 and q.shape[1] <= 64)
        with nan_in_new_tensors():
            return fa_kernels.flash_attn_with_kvcache(
                q, *arguments, return_softmax_lse=True, config=config, **options
            )

    def check_dense(self, q, k, v, *, config=None, **options):
        result = self.dense(q, k, v, config=config, **options)
        self.compare(result, reference.attention, q, k, v, **options)
        return result

    def check_ragged(self, *tensors, config=None, **options):
        result = self.ragged(*tensors, config=config, **options)
        self.compare(result, reference.ragged_attention, *tensors, **options)
        return result

    def compare_to_sequences(self, result, q, keys, values, **options):
        """For a dense batch of queries, each with its own list of keys and values."""
        cu_q, cu_k = self.offsets([q.shape[1]] * len(q)), self.offsets(map(len, keys))
        flat = result[0].flatten(0, 1), result[1].transpose(0, 1).flatten(1)
        tensors = q.flatten(0, 1), torch.cat(keys), torch.cat(values), cu_q, cu_k
        self.compare(flat, reference.ragged_attention, *tensors, **options)

    @staticmethod
    def compare(result, formula, *tensors, **options):
        out, lse = result
        exact, exact_lse = formula(*tensors, **options)
        plain, _ = formula(*tensors, dtype=tensors[0].dtype, **options)
        assert (out.dtype, lse.dtype) == (plain.dtype, torch.float32)
        steps = reference.rounding_steps(tensors[0].dtype)
        accuracy = reference.accuracy(out, exact, plain, steps=steps)
        assert accuracy.passed, accuracy
        tanh_error = options.get("softcap", 0) * 2**-10
        rtol = 2**-8 if tensors[0].dtype == torch.float8_e4m3fn else 1e-5  # Q K^T is cut off too
        torch.testing.assert_close(lse.double(), exact_lse, rtol=rtol, atol=2e-3 + tanh_error)

    def gradients(self, tensors, d_results, **options):
        """`tensors` are q, k, v and perhaps two of offsets; `d_results`, d_o and perhaps d_lse."""
        function = self.dense if len(tensors) == 3 else self.ragged
        return _differentiate(function, tensors, d_results, options)

    def check_gradients(self, *tensors, d_o=None, d_lse=None, deterministic=False, **options):
        q, _, v = tensors[:3]
        d_o = self.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype) if d_o is None else d_o
        d_results = (d_o,) if d_lse is None else (d_o, d_lse)
        gradients = self.gradients(tensors, d_results, deterministic=deterministic, **options)
        self.compare_gradients(gradients, tensors, d_results, **options)
        return gradients

    @staticmethod
    def compare_gradients(gradients, tensors, d_results, **options):
        formula = reference.attention if len(tensors) == 3 else reference.ragged_attention
        wide = [x.double() if x.is_floating_point() else x for x in tensors]
        exact = _differentiate(formula, wide, d_results, options)
        plain = _differentiate(formula, tensors, d_results, options | {"dtype": tensors[0].dtype})
        for index, three in enumerate(zip(gradients, exact, plain, strict=True)):
            accuracy = reference.accuracy(*three, reference.GRADIENT_FACTOR)
            assert accuracy.passed, (("q", "k", "v", "sinks")[index], accuracy)

    def paged(self, sequences, page_size):
        """Keys and values in shuffled pages that are otherwise NaN, and their block table."""
        keys, values = sequences
        pages_each = max(len(k) for k in keys) // page_size + 1
        table = torch.randperm(len(keys) * pages_each, device=self.device).view(len(keys), -1)
        caches = []
        for rows in (keys, values):
            cache = rows[0].new_full((table.numel(), page_size, *rows[0].shape[1:]), torch.nan)
            for pages, sequence in zip(table, rows, strict=True):
                position = torch.arange(len(sequence), device=self.device)
                cache[pages[position // page_size], position % page_size] = sequence
            caches.append(cache)
        return *caches, table.int()


@contextlib.contextmanager
def _planned_for(sm_count):
    """A GPU's plans are cached as if its size never changed."""
    with mock.patch.object(cuda_backend(0), "sm_count", sm_count):
        forget_plans()
        yield
    forget_plans()


def _harness(place, family, sm_count=None):
    if place != "gpu":
        with fa_kernels.emulate(place):
            yield Harness("cpu", place)
    elif family == "hopper" and cuda_backend(0).arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    else:
        with _planned_for(sm_count or cuda_backend(0).sm_count):
            yield Harness("cuda", cuda_backend(0).arch, forces_portable=family == "portable")
        torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture(params=[*FAMILIES, CROWDED])
def fa(request):
    """Both families, in the emulator and on the GPU."""
    yield from _harness(*request.param)


@pytest.fixture(params=FAMILIES[2:])
def fa_gpu(request):
    """Both families, for what is too big for the emulator or means nothing in it."""
    yield from _harness(*request.param)


@pytest.fixture(params=FAMILIES[1::2])
def fa_hopper(request):
    yield from _harness(*request.param)


@pytest.fixture(params=["sm_90a", pytest.param("gpu", marks=GPU)])
def fa_default(request):
    """Whichever family a call gets by itself, for tests of the layers above the kernels."""
    yield from _harness(request.param, None)


@pytest.fixture
def fa_small():
    """The least shared memory that a supported GPU has."""
    yield from _harness("sm_86", "portable")
