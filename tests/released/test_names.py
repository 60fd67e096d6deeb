"""A later release may add names, and may not drop or change one."""

import pkgutil
import runpy
from pathlib import Path

import pytest
from pydantic import Field, create_model

from tunemill.backends.registry import FAMILIES
from tunemill.support.records import is_empty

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


def test_a_later_field_changes_only_the_ids_of_kernels_that_use_it(release):
    for use in release.task_lists()["static"].tasks:
        if use.task.family != "generic":
            field = (str, Field(default="", exclude_if=is_empty))
            later = create_model("Later", __base__=FAMILIES[use.task.family], later=field)
            assert later(**use.task.kernel).task_id == use.task.id
            assert later(**use.task.kernel, later="used").task_id != use.task.id
