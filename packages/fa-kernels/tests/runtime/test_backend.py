import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fa_kernels.runtime.backend import backend_for, cpu_backend
from fa_kernels.runtime.cuda import architecture_of
from fa_kernels.runtime.launch import Launch, TensorMapSpec

CPU = torch.device("cpu")
SPEC = TensorMapSpec(2, (128, 100, 1, 1), (256, 0, 0), (64, 64, 1, 1))


def test_cpu_backends_nest_reach_other_threads_and_end():
    with cpu_backend("outer"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), cpu_backend("inner"):
            assert pool.submit(backend_for, CPU).result() == "inner"
            raise KeyError
        assert backend_for(CPU) == "outer"
        with pytest.raises(ValueError, match="'meta'"):
            backend_for(torch.device("meta"))
    with pytest.raises(ValueError, match=r"'cpu'.*emulate"):
        backend_for(CPU)


def test_unsupported_gpu():
    with pytest.raises(RuntimeError, match=r"Tesla T4.*7\.5.*Ampere or newer"):
        architecture_of("Tesla T4", 7, 5)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"dims": (128, 0, 1, 1)}, "sizes from 1"),
        ({"box": (64, 257, 1, 1)}, "box sizes from 1 to 256"),
        ({"strides_bytes": (2**40, 0, 0)}, "strides from 0"),
        ({"strides_bytes": (264, 0, 0)}, "multiples of 16"),
        ({"box": (128, 64, 1, 1)}, "no wider than its swizzle"),
    ],
)
def test_tensor_map_rules(change, rule):
    with pytest.raises(ValueError, match=rule):
        dataclasses.replace(SPEC, **change)


def test_too_many_blocks():
    with pytest.raises(ValueError, match="blocks"):
        Launch(None, None, 2**31)
