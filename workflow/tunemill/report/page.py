"""index.html: one file that needs no network."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2
import yaml
from markupsafe import Markup

from tunemill.report import formats, plots, summary
from tunemill.report.findings import Finding, Totals, relative
from tunemill.report.inputs import ReportInputs
from tunemill.report.tuning_cost import NEAR_PEAK, NOTABLE_SHARE, Cost, Effort

# Three plots a model would make a page of hundreds of models slow to write and to open.
MOST_PLOTTED = 8
_OPPORTUNITIES_SHOWN = 25
_KERNELS_SHOWN = 10
_LOG_TAIL_BYTES = 3000


@dataclass(frozen=True)
class _Section:
    """One model's part of the page."""

    finding: Finding
    cost: Cost
    figures: dict[str, Markup]


def render_page(
    run: ReportInputs, findings: list[Finding], totals: Totals, effort: Effort, notes: list[str]
) -> str:
    timed = [finding for finding in findings if finding.tvm.blocks]
    weakest = sorted(timed, key=lambda finding: finding.lead.value if finding.lead else 0)
    plotted = {id(finding) for finding in weakest[:MOST_PLOTTED]}
    sections = [
        _Section(f, effort.cost(f), _figures(f, effort) if id(f) in plotted else {})
        for f in findings
    ]
    opportunities = [found for finding in timed for found in effort.opportunities(finding)]
    opportunities.sort(key=lambda found: -found.share_of_time * (1 - (found.share_of_peak or 0)))
    return (
        _environment(run.results)
        .get_template("index.html.j2")
        .render(
            headline=summary.headline(totals),
            totals=totals,
            notes=notes,
            sections=sections,
            overview=_overview([finding for finding in findings if not finding.mostly_pytorch]),
            some_unplotted=len(timed) > MOST_PLOTTED,
            most_plotted=MOST_PLOTTED,
            kernels_shown=_KERNELS_SHOWN,
            opportunities=opportunities[:_OPPORTUNITIES_SHOWN],
            notable_share=NOTABLE_SHARE,
            near_peak=NEAR_PEAK,
            machines=_machines(findings),
            config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
        )
    )


def _environment(results: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tunemill.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formats.number,
        "times": formats.times,
        "interval": formats.interval,
        "percent": formats.percent,
        "share": formats.share,
        "duration": formats.duration,
        "log_tail": _log_tail,
        "in_results": lambda path: relative(path, results),
        "link": lambda path: quote(os.path.relpath(path, results / "report")),
    }
    return environment


def _overview(findings: list[Finding]) -> dict[str, Markup]:
    figures = {}
    if any(finding.lead for finding in findings):
        figures["The tuned model against its best peer"] = Markup(plots.leads(findings))
    if any(finding.tvm.speedup for finding in findings):
        figures["Every runner against eager"] = Markup(plots.speedups(findings))
    return figures


def _figures(finding: Finding, effort: Effort) -> dict[str, Markup]:
    figures = {"Latency: median, quartiles, 5% and 95%": Markup(plots.latencies(finding))}
    if finding.kernels:
        figures["The costliest kernels"] = Markup(plots.kernels(finding))
    if curve := effort.curve(finding):
        figures["Best time against tuning time"] = Markup(plots.progress(curve))
    return figures


def _machines(findings: list[Finding]) -> dict[tuple[str, str], dict[str, str]]:
    """The environment of each machine and target, with the highest peak that was seen there."""
    machines: dict[tuple[str, str], dict[str, str]] = {}
    peaks: dict[tuple[str, str], float] = {}
    for finding in findings:
        if measurement := finding.measurement:
            key = (finding.subject.machine, finding.subject.target)
            facts = machines.setdefault(key, {})
            facts |= measurement.environment | {"threads": str(measurement.threads)}
            if measurement.peak_gflops:
                peaks[key] = max(peaks.get(key, 0), measurement.peak_gflops)
                facts["FMA peak"] = f"{formats.number(peaks[key])} GFLOP/s"
    return machines


def _log_tail(path: Path) -> str:
    if not path.is_file():
        return "The log has been deleted."
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
