"""A GPU's clocks and throttle reasons, and the one setting that we ever change."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pynvml

from fa_profile.command import CommandError, warn

_RATED_CLOCK = 0xFFFFFF01  # NVML_CLOCK_LIMIT_ID_TDP: what the GPU can hold at its power limit
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Monitor:
    """Reads one GPU through NVML. What NVML cannot tell is None."""

    def __init__(self, uuid: str) -> None:
        self._handle = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            warn(f"NVML cannot read this GPU ({error}), so clocks and throttling are unknown")

    def sm_clock_mhz(self) -> int | None:
        clock: int | None = self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        return clock

    def throttle_reasons(self) -> tuple[str, ...] | None:
        mask = self._query(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if mask is None:
            return None
        return tuple(reason for bit, reason in _THROTTLE_REASONS.items() if mask & bit)

    def describe(self) -> dict[str, object]:
        milliwatts = self._query(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return {
            "driver": self._query(lambda _: pynvml.nvmlSystemGetDriverVersion()),
            "max_sm_clock_mhz": self._query(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            "power_limit_w": None if milliwatts is None else milliwatts / 1000,
        }

    @contextmanager
    def locked_clocks(self) -> Iterator[None]:
        """Holds the SM clock at its rated value, and frees it however the block is left."""
        if self._handle is None:
            raise CommandError("--lock-clocks needs NVML, which cannot read this GPU")
        with stop_signals_as_interrupts(), ExitStack() as undo:
            undo.callback(self._unlock)  # first, so that no interrupt falls between the two
            try:
                pynvml.nvmlDeviceSetGpuLockedClocks(self._handle, _RATED_CLOCK, _RATED_CLOCK)
            except pynvml.NVMLError as error:
                undo.pop_all()
                raise CommandError(
                    f"cannot lock the clocks: {error}. Run as root, or drop --lock-clocks"
                ) from None
            yield

    def _unlock(self) -> None:
        try:
            pynvml.nvmlDeviceResetGpuLockedClocks(self._handle)
        except pynvml.NVMLError as error:
            warn(f"the clocks are still locked ({error}): run nvidia-smi --reset-gpu-clocks")

    def _query(self, function: Any, *arguments: Any) -> Any:
        try:
            return None if self._handle is None else function(self._handle, *arguments)
        except pynvml.NVMLError:
            return None


@contextmanager
def stop_signals_as_interrupts() -> Iterator[None]:
    """Makes `kill` or a closed terminal unwind like Ctrl-C. Under nohup a hang-up stays ignored."""
    defaults = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in defaults:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in defaults:
            signal.signal(number, signal.SIG_DFL)
