"""Charts of a timing run. Only this module imports matplotlib."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fa_bench.measure.ladder import step_results
from fa_bench.measure.results import REFERENCE_NAMES, REFERENCE_TITLES, Race, Role
from fa_bench.report.summary import Sweep, case_of, first, throughput
from fa_bench.report.tables import shape_of
from fa_configs.enums import DType
from fa_configs.roofline import Gpu
from fa_configs.steps import STEPS, Step
from fa_profile.command import CommandError, printable

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
except ImportError:
    raise CommandError("charts need matplotlib: pip install matplotlib") from None

MAX_KERNELS = 6  # of ours in one chart: the fastest
MAX_PANELS = 12  # in one figure
_MAX_LABEL = 110

_OUR_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "s^vD<>P"
_TITLES = {REFERENCE_NAMES[key]: title for key, title in REFERENCE_TITLES.items()}
_styled = matplotlib.rc_context(
    {
        "text.parse_math": False,  # a name with dollar signs is text
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.titlesize": 11,
        "grid.alpha": 0.3,
        "legend.frameon": False,
        "legend.fontsize": 9,
    }
)


@_styled
def throughput_png(sweeps: Sequence[Sweep], title: str) -> bytes:
    """Throughput against length, with a panel for each sweep."""
    columns = 2 if len(sweeps) in (2, 4) else min(len(sweeps), 3)
    rows = math.ceil(len(sweeps) / columns)
    figure = new_figure(max(4.3 * columns, 8), 3.4 * rows + 1.2, title)
    styles = _Styles()
    for place, sweep in enumerate(sweeps, start=1):
        axes = figure.add_subplot(rows, columns, place)
        workloads = sorted(sweep.workloads, key=lambda each: (each.decode * each.batch, each.seq_k))
        names = _shown(sweep)
        for index, name in enumerate(names):
            curve, style = sweep.curves[name], styles.of(sweep, name)
            values = [throughput(curve[each]) if each in curve else math.nan for each in workloads]
            if len(workloads) > 1 and not workloads[0].decode:
                axes.plot(values, **style)
                continue
            width = 0.8 / len(names)  # no line joins shapes that are not a series
            places = [x - 0.4 + (index + 0.5) * width for x in range(len(workloads))]
            axes.bar(places, values, width, color=style["color"], label=style["label"])
        axes.set_xticks(range(len(workloads)), [shape_of(each) for each in workloads], fontsize=9)
        label = "batch x cache length" if workloads[0].decode else "sequence length"
        label = "tokens in sequences" if workloads[0].lengths else label
        axes.set(title=sweep.title, xlabel=label, ylabel=sweep.unit)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(axis="y")
    return finish_png(figure)


@_styled
def ladder_png(race: Race, title: str, ladder: Sequence[Step] = STEPS) -> bytes:
    """A bar for each step's best config, a mark for its fixed tile, and the references as lines."""
    steps, workload = step_results(race, ladder), race.baseline.workload
    subtitle = f"{case_of(workload, race.baseline.regime)}, length {workload.seq_k}"
    figure = new_figure(11, 0.3 * len(steps) + 2, f"{title}: {subtitle}")
    axes = figure.add_subplot()
    places = range(len(steps))
    axes.barh(places, [each.best.tflops for each in steps], color="#56B4E9", label="best config")
    fixed = [each.fixed.tflops if each.fixed else math.nan for each in steps]
    if any(each.fixed for each in steps):
        axes.plot(fixed, places, "D", color="#003B5C", markersize=4, label="fixed tile shape")
    references = [each for each in race.entries if each.role is Role.REFERENCE]
    for reference, dashes in zip(references, itertools.cycle(("--", ":", "-."))):
        axes.axvline(reference.tflops, color="0.3", linestyle=dashes, label=_label(reference.name))
    names = [f"{each.step.technique}  {each.step.number:>2}" for each in steps]
    axes.set_yticks(places, names, fontsize=9)
    axes.set(xlabel="TFLOP/s", ylim=(len(steps) - 0.4, -0.6))
    speeds = axes.secondary_yaxis("right")
    speeds.set_yticks(places, [f"{each.best.tflops:.0f}" for each in steps], fontsize=9)
    speeds.tick_params(length=0)
    speeds.spines["right"].set_visible(False)
    axes.grid(axis="x")
    return finish_png(figure)


