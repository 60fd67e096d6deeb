"""The keys `precision`, `data` and `quality`, and what a change to each makes stale."""

from pathlib import Path

import pytest

from tunemill.config.load import check_config
from tunemill.errors import TunemillError
from tunemill.models import data
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import job_of

NET = "path:net.py,class:Net"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("net.py", "x.npz", "x.txt", "helper.py"):
        Path(name).write_text("")
    Path("mine.py").write_text("import helper")


def start(config=None, **keys):
    return Run.start(check_config({"models": [{"model": NET} | keys]} | (config or {})))


def keys(**settings):
    run = start(**settings)
    return [job_of(run, stage, model="Net").key() for stage in ("export", "examples")]


def test_defaults(tmp_path):
    plain, reduced = start().models["Net"], start(precision="int8").models["Net"]
    assert (plain.precision, plain.quality, plain.has_examples) == ("float32", None, False)
    assert (reduced.quality.metric, reduced.quality.keep, reduced.has_examples) == (
        "cosine",
        0.99,
        True,
    )
    run = start(data="x.npz", quality="path:mine.py,function:score")
    run.write(tmp_path / "run.json")
    assert Run.read(tmp_path / "run.json").models == run.models
    assert run.models["Net"].quality.function == (tmp_path / "mine.py", "score")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "int4"}, "precision: 'int4' is not a choice; did you mean 'int8'"),
        ({"precision": "int8", "dtype": "float64"}, "does not apply to float64"),
        ({"precision": "int8", "config": {"tuning": {"space": "stock"}}}, "tunemill's own kernels"),
        ({"precision": "bfloat16", "config": {"targets": {"target": "cuda"}}}, "host is a GPU"),
        (
            {"precision": "int8", "config": {"targets": {"target": "nvidia/nvidia-a100"}}},
            "is a GPU",
        ),
        ({"quality": {"keep": 99}}, "quality.keep: 99 is not above 0 and at most 1"),
        ({"quality": {"metric": "top-1"}}, "did you mean 'top1'"),
        ({"quality": "path:mine.py"}, "names no function"),
        ({"quality": "path:gone.py,function:f"}, "Net: quality.metric: there is no file"),
        ({"data": "gone.npz"}, "Net: data: there is no file"),
        ({"data": "x.csv"}, "neither a folder nor a kind of file"),
        ({"data": "x.txt"}, "Net has no tokenizer"),
        ({"data": "."}, "Net has no preprocessing"),
    ],
)
def test_bad_settings_stop_the_run_at_its_start(settings, message):
    with pytest.raises(TunemillError, match=message):
        start(**settings)


def test_too_large_a_file_is_refused_unread():
    with Path("x.npz").open("wb") as file:
        file.truncate(data.MAX_ARRAY_BYTES + 2**20)
    with pytest.raises(TunemillError, match="holds 8,193 MiB, and the limit is 8,192 MiB"):
        start(data="x.npz")


def test_only_the_data_and_the_metric_make_the_examples_stale():
    export, examples = keys(precision="int8", data="x.npz")
    assert export == keys()[0]
    assert keys(precision="bfloat16", data="x.npz", quality={"keep": 0.9}) == [export, examples]
    assert keys(precision="int8", data="x.npz", quality="top1")[1] != examples


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"data": "x.npz"}, "x.npz"),
        ({"data": "path:mine.py,function:f"}, "helper.py"),
        ({"quality": "path:mine.py,function:f"}, "helper.py"),
    ],
)
def test_an_edit_makes_the_examples_stale_and_not_the_export(settings, file):
    before = keys(**settings)
    Path(file).write_text("edited = True")
    after = keys(**settings)
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)


def test_a_folder_gives_a_seeded_subset_of_its_images(tmp_path, monkeypatch):
    with pytest.raises(TunemillError, match="holds no image"):
        data.image_files(tmp_path, 0)
    for number in range(20):
        Path(f"{number}.jpg").write_text("")
    monkeypatch.setattr(data, "MAX_EXAMPLES", 5)
    assert len(data.image_files(tmp_path, 0)) == 5
    assert (
        data.image_files(tmp_path, 0)
        == data.image_files(tmp_path, 0)
        != data.image_files(tmp_path, 1)
    )
    monkeypatch.setattr(data, "MAX_FOLDER_ENTRIES", 10)
    with pytest.raises(TunemillError, match="more than 10 files"):
        data.image_files(tmp_path, 0)
