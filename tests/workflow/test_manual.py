"""The commands on the workflow's pages work as written, in order, in a new folder."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


def test_the_commands_in_the_manual_work(project):
    (project.folder / "config.yaml").unlink()
    for program, *arguments in commands("workflow.md") + commands("clusters.md"):
        assert program == "tunemill"
        project.tunemill(*arguments)
    assert (project.folder / "results" / "targets" / "host.json").exists()
