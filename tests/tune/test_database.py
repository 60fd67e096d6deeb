import codecs
import itertools
import json
import shutil
from pathlib import Path

import pytest
from tvm.s_tir import meta_schedule as ms
from typer.testing import CliRunner

from tunemill.cli import app
from tunemill.database.database import Database
from tunemill.database.merge import merge_in
from tunemill.database.prune import prune
from tunemill.database.store import MANIFEST_FILE, RECORDS_FILE, TRIALS_FILE, WORKLOADS_FILE
from tunemill.errors import TunemillError

FILES = (WORKLOADS_FILE, RECORDS_FILE, TRIALS_FILE, MANIFEST_FILE)


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def in_stock_tvm(folder):
    return ms.database.JSONDatabase(work_dir=str(folder), allow_missing=False)


def best_us(folder, task, target):
    return Database(folder).best(task, target).latency_us


@pytest.fixture
def tuned(results, product, write_search):
    write_search(results, product(), [5.0, 4.0, 6.0])
    write_search(results, product(depth=32), [7.0])
    results.merge()
    return results


@pytest.fixture
def plain(tuned, tmp_path):
    """A database that stock TVM wrote."""
    folder = tmp_path / "plain"
    folder.mkdir()
    database = ms.database.JSONDatabase(work_dir=str(folder))
    for record in in_stock_tvm(tuned.database).get_all_tuning_records():
        workload = database.commit_workload(record.workload.mod)
        seconds = [float(record.run_secs[0]) / 100]
        database.commit_tuning_record(ms.database.TuningRecord(record.trace, workload, seconds))
    return folder


def test_merging_again_touches_no_file(tuned):
    dates = [(tuned.database / name).stat().st_mtime_ns for name in FILES]
    tuned.merge()
    assert merge_in(tuned.database, [tuned.database]) == 0
    assert [(tuned.database / name).stat().st_mtime_ns for name in FILES] == dates


def test_the_order_of_merging_does_not_matter(tuned, plain, new_results, product, write_search):
    colleague, stranger = new_results("colleague"), new_results("stranger", processor="another")
    write_search(colleague, product(), [3.0])
    write_search(stranger, product(), [1.0])
    colleague.merge()
    stranger.merge()
    orders = []
    sources = [colleague.database, stranger.database, plain]
    for number, order in enumerate(itertools.permutations(sources)):
        folder = shutil.copytree(tuned.database, tuned.root / str(number))
        for source in order:
            merge_in(folder, [source])
        orders.append(files_of(folder))
    assert all(files == orders[0] for files in orders)
    assert len(in_stock_tvm(folder)) == 4 + 1 + 1 + 4
    assert best_us(folder, product(), tuned.target) == 3.0
    assert best_us(folder, product(), stranger.target) == 1.0


@pytest.mark.parametrize("fact", ["processor", "tvm_version", "tvm", "cpu"])
def test_timings_from_unlike_machines_never_compete(
    tuned, new_results, product, write_search, fact
):
    own = tuned.target
    unlike = {
        "processor": "another",
        "tvm_version": "0.99",
        "tvm": own.tvm | {"mcpu": "haswell"},
        "cpu": own.cpu.model_copy(update={"threads": own.cpu.threads + 1}),
    }
    other = new_results("other", **{fact: unlike[fact]})
    write_search(other, product(), [0.1])
    other.merge()
    merge_in(tuned.database, [other.database])
    assert best_us(tuned.database, product(), own) == 4.0
    assert Database(tuned.database).tuned_target() == own


def test_the_fingerprint_follows_the_winners_alone(tuned, product, write_search):
    def fingerprint():
        return Database(tuned.database).fingerprint([product().id], tuned.target)

    before = fingerprint()
    write_search(tuned, product(depth=32), [1.0])
    tuned.merge()
    assert fingerprint() == before
    write_search(tuned, product(), [1.0])
    tuned.merge()
    assert fingerprint() != before


@pytest.mark.parametrize("lost", FILES)
def test_journals_rebuild_any_lost_file(tuned, lost):
    before = files_of(tuned.database)
    (tuned.database / lost).unlink()
    tuned.merge()
    assert files_of(tuned.database) == before


def test_merging_keeps_what_no_journal_holds(tuned, plain):
    merge_in(tuned.database, [plain])
    before = files_of(tuned.database)
    shutil.rmtree(tuned.folder)
    tuned.merge()
    assert files_of(tuned.database) == before


