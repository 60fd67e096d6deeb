"""The report stage."""

from pathlib import Path

from tunemill.report import summary
from tunemill.report.findings import read_findings, total
from tunemill.report.inputs import ReportInputs
from tunemill.report.page import render_page
from tunemill.report.tables import write_tables
from tunemill.report.terminal import print_table
from tunemill.report.tuning_cost import TuningCost
from tunemill.support.records import write_atomically


def write_report(run: ReportInputs, out: Path) -> None:
    """Write the tables and the pages, and print a summary."""
    findings = read_findings(run)
    totals = total(findings)
    measured = [note for f in findings if f.measurement for note in f.measurement.notes]
    notes = list(dict.fromkeys([*summary.warnings(findings), *run.notes, *measured]))

    write_tables(run, findings, out)
    write_atomically(out / "summary.md", summary.markdown(findings, totals, notes))
    page = render_page(run, findings, totals, TuningCost(run), notes)
    write_atomically(out / "index.html", page)

    for title, rows in summary.detail_tables(findings).items():
        print_table(rows, title)
        print()
    print_table(summary.summary_rows(findings))
    print(summary.headline(totals), *notes, f"Report: {out / 'index.html'}", sep="\n")