@_styled
def roofline_png(sweeps: Sequence[Sweep], gpu: Gpu | None, title: str) -> bytes:
    """A line for each contender in each sweep, under the GPU's data-sheet roof if it is known."""
    figure = new_figure(8, 5.5, title)
    axes = figure.add_subplot(xscale="log", yscale="log")
    styles, intensities = _Styles(), []
    for sweep in sweeps:
        for name in _shown(sweep):
            curve = sweep.curves[name]
            xs = [workload.matmul_flop / workload.bytes_moved for workload in curve]
            rates = [each.tflops for each in curve.values()]
            axes.plot(xs, rates, linewidth=0.7, markersize=4, **styles.of(sweep, name))
            intensities += xs
    roofs = [] if gpu is None else [gpu]
    dtypes = {each.dtype for sweep in sweeps for curve in sweep.curves.values() for each in curve}
    if gpu is not None and gpu.fp8_tflops and DType.FP8 in dtypes:
        roofs.append(replace(gpu.multiplying(DType.FP8), name=f"{gpu.name} FP8"))
    for roof in roofs:
        ridge = roof.ridge_intensity
        xs = [min(*intensities, ridge) / 1.5, ridge, max(*intensities, ridge) * 1.5]
        peaks = f"{roof.bandwidth_gb_s:.0f} GB/s, {roof.peak_tflops:.0f} TFLOP/s"
        label = f" {roof.name} data sheet: {peaks}"
        axes.plot(xs, [roof.attainable_tflops(x) for x in xs], color="black", label=label)
    axes.set(xlabel="FLOPs per byte, with each tensor moved once", ylabel="TFLOP/s")
    _plain_log_ticks(axes)
    axes.grid()
    return finish_png(figure)


class _Styles:
    """A contender looks the same in every panel: references grey, our kernels in colour."""

    def __init__(self) -> None:
        self._seen: dict[Role, list[str]] = {Role.REFERENCE: [], Role.KERNEL: []}

    def of(self, sweep: Sweep, name: str) -> dict[str, Any]:
        role = first(sweep.curves[name]).role
        if name not in (seen := self._seen[role]):
            seen.append(name)
        index = seen.index(name)
        if role is Role.KERNEL:
            lap, place = divmod(index, len(_OUR_COLOURS))
            return {"label": _label(name), "color": _OUR_COLOURS[place], "marker": "oX*"[lap % 3]}
        shade, marker = ("0.65", "0.2", "0.45", "0.8")[index % 4], _MARKERS[index % len(_MARKERS)]
        return {"label": _label(name), "color": shade, "marker": marker, "linestyle": "--"}


def _shown(sweep: Sweep) -> list[str]:
    ours = sorted(sweep.names(Role.KERNEL), key=lambda name: -(sweep.harmonic_mean(name) or 0))
    return sweep.names(Role.REFERENCE)[: len(_TITLES)] + ours[:MAX_KERNELS]


def _label(name: str) -> str:
    text = _TITLES.get(name, "ours" if name == "default" else printable(name))
    return f" {text[:_MAX_LABEL]}"  # matplotlib hides a label that starts with an underscore


def _plain_log_ticks(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def new_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    figure.suptitle(printable(title)[:_MAX_LABEL])
    return figure


def finish_png(figure: Figure) -> bytes:
    """Adds one legend under all the panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    room = int(12 * figure.get_figwidth() / (max(map(len, entries)) + 6))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=max(room, 1))
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
