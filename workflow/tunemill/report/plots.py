"""The page's plots, as SVG that goes straight into the HTML."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from tunemill.benchmark.measurement import Ratio
from tunemill.report.findings import Finding

# With more models than this, names would not be legible, so a plot shows them ranked and unnamed.
MOST_NAMED = 30
_KERNELS_SHOWN = 8

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_RUNNER_COLOURS = {
    "tvm": "#0072b2",
    "tvm_untuned": "#56b4e9",
    "eager": "#7f7f7f",
    "inductor": "#d55e00",
    "onnxruntime": "#e69f00",
    "openvino": "#009e73",
    "torchscript": "#cc79a7",
}
_VERDICT_COLOURS = {"faster": "#0072b2", "slower": "#d55e00"}
_GREY = "#7f7f7f"

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tunemill",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b0b7c0",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}


def leads(findings: list[Finding]) -> str:
    """Each model against its best peer."""
    ranked = sorted(((f.lead, f) for f in findings if f.lead), key=lambda pair: -pair[0].value)
    with matplotlib.rc_context(_STYLE):
        axes = _ranking([finding for _, finding in ranked], 0.26, "speed relative to the best peer")
        for verdict in dict.fromkeys(finding.verdict for _, finding in ranked):
            points = [(at, lead) for at, (lead, f) in enumerate(ranked) if f.verdict == verdict]
            _intervals(axes, points, _VERDICT_COLOURS.get(verdict, _GREY), verdict, len(ranked))
        return _svg(axes, legend=True)


def speedups(findings: list[Finding]) -> str:
    """Every runner against eager."""
    ranked = [finding for finding in findings if finding.tvm.speedup]
    ranked.sort(key=lambda finding: finding.medians["tvm"] / finding.medians["eager"])
    points: dict[str, list[tuple[int, Ratio]]] = {}
    for position, finding in enumerate(ranked):
        for row in finding.rows:
            if row.speedup and row.runner != "eager":
                points.setdefault(row.runner, []).append((position, row.speedup))
    with matplotlib.rc_context(_STYLE):
        axes = _ranking(ranked, 0.2 + 0.06 * len(points), "speed relative to eager")
        for index, (runner, found) in enumerate(points.items()):
            shift = 0.7 * ((index + 0.5) / len(points) - 0.5)
            shifted = [(position + shift, ratio) for position, ratio in found]
            _intervals(axes, shifted, _RUNNER_COLOURS.get(runner, _GREY), runner, len(ranked))
        return _svg(axes, legend=True)


def latencies(finding: Finding) -> str:
    rows = [row for row in finding.rows if row.blocks]
    with matplotlib.rc_context(_STYLE):
        axes = _axes(3.9, 2.6, "ms per call")
        parts = axes.boxplot(
            [[time for block in row.blocks for time in block] for row in rows],
            orientation="horizontal",
            tick_labels=[row.runner for row in rows],
            whis=(5, 95),
            widths=0.55,
            showfliers=False,
            patch_artist=True,
            medianprops={"color": "black"},
        )
        for row, patch in zip(rows, parts["boxes"], strict=True):
            patch.set(facecolor=_RUNNER_COLOURS.get(row.runner, _GREY), edgecolor="none")
        axes.invert_yaxis()
        axes.set_xlim(left=0)
        return _svg(axes)


def progress(curve: list[tuple[float, float]]) -> str:
    with matplotlib.rc_context(_STYLE):
        axes = _axes(3.9, 2.6, "seconds of trials")
        axes.step(*zip(*curve, strict=True), where="post", color=_RUNNER_COLOURS["tvm"])
        axes.set(ylabel="best time of the tuned kernels, ms", ylim=(0, curve[0][1] * 1.1))
        axes.set_xlim(left=0)
        axes.grid(axis="y")
        return _svg(axes)


def kernels(finding: Finding) -> str:
    shown = finding.kernels[:_KERNELS_SHOWN]
    shares = {
        "of the model's time": [finding.share_of_time(kernel) for kernel in shown],
        "of the peak": [finding.share_of_peak(kernel) or 0 for kernel in shown],
    }
    with matplotlib.rc_context(_STYLE):
        axes = _axes(3.9, 2.6, "")
        for (label, values), shift, colour in zip(
            shares.items(), (-0.2, 0.2), (_RUNNER_COLOURS["tvm"], "#b9c2cc"), strict=True
        ):
            if any(values):
                positions = [position + shift for position in range(len(shown))]
                axes.barh(positions, values, height=0.4, color=colour, label=label)
        axes.set_yticks(range(len(shown)), [_short(kernel.name) for kernel in shown], fontsize=8)
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        return _svg(axes, legend=True)


def _axes(width: float, height: float, label: str) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.set_xlabel(label)
    axes.grid(axis="x")
    return axes


def _ranking(findings: list[Finding], row_inches: float, label: str) -> Axes:
    named = len(findings) <= MOST_NAMED
    axes = _axes(4.8, 1.2 + row_inches * len(findings) if named else 4, label)
    if named:
        axes.set_yticks(range(len(findings)), [_short(finding.label, 40) for finding in findings])
    else:
        axes.set_ylabel("models, by rank")
    axes.set_ylim(len(findings) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    return axes


def _intervals(
    axes: Axes, points: Sequence[tuple[float, Ratio]], colour: str, label: str, rows: int
) -> None:
    positions = [position for position, _ in points]
    lows = [ratio.low or ratio.value for _, ratio in points]
    highs = [ratio.high or ratio.value for _, ratio in points]
    size = 5 if rows <= MOST_NAMED else 1.5
    axes.hlines(positions, lows, highs, color=colour, linewidth=size / 3)
    values = [ratio.value for _, ratio in points]
    axes.plot(values, positions, "o", color=colour, markersize=size, label=label)
    # The default marks only powers of ten, and most speedups lie within one.
    left, right = axes.get_xlim()
    decades = math.log10(right / left)
    fine = (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    steps = fine if decades < 0.9 else (1, 2, 5) if decades < 2.5 else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))


def _short(name: str, length: int = 24) -> str:
    return name if len(name) <= length else f"{name[: length - 1]}…"


def _svg(axes: Axes, legend: bool = False) -> str:
    if legend:
        axes.figure.legend(loc="outside upper center", ncols=3, columnspacing=1, handletextpad=0.4)
    content = io.StringIO()
    with warnings.catch_warnings():
        # The browser draws the text with its own fonts; matplotlib's only measure it.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(content, format="svg", metadata=no_metadata, transparent=True)
    document = content.getvalue()
    return document[document.index("<svg") :]
