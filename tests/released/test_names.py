"""A later release may add names, and may not drop or change one."""

import pkgutil
import runpy
from pathlib import Path

import pytest

from tunemill.schedules.spaces import FAMILIES

INTERFACE = runpy.run_path(str(Path(__file__).with_name("interface.py")))


@pytest.fixture(scope="module")
def today(release):
    return INTERFACE["describe"](release.folder)


@pytest.mark.parametrize("kind", ["rules", "commands", "config", "columns", "kernels"])
def test_released_names_remain(release, today, kind):
    assert release.names[kind]
    assert sorted(set(release.names[kind]) - set(today[kind])) == []


def test_every_python_name_that_the_manual_shows_or_showed_can_be_imported(release, today):
    assert "tunemill.load" in today["python"]
    for name in {*release.names["python"], *today["python"]}:
        assert pkgutil.resolve_name(name) is not None


def test_the_pinned_ids_cover_every_family(release):
    families = {line.split()[0] for line in release.names["kernels"]}
    assert families <= FAMILIES.keys()
    assert families >= {
        *("product", "convolution", "window", "expansion", "attention"),
        *("rows", "pointwise", "generic", "stock"),
    }
