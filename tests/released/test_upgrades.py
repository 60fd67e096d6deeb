"""How a record of an older version is read."""

import json
from typing import ClassVar

import pytest

from tunemill.errors import TunemillError
from tunemill.support.records import Record


class Timing(Record):
    """Version 2 changed the unit, 3 gained `runner`, and 4 holds several samples."""

    FORMAT = "timing"
    VERSION = 4
    UPGRADES: ClassVar = {
        1: lambda old: {"ms": old["seconds"] * 1e3},
        3: lambda old: {"samples_ms": [old.pop("ms")], **old},
    }

    samples_ms: tuple[float, ...]
    runner: str = "tvm"


def stored(folder, version, **fields):
    path = folder / "timing.json"
    path.write_text(json.dumps({"format": "timing", "version": version, **fields}))
    return path


@pytest.mark.parametrize(
    ("version", "fields"),
    [
        (1, {"seconds": 0.5}),
        (2, {"ms": 500}),
        (3, {"ms": 500, "runner": "tvm"}),
        (4, {"samples_ms": [500]}),
    ],
)
def test_every_version_reads_as_the_newest_and_the_file_stays(tmp_path, version, fields):
    path = stored(tmp_path, version, **fields)
    before = path.read_bytes()
    timing = Timing.read(path)
    assert timing == Timing(samples_ms=(500,))
    assert path.read_bytes() == before
    timing.write(path)
    assert json.loads(path.read_text())["version"] == 4


@pytest.mark.parametrize(
    ("version", "fields"),
    [(1, {"ms": 1}), (1, {"seconds": None}), (2, {"ms": "long"}), (0, {"seconds": 1}), (True, {})],
)
def test_a_damaged_older_file_is_refused_with_its_path(tmp_path, version, fields):
    with pytest.raises(TunemillError, match=r"timing\.json is not a whole timing file"):
        Timing.read(stored(tmp_path, version, **fields))


def test_a_newer_file_is_refused(tmp_path):
    with pytest.raises(TunemillError, match="version 5 and this tunemill reads up to 4"):
        Timing.read(stored(tmp_path, 5, samples_ms=[1]))
