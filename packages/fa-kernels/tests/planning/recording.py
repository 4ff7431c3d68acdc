"""A back end that records a call's launches and runs none, and calls to try on it."""

import contextlib

import pytest
import torch

import fa_kernels
from fa_configs.identity import find_symbol
from fa_kernels.runtime.backend import cpu_backend

ARCHS = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


class Recorder:
    name = "NVIDIA H100 80GB HBM3"
    sm_count = 132
    max_shared_bytes = 232448

    def __init__(self, arch):
        self.arch, self.launches = arch, []

    def load(self, kernel):
        pass

    def run(self, launches, arguments, workspace):
        self.launches += launches


@contextlib.contextmanager
def planned(arch="sm_90a"):
    recorder = Recorder(arch)
    with cpu_backend(recorder):
        yield recorder.launches


def symbols(launches):
    return {launch.kernel.source.symbol for launch in launches}


def kernels(launches):
    """The attention kernels among `launches`, each with its config and traits."""
    return [kernel for launch in launches if (kernel := find_symbol(launch.kernel.source.symbol))]


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def decode(batch, length, seq_q=1, **options):
    cache = empty(1, 1, 8, 128).expand(batch, length, -1, -1)
    fa_kernels.flash_attn_with_kvcache(empty(batch, seq_q, 32, 128), cache, cache, **options)


def step(total_q, batch, pages, **options):
    q, cache = empty(1, 32, 128).expand(total_q, -1, -1), empty(1, 16, 8, 128)
    tables = [torch.zeros(n, dtype=torch.int32) for n in (batch + 1, batch, (batch, pages))]
    fa_kernels.flash_attn_varlen_func(
        q,
        cache,
        cache,
        tables[0],
        None,
        None,
        None,
        seqused_k=tables[1],
        block_table=tables[2],
        **options,
    )
