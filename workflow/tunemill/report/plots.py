"""The page's plots, as SVG that goes straight into the HTML."""

import io
import math
import warnings
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from tunemill.config.benchmark import runtime_of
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
_MARKERS = {"int8": "o", "bfloat16": "D"}
_VERDICT_COLOURS = {"faster": "#0072b2", "slower": "#d55e00"}
_GREY = "#7f7f7f"
_SWEEP_AXES = {"batch_size": "batch {}", "seq_len": "{} tokens", "threads": "{} thread(s)"}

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


@matplotlib.rc_context(_STYLE)
def overview(findings: list[Finding]) -> dict[str, str]:
    """The plots of the whole run, by caption."""
    figures = {}
    if with_peer := [finding for finding in findings if finding.vs_best_peer]:
        figures["The tuned model against its best peer"] = _against_best_peer(with_peer)
    if with_eager := [finding for finding in findings if finding.tvm.speedup]:
        figures["Every runner against eager"] = _against_eager(with_eager)
    return figures


@matplotlib.rc_context(_STYLE)
def details(finding: Finding, tuning_curve: list[tuple[float, float]]) -> dict[str, str]:
    """The plots of one model, by caption."""
    figures = {"Latency: median, quartiles, 5% and 95%": _latencies(finding)}
    if any(row.blocks and row.quality is not None for row in finding.rows):
        figures["Speed against quality"] = _speed_and_quality(finding)
    if finding.kernels:
        figures["The costliest kernels"] = _kernels(finding)
    if tuning_curve:
        figures["Best time against tuning time"] = _progress(tuning_curve)
    return figures


@matplotlib.rc_context(_STYLE)
def sweep(findings: list[Finding]) -> str | None:
    """A line joins the points of a runner that differ only in their batch size, or else only in
    their length, or else only in their threads. None if nothing has a throughput."""
    varied = next(
        (key for key in _SWEEP_AXES if len({_place(each)[key] for each in findings}) > 1), None
    )
    lines: dict[tuple[Any, ...], list[tuple[Any, float, float]]] = {}
    for finding in findings:
        place = _place(finding)
        position = place.pop(varied) if varied else None
        for row in finding.rows:
            if rate := finding.items_per_second(row.runner):
                key = (row.runner, row.precision, *place.values())
                lines.setdefault(key, []).append((position, rate, finding.medians[row.runner]))
    if not lines:
        return None
    axes, named = _axes("items per second", 4.8, 3.8), set()
    for (runner, precision, *_), points in lines.items():
        positions, rates, times = zip(*sorted(points), strict=True)
        name = f"{runtime_of(runner)}, {precision}"
        axes.plot(
            rates,
            times,
            marker=_MARKERS.get(precision, "s"),
            markersize=4,
            linewidth=1.6 if runner == "tvm" else 0.8,
            color=_colour(runner),
            label=None if name in named else name,
        )
        named.add(name)
        for position, *point in zip(positions, rates, times, strict=True):
            if runner == "tvm" and varied:
                text = _SWEEP_AXES[varied].format(position)
                axes.annotate(text, point, (5, -3), textcoords="offset points", fontsize=7)
    axes.set(ylabel="ms per call", xscale="log", yscale="log")
    axes.margins(x=0.15)
    axes.grid(axis="y")
    for axis in (axes.xaxis, axes.yaxis):
        _round_ticks(axis)
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    return _svg(axes, legend=True, columns=2)


def _place(finding: Finding) -> dict[str, Any]:
    subject, measurement = finding.subject, finding.measurement
    return dict(subject.point) | {
        "threads": measurement.threads if measurement else subject.threads,
        "target": subject.swept_target or subject.target,
        "machine": subject.machine,
        "sample": finding.sample,
    }


def _against_best_peer(findings: list[Finding]) -> str:
    points = pd.DataFrame(
        dict(f.vs_best_peer or {}, label=f.label, verdict=f.verdict) for f in findings
    )
    points = points.sort_values("value", ascending=False, kind="stable", ignore_index=True)
    axes = _ranking(list(points.label), 0.26, "speed relative to the best peer")
    for verdict, group in points.groupby("verdict", sort=False):
        _intervals(axes, group, _VERDICT_COLOURS.get(verdict, _GREY), verdict, len(findings))
    return _svg(axes, legend=True)


def _against_eager(findings: list[Finding]) -> str:
    ranked = sorted(findings, key=lambda finding: finding.medians["tvm"] / finding.medians["eager"])
    points = pd.DataFrame(
        dict(row.speedup, runner=row.runner, position=position)
        for position, finding in enumerate(ranked)
        for row in finding.rows
        if row.speedup and row.runner != "eager"
    )
    runners = points.set_index("position").groupby("runner", sort=False)
    axes = _ranking([f.label for f in ranked], 0.2 + 0.06 * len(runners), "speed relative to eager")
    for index, (runner, group) in enumerate(runners):
        group.index += 0.7 * ((index + 0.5) / len(runners) - 0.5)
        _intervals(axes, group, _colour(runner), runner, len(ranked))
    return _svg(axes, legend=True)


