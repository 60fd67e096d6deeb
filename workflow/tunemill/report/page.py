"""index.html: one file that needs no network."""

import os
from pathlib import Path

import jinja2
import yaml

from tunemill.report import formats, plots, summary
from tunemill.report.findings import Finding, Totals
from tunemill.report.inputs import ReportInputs
from tunemill.report.tuning_cost import NEAR_PEAK, NOTABLE_SHARE, TuningCost

# With three plots for each of hundreds of models, the page would be slow to write and to open.
MOST_PLOTTED = 8
_LOG_TAIL_BYTES = 3000


def render_page(
    run: ReportInputs, findings: list[Finding], totals: Totals, tuning: TuningCost, notes: list[str]
) -> str:
    timed = [finding for finding in findings if finding.tvm.blocks]
    slowest = sorted(timed, key=lambda f: f.vs_best_peer.value if f.vs_best_peer else 0)
    plotted = {id(finding) for finding in slowest[:MOST_PLOTTED]}
    opportunities = [found for finding in timed for found in tuning.opportunities(finding)]
    opportunities.sort(key=lambda found: -found.share_of_time * (1 - (found.share_of_peak or 0)))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tunemill.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["in_results"] = lambda path: os.path.relpath(path, run.results)
    environment.filters["log_tail"] = lambda log: _log_tail(run.results / log)
    return environment.get_template("index.html.j2").render(
        formats=formats,
        headline=summary.headline(totals),
        totals=totals,
        notes=notes,
        findings=findings,
        served=[(finding, row) for finding in findings for row in finding.served],
        tuning=tuning,
        overview=plots.overview([finding for finding in findings if not finding.mostly_pytorch]),
        sweeps={
            f"{model}: latency against throughput": svg
            for model, points in list(totals.sweeps.items())[:MOST_PLOTTED]
            if (svg := plots.sweep([finding for finding in points if finding.passed]))
        },
        plots=[plots.details(f, tuning.curve(f)) if id(f) in plotted else {} for f in findings],
        most_plotted=MOST_PLOTTED if len(timed) > MOST_PLOTTED else None,
        decisions=[each for finding in timed for each in tuning.decisions(finding)],
        opportunities=opportunities,
        notable_share=NOTABLE_SHARE,
        near_peak=NEAR_PEAK,
        machines=_machines(findings),
        config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
    )


def _machines(findings: list[Finding]) -> dict[tuple[str, str], dict[str, str]]:
    """The environment of each machine and target, with the highest peak that was seen there."""
    machines: dict[tuple[str, str], dict[str, str]] = {}
    peaks: dict[tuple[str, ...], float] = {}
    for finding in findings:
        if measurement := finding.measurement:
            key = (finding.subject.machine, finding.subject.target)
            facts = machines.setdefault(key, {})
            facts |= measurement.environment | {"threads": str(measurement.threads)}
            if measurement.peak_gflops:
                peaks[key] = max(peaks.get(key, 0), measurement.peak_gflops)
                facts["FMA peak"] = f"{formats.number(peaks[key])} GFLOP/s"
            for precision, peak in measurement.reduced_peaks.items():
                peaks[*key, precision] = peak = max(peaks.get((*key, precision), 0), peak)
                facts[f"{precision} peak"] = f"{formats.number(peak)} Gop/s"
    return machines


def _log_tail(path: Path) -> str:
    if not path.is_file():
        return "The log has been deleted."
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
