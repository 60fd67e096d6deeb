"""Which members of a list or suite a run keeps: `only`, `include`, `exclude` and `shard`."""

import difflib
import fnmatch
import os
from collections.abc import Iterable, Sequence

from tunemill.config.model import ModelSpec, parse_shard
from tunemill.errors import TunemillError
from tunemill.models import catalogue
from tunemill.models.lists import ListedModel
from tunemill.models.sources import saved_program
from tunemill.models.sources.base import Folders, unknown_model
from tunemill.support.text import one_line, warn

ONLY_VARIABLE = "TORCHBENCH_ONLY_MODELS"

# A name that is this similar to a model's, by difflib's ratio, counts as a misspelling of it.
_MISSPELT = 0.8


class Selection:
    """There is one for a whole config, as `ONLY_VARIABLE` may name models of several suites."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._from_environment = os.environ.get(ONLY_VARIABLE, "").replace(",", " ").split()
        self._environment_applied = False
        self._offered: set[str] = set()

    def offer(self, models: Iterable[str]) -> None:
        """Note models that the config names, whether or not they are then kept."""
        self._offered.update(form for model in models for form in _forms(model))

    def select(self, members: list[ListedModel], spec: ModelSpec, where: str) -> list[ListedModel]:
        models = [member.model for member in members]
        self.offer(models)
        known = {form for model in models for form in _forms(model)}
        for name in spec.only:
            if name not in known:
                raise unknown_model(name, where, models)
        lowered = [form.lower() for form in known]
        for key, patterns in (("include", spec.include), ("exclude", spec.exclude)):
            for pattern in dict.fromkeys(patterns):
                if not fnmatch.filter(lowered, pattern.lower()):
                    self._report_unmatched(f"`{key}`", pattern, where, known)
        self._environment_applied |= not spec.only
        if only := set(spec.only or self._from_environment):
            members = [member for member in members if _forms(member.model) & only]
        if spec.include:
            members = [member for member in members if matches(member.model, spec.include)]
        members = [member for member in members if not matches(member.model, spec.exclude)]
        part, parts = parse_shard(spec.shard or "1/1")
        return members[part - 1 :: parts]

    def check_environment(self) -> None:
        for name in self._from_environment if self._environment_applied else ():
            if name not in self._offered:
                where = "the config's lists and suites"
                self._report_unmatched(ONLY_VARIABLE, name, where, self._offered)

    def _report_unmatched(self, key: str, name: str, where: str, known: set[str]) -> None:
        """A misspelling in `ONLY_VARIABLE` stops the run. Any other name only warns: people keep
        one list of names for several suites, and for several versions of a suite."""
        fault = f"{key} has {one_line(name, 80)!r}, which is no model of {where}"
        by_lowered = {each.lower(): each for each in sorted(known)}
        nearest = difflib.get_close_matches(name.lower(), by_lowered, n=1, cutoff=_MISSPELT)
        fix = f"did you mean {by_lowered[nearest[0]]}?" if nearest else "check its spelling"
        is_name_in_variable = key == ONLY_VARIABLE and not set(name) & set("*?[")
        if nearest and is_name_in_variable and not self._is_in_a_suite(name):
            raise TunemillError(f"{fault}; {fix}")
        warn(f"{fault}, and has no effect; {fix}")

    def _is_in_a_suite(self, name: str) -> bool:
        listings = catalogue.listings(self._folders).values()
        return any(name.rpartition(":")[2] in listing.accepted for listing in listings)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a shell pattern, in any case, matches the model as written or its bare name."""
    forms = _forms(name.lower())
    return any(fnmatch.fnmatchcase(form, each.lower()) for each in patterns for form in forms)


def _forms(model: str) -> set[str]:
    """`huggingface:org/net` is also `org/net` and `net`; `path:a.py,class:Net` is also `Net`."""
    ref = model.rpartition(":")[2]
    return {model, ref, ref.rpartition("/")[2].removesuffix(saved_program.SUFFIX)}