def _latencies(finding: Finding) -> str:
    rows = [row for row in finding.rows if row.blocks]
    axes = _axes("ms per call")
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
        patch.set(facecolor=_colour(row.runner), edgecolor="none")
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    return _svg(axes)


def _speed_and_quality(finding: Finding) -> str:
    axes = _axes("ms per call")
    for row in finding.rows:
        if row.blocks and row.quality is not None:
            axes.plot(
                finding.medians[row.runner],
                row.quality,
                _MARKERS.get(str(row.precision), "s"),
                color=_colour(row.runner),
                label=f"{runtime_of(row.runner)}, {row.precision}",
            )
    if finding.quality:
        axes.axhline(finding.quality.keep, color="black", linewidth=0.8, ls="--", label="keep")
    axes.set(ylabel="quality", xlim=(0, max(finding.medians.values()) * 1.1))
    axes.margins(y=0.1)
    axes.grid(axis="y")
    return _svg(axes, legend=True, columns=2)


def _progress(curve: list[tuple[float, float]]) -> str:
    axes = _axes("seconds of trials")
    axes.step(*zip(*curve, strict=True), where="post", color=_RUNNER_COLOURS["tvm"])
    axes.set(ylabel="best time of the tuned kernels, ms", ylim=(0, curve[0][1] * 1.1))
    axes.set_xlim(left=0)
    axes.grid(axis="y")
    return _svg(axes)


def _kernels(finding: Finding) -> str:
    shown, axes = finding.kernels[:_KERNELS_SHOWN], _axes("")
    for label, share, shift, colour in (
        ("of the model's time", finding.share_of_time, -0.2, _RUNNER_COLOURS["tvm"]),
        ("of the peak", finding.share_of_peak, 0.2, "#b9c2cc"),
    ):
        if any(values := [share(kernel) or 0 for kernel in shown]):
            positions = [position + shift for position in range(len(shown))]
            axes.barh(positions, values, height=0.4, color=colour, label=label)
    axes.set_yticks(range(len(shown)), [_short(kernel.name) for kernel in shown], fontsize=8)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _svg(axes, legend=True)


def _axes(label: str, width: float = 3.9, height: float = 2.6) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.set_xlabel(label)
    axes.grid(axis="x")
    return axes


def _ranking(models: list[str], row_inches: float, label: str) -> Axes:
    if len(models) <= MOST_NAMED:
        axes = _axes(label, 4.8, 1.2 + row_inches * len(models))
        axes.set_yticks(range(len(models)), [_short(model, 40) for model in models])
    else:
        axes = _axes(label, 4.8, 4)
        axes.set_ylabel("models, by rank")
    axes.set(ylim=(len(models) - 0.4, -0.6), xscale="log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    return axes


def _intervals(axes: Axes, ratios: pd.DataFrame, colour: str, label: str, models: int) -> None:
    """`ratios` has the fields of `Ratio` as columns, and each one's height as its index."""
    size = 5 if models <= MOST_NAMED else 1.5
    low, high = (ratios[end].astype(float).fillna(ratios.value) for end in ("low", "high"))
    axes.hlines(ratios.index, low, high, color=colour, linewidth=size / 3)
    axes.plot(ratios.value, ratios.index, "o", color=colour, markersize=size, label=label)
    _round_ticks(axes.xaxis)


def _round_ticks(axis: Axis) -> None:
    """The default ticks are at powers of ten, and most values lie between two of those."""
    left, right = axis.get_view_interval()
    decades = math.log10(right / left)
    fine = (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    steps = fine if decades < 0.9 else (1, 2, 5) if decades < 2.5 else (1,)
    axis.set_major_locator(LogLocator(subs=steps))


def _colour(runner: str) -> str:
    return _RUNNER_COLOURS.get(runtime_of(runner), _GREY)


def _short(name: str, length: int = 24) -> str:
    return name if len(name) <= length else f"{name[: length - 1]}…"


def _svg(axes: Axes, legend: bool = False, columns: int = 3) -> str:
    if legend:
        axes.figure.legend(
            loc="outside upper center", ncols=columns, columnspacing=1, handletextpad=0.4
        )
    content = io.StringIO()
    with warnings.catch_warnings():
        # The browser draws the text with its own fonts; matplotlib's only measure it.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(content, format="svg", metadata=no_metadata, transparent=True)
    document = content.getvalue()
    return document[document.index("<svg") :]
