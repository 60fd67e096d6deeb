"""`tuning.strategy: path:FILE,class:NAME`."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from tunemill.config.load import check_config
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.errors import TunemillError

MANUAL = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()

TEMPLATE = """
import sys

class Mine:
    def __init__(self, space):
        self.space, self.seen = space, []
        self.rows = list(space.knobs["rows"])
        {start}

    def propose(self):
        {propose}

    def observe(self, choice, latency_us):
        self.seen.append(choice)
        {observe}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)


@pytest.fixture
def task(product):
    return product().model_copy(update={"variants": product().variants[:1]})


def strategy(propose="return None", observe="", start=""):
    Path("mine.py").write_text(TEMPLATE.format(start=start, propose=propose, observe=observe))
    return "path:mine.py,class:Mine"


def simulate(results, task, **settings):
    results.simulate({"net": [task]}, lambda *_: 10.0, **settings)


def test_the_manual_s_example_tunes_a_task(results, task):
    section = MANUAL.partition("## Your own strategy")[2]
    code, config = (re.search(f"```{x}\n(.*?)```", section, re.S)[1] for x in ("python", "yaml"))
    settings = yaml.safe_load(config)["tuning"]
    TuningConfig(**settings).files[0].write_text(code)
    results.tune({"net": [task]}, trials_per_task=2, **settings)
    default, other = results.trials(task)
    assert (other.status, len(other.knobs.items() - default.knobs.items())) == ("ok", 1)
    assert Database(results.database).best(task, results.target) is not None


def test_a_strategy_that_waits_for_results_is_asked_again(results, task):
    waiting = "return {'rows': self.rows[len(self.seen)]} if self.seen else None"
    results.tune({"net": [task]}, trials_per_task=2, strategy=strategy(waiting))
    assert len({trial.knobs["rows"] for trial in results.trials(task)}) == 2


@pytest.mark.parametrize("propose", ["return None", "return {}"])
def test_a_strategy_that_gives_up_does_not_exhaust_the_space(results, task, propose):
    simulate(results, task, trials=2, strategy=strategy(propose))
    assert (results.stop(task), len(results.trials(task))) == ("strategy", 1)
    assert results.plan({"net": [task]}, trials=2).batches == ()
    simulate(results, task, trials=3)
    assert len(results.trials(task)) == 3


def test_a_resumed_strategy_observes_the_earlier_trials_first(results, task):
    simulate(results, task, trials=3)
    with pytest.raises(TunemillError, match=r"\(3\)"):
        simulate(results, task, trials=4, strategy=strategy("raise ValueError(len(self.seen))"))


@pytest.mark.parametrize(
    ("methods", "message", "trials"),
    [
        ({"start": "1 / 0"}, r"Mine\(space\) raised ZeroDivisionError .*mine\.py:8", 0),
        ({"propose": "return {}[1]"}, r"Mine\.propose\(\) raised KeyError .*mine\.py:11", 1),
        ({"propose": "sys.exit(0)"}, "raised SystemExit", 1),
        ({"observe": "assert False"}, r"Mine\.observe\(\) raised AssertionError", 1),
        ({"propose": "return [4]"}, r"Mine proposed \[4\] for product.*return a dict", 1),
        ({"propose": "return {'row': 4}"}, "did you mean 'rows'", 1),
        ({"propose": "return {'rows': 999}"}, r"give rows one of \(\d", 1),
        ({"propose": "return ("}, r"importing .*mine\.py raised SyntaxError", 0),
    ],
)
def test_a_fault_is_one_line_and_loses_no_trial(results, task, methods, message, trials):
    with pytest.raises(TunemillError, match=f"^tuning.strategy: .*{message}") as raised:
        simulate(results, task, trials=2, strategy=strategy(**methods))
    assert "\n" not in str(raised.value)
    kept = results.trials(task)
    simulate(results, task, trials=2)
    assert (len(kept), len(results.trials(task))) == (trials, 2)
    assert results.trials(task)[:trials] == kept


def test_a_fault_stops_the_job_and_is_not_recorded_against_the_task(results, task):
    failing = strategy("return {} [1] if self.seen else None")
    with pytest.raises(TunemillError, match="KeyError"):
        results.tune({"net": [task]}, strategy=failing)
    history = results.journal(task).history
    assert ([trial.status for trial in history.trials.values()], history.searches) == (["ok"], [])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("path:mine.py,class:Mien", "has no class Mien; did you mean 'Mine'"),
        ("path:mine.py,class:Mine", r"lacks a method; add `def observe\(self, choice"),
    ],
)
def test_a_missing_file_class_or_method_is_named(results, task, reference, message):
    Path("mine.py").write_text("class Mine:\n    def propose(self): ...")
    with pytest.raises(TunemillError, match=message):
        results.tune({"net": [task]}, strategy=reference)


@pytest.mark.parametrize(
    ("given", "message"),
    [("guidd", "did you mean 'guided'"), ("path:mine.py", "write path:FILE,class:NAME")],
)
def test_the_config_refuses_other_forms(given, message):
    with pytest.raises(TunemillError, match=f"tuning.strategy: .*{message}"):
        check_config({"models": "resnet18", "tuning": {"strategy": given}})


def test_the_files_are_the_strategy_s_and_those_that_it_imports(tmp_path):
    Path("mine.py").write_text("import numpy, neighbours")
    Path("neighbours.py").touch()
    files = TuningConfig(strategy="path:mine.py,class:Mine").files
    assert files == (tmp_path / "mine.py", tmp_path / "neighbours.py")
    assert TuningConfig(strategy="guided").files == ()


def test_tvm_s_own_spaces_are_left_to_the_evolutionary_search(results, stock_task, caplog):
    results.tune({"net": [stock_task]}, trials=1, strategy=strategy(start="1 / 0"))
    assert len(results.trials(stock_task)) == 1
    assert "`evolutionary` searches them" in caplog.text
