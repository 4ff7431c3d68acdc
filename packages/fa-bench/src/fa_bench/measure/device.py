"""All that touches the GPU directly: graph capture, the timer, the profiler switch and NVML."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property

import torch
from torch import Tensor

from fa_bench.measure.contenders import Call
from fa_bench.measure.nvml import Monitor
from fa_bench.measure.results import Regime, Sample
from fa_kernels.tools import gpu_target
from fa_profile.command import CommandError

MARKER_KERNEL = "spin_kernel"
REST_S = 0.015
BURST_MS = 25  # a sustained sample runs this long untimed, then this long timed
_FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
_HEAD_START_CYCLES = 1_000_000  # for the host to queue a replay before the clock starts
_MAX_HEAD_START_CYCLES = 1_000 * _HEAD_START_CYCLES

Replay = Callable[[], None]


class Gpu:
    """The current CUDA device. Get one from `open_gpu`."""

    def __init__(self) -> None:
        index = torch.cuda.current_device()
        properties = torch.cuda.get_device_properties(index)
        self.device = torch.device("cuda", index)
        self.target = gpu_target(index)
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
        milliseconds = self._rested(replay) if regime is Regime.RESTED else self._sustained(replay)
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

    def _rested(self, replay: Replay) -> float:
        """A sample whose clock starts before all is queued holds host time, and is taken again."""
        head_start = _HEAD_START_CYCLES
        while head_start <= _MAX_HEAD_START_CYCLES:
            time.sleep(REST_S)
            self._flush.zero_()
            self._queue(replay, head_start, untimed=0, timed=1)
            if not self._start.query():
                return self._elapsed_ms()
            self._end.synchronize()
            head_start *= 4
        raise CommandError("the host cannot queue ahead of the GPU; is CUDA_LAUNCH_BLOCKING set?")

    def _sustained(self, replay: Replay) -> float:
        self._queue(replay, _HEAD_START_CYCLES, untimed=0, timed=1)
        count = math.ceil(BURST_MS / self._elapsed_ms())
        self._queue(replay, _HEAD_START_CYCLES, untimed=count, timed=count)
        return self._elapsed_ms() / count

    def _queue(self, replay: Replay, head_start: int, untimed: int, timed: int) -> None:
        torch.cuda._sleep(head_start)
        for _ in range(untimed):
            replay()
        self._start.record()
        for _ in range(timed):
            replay()
        self._end.record()

    def _elapsed_ms(self) -> float:
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))


def has_gpu() -> bool:
    return torch.cuda.is_available()


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process. Only a process's first streams keep a workspace, so with one for each
    command a call's host time would depend on how many experiments ran before it."""
    return torch.cuda.Stream()


@contextmanager
def open_gpu(lock_clocks: bool = False) -> Iterator[Gpu]:
    """Everything in the block runs on one side stream.

    The default stream cannot capture, and a backward is captured only on its forward's stream.
    """
    if not has_gpu():
        raise CommandError(
            f"this command needs a CUDA GPU, and torch {torch.__version__} sees none"
        )
    torch.cuda.empty_cache()  # each command starts as it would in a process of its own
    with torch.cuda.stream(_side_stream()):
        gpu = Gpu()
        with gpu.monitor.locked_clocks() if lock_clocks else nullcontext():
            yield gpu