@pytest.mark.parametrize("renames", range(5))
def test_a_merge_that_dies_leaves_a_whole_database(tuned, product, write_search, renames):
    write_search(tuned, product(depth=48), [2.0])
    real_replace, count = Path.replace, itertools.count()

    def replace(self, target):
        if next(count) >= renames:
            raise KeyboardInterrupt
        return real_replace(self, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        tuned.merge()
    database = Database(tuned.database)
    assert len(database.contents.records) == (5 if renames else 4)
    assert not database.contents.plain_records()
    assert database.best(product(), tuned.target).latency_us == 4.0
    tuned.merge()
    assert len(in_stock_tvm(tuned.database)) == 5


def test_a_source_with_a_bom_crlf_and_a_torn_line_merges_like_a_clean_one(plain, tmp_path):
    merge_in(tmp_path / "clean", [plain])
    for name in (WORKLOADS_FILE, RECORDS_FILE):
        content = (plain / name).read_bytes()
        saved = codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n") + b"\r\n" + content[:40]
        (plain / name).write_bytes(saved)
    merge_in(tmp_path / "saved", [plain])
    assert files_of(tmp_path / "saved") == files_of(tmp_path / "clean")


def test_a_source_that_tvm_cannot_read_is_refused_and_changes_nothing(tuned, plain, tmp_path):
    before = files_of(tuned.database)
    records = plain / RECORDS_FILE
    records.write_bytes(records.read_bytes().replace(b"GetSBlock", b"GetBlock"))
    with pytest.raises(TunemillError, match="cannot use the records"):
        merge_in(tuned.database, [plain])
    with pytest.raises(TunemillError, match="is not a database"):
        merge_in(tuned.database, [tmp_path / "nowhere"])
    assert files_of(tuned.database) == before


def test_eval_is_told_why_a_database_is_of_no_use(tuned, plain, tmp_path):
    Database(tuned.database).check_usable()
    with pytest.raises(TunemillError, match=r"is missing; run with `mode: tune`"):
        Database(tmp_path / "nowhere").check_usable()
    with pytest.raises(TunemillError, match=r"has no manifest\.json"):
        Database(plain).check_usable()
    (tuned.database / RECORDS_FILE).write_text("")
    with pytest.raises(TunemillError, match="is empty"):
        Database(tuned.database).check_usable()


def test_pruned_records_stay_away_and_are_not_measured_again(tuned, plain, product):
    merge_in(tuned.database, [plain])
    assert prune(tuned.database, keep=1, other_machines=False) == 4
    assert prune(tuned.database, keep=None, other_machines=True) == 2
    tuned.merge()
    assert len(in_stock_tvm(tuned.database)) == 2
    assert best_us(tuned.database, product(), tuned.target) == 4.0
    shutil.rmtree(tuned.folder)
    assert tuned.plan({"net": [product()]}).batches == ()
    assert len(tuned.trials(product())) == 3


def test_the_commands_merge_inspect_and_prune(tuned, plain, tmp_path):
    def run(*words):
        result = CliRunner().invoke(app, ["database", *map(str, words)], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    folder = tmp_path / "new"
    assert "added 8 records" in run("merge", folder, tuned.database, plain)
    assert Database(folder).tuned_target() == tuned.target
    rows = json.loads(run("inspect", folder, "--json"))
    assert {(row["trials"], row["latency_us"]) for row in rows[:2]} == {(3, 4.0), (1, 7.0)}
    assert [row["name"] for row in rows[2:]] == ["(plain)"] * 2
    assert "(plain)" in run("inspect", folder)
    assert "removed 4 records" in run("prune", folder, "--keep", 1)
    with pytest.raises(TunemillError, match="--keep"):
        run("prune", folder)


def test_a_winner_that_failed_a_later_check_is_not_used(results, product, write_search):
    task = product()
    write_search(results, task, [1.0])
    write_search(results, task, [2.0])
    journal = results.journal(task)
    first, second = journal.history.searches
    journal.add_search(second.model_copy(update={"rejected": (first.winner.id,)}))
    results.merge()
    assert results.best_search(task).winner == second.winner


def test_a_run_that_tuned_nothing_leaves_the_target_that_eval_adopts(
    results, product, write_search
):
    write_search(results, product(), [1.0])
    results.merge()
    tuned, results.target = (
        results.target,
        results.target.model_copy(update={"processor": "another"}),
    )
    results.merge()
    assert Database(results.database).tuned_target() == tuned
