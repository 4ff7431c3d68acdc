"""All that touches the GPU directly: graph capture, the timer, the profiler switch and NVML."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from fa_bench.contenders import Call
from fa_bench.nvml import Monitor
from fa_bench.results import Regime, Sample
from fa_kernels.planning.plan import Target
from fa_kernels.runtime.cuda import cuda_backend
from fa_profile.command import CommandError

MARKER_KERNEL = "spin_kernel"
REST_S = 0.015
BURST_MS = 25  # a sustained sample runs this long untimed, then this long timed
_FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
_HEAD_START_CYCLES = 400_000  # for the host to queue a replay before the clock starts

Replay = Callable[[], None]


class Gpu:
    """The current CUDA device. Get one from `open_gpu`."""

    def __init__(self) -> None:
        index = torch.cuda.current_device()
        backend, properties = cuda_backend(index), torch.cuda.get_device_properties(index)
        self.device = torch.device("cuda", index)
        self.target = Target(backend.arch, backend.name, backend.sm_count)
        self.memory_bytes: int = properties.total_memory
        self.monitor = Monitor(f"GPU-{properties.uuid}")
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def capture(self, call: Call) -> tuple[Replay, tuple[Tensor, ...]]:
        """A graph of the call, and its results. They hold only until another graph is replayed.

        `torch.cuda.graph` would collect garbage and empty the allocator's cache each time.
        """
        # All graphs share a pool, which lives as long as one of them. A failed capture spoils it.
        owner, self._pool_owner = self._pool_owner, None
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=None if owner is None else owner.pool())
        gc.disable()  # freeing another graph is not allowed during a capture
        try:
            results = call()
        finally:
            try:
                graph.capture_end()
            finally:
                gc.enable()
        self._pool_owner = graph
        return graph.replay, results

    def sample(self, replay: Replay, regime: Regime) -> Sample:
        if regime is Regime.RESTED:
            time.sleep(REST_S)
            self._flush.zero_()
            milliseconds = self._time(replay, untimed=0, timed=1)
        else:
            count = math.ceil(BURST_MS / self._time(replay, untimed=0, timed=1))
            milliseconds = self._time(replay, untimed=count, timed=count)
        return Sample(milliseconds, self.monitor.sm_clock_mhz(), self.monitor.throttle_reasons())

    @contextmanager
    def profiled(self) -> Iterator[None]:
        """ncu, when started with `--profile-from-start off`, sees only this block's launches."""
        self.synchronize()
        with torch.cuda.profiler.profile():
            yield
            self.synchronize()

    def mark(self) -> None:
        """Launches MARKER_KERNEL, which does nothing."""
        torch.cuda._sleep(1)

    @cached_property
    def _flush(self) -> Tensor:
        return torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=self.device)

    def _time(self, replay: Replay, untimed: int, timed: int) -> float:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for _ in range(untimed):
            replay()
        self._start.record()
        for _ in range(timed):
            replay()
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / timed


def has_gpu() -> bool:
    return torch.cuda.is_available()


@contextmanager
def open_gpu(lock_clocks: bool = False) -> Iterator[Gpu]:
    """Everything in the block runs on one side stream.

    The default stream cannot capture, and a backward is captured only on its forward's stream.
    """
    if not has_gpu():
        raise CommandError(
            f"this command needs a CUDA GPU, and torch {torch.__version__} sees none"
        )
    torch.cuda.empty_cache()  # what an earlier command left cached serves only that one's stream
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu = Gpu()
        with gpu.monitor.locked_clocks() if lock_clocks else nullcontext():
            yield gpu
