"""The report stage."""

from pathlib import Path

from tunemill.records import write_atomically
from tunemill.report.inputs import Run
from tunemill.report.manifest import MANIFEST_FILE, ReportManifest


def write_report(run: Run, out: Path) -> list[str]:
    """Write the tables and pages, print the summary, and return the unexpected failures."""
    # Imported here, since the check that ends a run needs only the manifest.
    from tunemill.report import summary
    from tunemill.report.effort import Effort
    from tunemill.report.findings import read_findings, total
    from tunemill.report.page import render_page
    from tunemill.report.tables import write_tables
    from tunemill.report.terminal import print_summary

    findings, trials = read_findings(run), list(run.trials)
    totals = total(findings)
    measured = [note for f in findings if f.measurement for note in f.measurement.notes]
    notes = list(dict.fromkeys([*summary.warnings(findings), *run.notes, *measured]))

    write_tables(findings, trials, run.results, out)
    write_atomically(out / "summary.md", summary.markdown(findings, totals, notes))
    page = render_page(run, findings, totals, Effort(run, trials), notes)
    write_atomically(out / "index.html", page)
    failures = [
        f"{finding.label}: {finding.tvm.status}: {finding.tvm.reason}"
        for finding in findings
        if not finding.passed and not finding.subject.expected_to_fail
    ]
    manifest = ReportManifest(
        unexpected_failures=tuple(failures), summary=tuple(summary.summary_rows(findings))
    )
    manifest.write(out / MANIFEST_FILE)
    print_summary(out)
    return failures


def unexpected_failures(report: Path) -> list[str]:
    return list(ReportManifest.read(report / MANIFEST_FILE).unexpected_failures)
