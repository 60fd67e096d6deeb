"""What `tunemill run` prints."""

import io
import re

from tunemill.paths import SNAKEFILE
from tunemill.pipeline.progress import STAGES, progress_on


def test_a_whole_run_prints_few_lines_and_keeps_snakemakes_in_a_log(first_run):
    lines = (first_run.folder / "printed.txt").read_text().splitlines()
    assert len(lines) <= 25 and lines[0] == "Exporting small" and "Tuning" in lines
    assert lines[-3:] == [
        "Bundle: my résults/bundles/host/small",
        "Report: my résults/report/index.html",
        "Load:   model = tunemill.load('my résults/bundles/host/small')",
    ]
    assert "Finished jobid" in (first_run.results / "logs" / "snakemake.log").read_text()


def test_verbose_shows_snakemake_and_a_part_of_the_run_gives_no_verdict(finished):
    assert "Building DAG" in finished.tunemill("run", "--verbose")
    assert finished.tunemill("run", finished.bundle("small")) == "Done: my résults\n"


def test_each_stage_is_known_by_its_rules_message():
    text = "".join(file.read_text() for file in (SNAKEFILE.parent / "rules").glob("*.smk"))
    messages = dict(
        re.findall(r'^(?:rule|checkpoint) (\w+):.*?message:\s+"(.*?)"', text, re.M | re.S)
    )
    for start, (_, *rules) in STAGES.items():
        assert set(rules) == {rule for rule, each in messages.items() if each.startswith(start)}


def test_a_terminal_gets_a_row_for_each_stage(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with progress_on(screen := Terminal()) as progress:
        progress.expect("export", 3)
        progress.start("1", "Exporting one")
        progress.start("2", "Exporting [two]")
        progress.finish("1")
    assert re.search(r"export .*1/3.*Exporting \[two\]", screen.getvalue())
