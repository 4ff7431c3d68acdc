"""The picture of a trace: a panel for each kernel, and a row for each warp."""

from collections.abc import Mapping
from typing import Any

from fa_bench.report.plots import finish_png, new_figure
from fa_bench.report.timeline import PHASE_NAMES, WARPGROUP_WARPS
from fa_kernels.tools import Phase, Trace
from fa_profile.command import CommandError

_COLOURS = {
    Phase.WAIT_FOR_DATA: "#555555",
    Phase.WAIT_FOR_TURN: "#D0D0D0",
    Phase.MULTIPLY: "#0072B2",
    Phase.SOFTMAX: "#E69F00",
    Phase.STORE: "#009E73",
}
_MAX_TITLE = 130


def trace_png(
    traces: Mapping[str, Trace], where: str, unit: str, start: int | None, cycles: int
) -> bytes:
    """Each panel is `cycles` wide, from `start` or else around the middle of its trace."""
    heights = [0.9 + 0.14 * len(trace.warps) for trace in traces.values()]
    figure = new_figure(10, sum(heights) + 0.9, where)
    panels = figure.subplots(len(traces), squeeze=False, height_ratios=heights)[:, 0]
    ends = {name: max(spans[-1].end for spans in trace.warps) for name, trace in traces.items()}
    width = min(cycles, max(ends.values()))
    for axes, (name, trace) in zip(panels, traces.items(), strict=True):
        first = max(ends[name] - width, 0) // 2 if start is None else start
        if first >= ends[name]:
            raise CommandError(f"--start {start} is past the end of {name}, at {ends[name]}")
        axes.set_title(name[:_MAX_TITLE], loc="left", fontsize=9)
        _draw(axes, trace, first, first + width)
    panels[-1].set_xlabel(f"{unit} since the CTA's start")
    return finish_png(figure)


def _draw(axes: Any, trace: Trace, first: int, last: int) -> None:
    for warp, spans in enumerate(trace.warps):
        shown = [span for span in spans if span.end > first and span.start < last]
        top = warp + warp // WARPGROUP_WARPS  # an empty row between warpgroups
        for phase, name in PHASE_NAMES.items():
            bars = [(span.start, span.end - span.start) for span in shown if span.phase is phase]
            axes.broken_barh(bars, (top, 0.85), facecolors=_COLOURS[phase], label=name)
    groups = range(len(trace.warps) // WARPGROUP_WARPS)
    middles = [group * (WARPGROUP_WARPS + 1) + WARPGROUP_WARPS / 2 for group in groups]
    axes.set_yticks(middles, [f"Warpgroup {group}" for group in groups])
    axes.set_xlim(first, last)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
