"""From the config's `models:` to named entries. The Snakefile runs this, so it needs no torch."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunemill.config.base import MAX_NAME_BYTES, suggest
from tunemill.config.model import ModelSpec
from tunemill.config.sweep import Point
from tunemill.errors import TunemillError
from tunemill.models import catalogue
from tunemill.models.entry import PRETRAINED, RANDOM, ModelEntry
from tunemill.models.lists import ListedModel, read_list
from tunemill.models.selection import ONLY_VARIABLE, Selection
from tunemill.models.sources import SOURCES, SUITES, saved_program
from tunemill.models.sources.base import Folders, Source, Suite, plain_name, unknown_model
from tunemill.support.text import MEBIBYTE, one_line

MAX_MODELS = 5000
TOO_MANY = f"more than {MAX_MODELS} models; split the run with `shard`"
LIST_PREFIX = "list:"
SELECTION_KEYS = frozenset({"include", "exclude", "only", "shard"})
SOURCE_KEYS = frozenset().union(*(source.options for source in SOURCES.values()))
"""The keys that only some sources take."""

MAX_SETTINGS_BYTES = 64 * MEBIBYTE
"""Each model of a list or suite gets its own copy of the keys beside it."""

_BENCHMARK_LIST = re.compile("(timm|huggingface|torchbench)_models_list")
"""The names of the lists of PyTorch's compiler benchmarks start like this, or with `all_`."""

Named = tuple[ModelEntry, str]
"""An entry, and how the user wrote it."""


def expand(
    specs: Sequence[ModelSpec], *, base: Path, torchbench_dir: Path | None = None
) -> list[ModelEntry]:
    """Relative paths start at `base`; those inside a list file, at that file's folder."""
    return [entry for entry, _, _ in expand_with_specs(specs, base, torchbench_dir)]


def expand_with_specs(
    specs: Sequence[ModelSpec], base: Path, torchbench_dir: Path | None
) -> list[tuple[ModelEntry, ModelSpec, Point]]:
    """Each entry, with the item of `models:` that it came from, at its point of any sweep."""
    folders = Folders(base.absolute(), torchbench_dir and base.absolute() / torchbench_dir)
    taken: dict[str, str] = {}
    expanded = []
    selection, size = Selection(folders), 0
    for spec in specs:
        first = _expand_spec(spec.at(spec.points[0]), folders, selection)
        for entry, written, point in _at_each_point(first, spec.points):
            if (size := size + len(entry.model_dump_json())) > MAX_SETTINGS_BYTES:
                raise TunemillError(
                    f"the models' settings add up to more than {MAX_SETTINGS_BYTES // MEBIBYTE} "
                    "MiB; shorten the keys beside a list or suite, which each of its models gets"
                )
            # Names become folders, and some file systems ignore case.
            key = entry.name.casefold()
            if key in taken:
                raise TunemillError(
                    f"{taken[key]} and {written} would both be named {entry.name!r}; "
                    "give one of them another `name`"
                )
            taken[key] = written
            expanded.append((entry, spec.at(point), point))
            if len(taken) > MAX_MODELS:
                raise TunemillError(f"the config names {TOO_MANY}")
    selection.check_environment()
    if not taken:
        raise TunemillError(
            "no model is selected; check `models`, its `include`, `exclude`, `only` and `shard`, "
            f"and {ONLY_VARIABLE}"
        )
    return expanded


def _at_each_point(
    entries: Iterator[Named], points: Sequence[Point]
) -> Iterator[tuple[ModelEntry, str, Point]]:
    for entry, written in entries:
        for point in points:
            if len((name := entry.name + point.suffix).encode()) > MAX_NAME_BYTES:
                raise TunemillError(f"the sweep's name {name} is too long; give a shorter `name`")
            sizes = point.model_dump(exclude={"precision"}, exclude_none=True)
            yield entry.model_copy(update=sizes | {"name": name}), written, point


def _expand_spec(spec: ModelSpec, folders: Folders, selection: Selection) -> Iterator[Named]:
    if spec.suite is not None and spec.suite not in SUITES:
        raise TunemillError(f"unknown suite {spec.suite!r}; {suggest(spec.suite, SUITES)}")
    if spec.model is None:
        return _expand_suite(SUITES[str(spec.suite)], spec, folders, selection)
    if spec.model.startswith(LIST_PREFIX):
        file = folders.file(spec.model.removeprefix(LIST_PREFIX).strip())
        return _expand_list(file, spec, folders, selection)
    selection.offer([spec.model])
    return _expand_model(spec.model, spec, folders)


def _expand_model(model: str, spec: ModelSpec, folders: Folders) -> Iterator[Named]:
    source, ref = _identify(model, spec.suite, folders)
    _refuse_keys(spec, (SOURCE_KEYS - source.options) | SELECTION_KEYS, model)
    _check_exists(source, ref, folders)
    entries = source.entries(ref, spec, folders)
    for entry in entries:
        if spec.name and len(entries) == 1:
            yield entry.model_copy(update={"name": spec.name}), model
        else:
            yield _prefixed(entry, spec), model


def _expand_suite(
    suite: Suite, spec: ModelSpec, folders: Folders, selection: Selection
) -> Iterator[Named]:
    _refuse_keys(spec, SOURCE_KEYS - suite.options, f"the suite {suite.prefix}")
    listing = catalogue.required_listing(suite, folders)
    members = [ListedModel(f"{suite.prefix}:{name}") for name in listing.names]
    for member in selection.select(members, spec, suite.prefix):
        for entry in suite.entries(member.model.partition(":")[2], spec, folders):
            yield _prefixed(entry, spec), member.model


def _expand_list(
    file: Path, spec: ModelSpec, folders: Folders, selection: Selection
) -> Iterator[Named]:
    published = _BENCHMARK_LIST.match(file.stem.replace("all_torchbench", "torchbench"))
    suite = spec.suite or (published[1] if published else None)
    if spec.weights and spec.weights not in (RANDOM, PRETRAINED):
        spec = spec.model_copy(update={"weights": str(folders.resolve(spec.weights))})
    beside_list = Folders(file.parent, folders.torchbench)
    members = selection.select(read_list(file), spec, file.name)
    if len(members) > MAX_MODELS:
        raise TunemillError(f"{file.name} has {TOO_MANY}")
    for member in members:
        where = f"{file.name}, line {member.line}"
        try:
            source, ref = _identify(member.model, suite, beside_list)
            # A suite's published list may name models that it has dropped. They fail at export.
            if suite is None:
                _check_exists(source, ref, beside_list)
            changes = {key: _default(key) for key in SOURCE_KEYS - source.options}
            changes["batch_size"] = spec.batch_size or member.batch_size
            entries = source.entries(ref, spec.model_copy(update=changes), beside_list)
        except TunemillError as error:
            raise TunemillError(one_line(f"{where}: {error}")) from None
        for entry in entries:
            yield _prefixed(entry, spec), f"{member.model} ({where})"


def _identify(model: str, suite: str | None, folders: Folders) -> tuple[Source, str]:
    prefix, colon, ref = model.partition(":")
    if prefix == "onnx" or (model.lower().endswith(".onnx") and prefix != "huggingface"):
        raise TunemillError(
            f"{one_line(model, 200)} is an ONNX model, and tunemill reads only PyTorch models; "
            "give the one that it was exported from, as path:FILE,class:NAME or FILE.pt2"
        )
    if colon and prefix in SOURCES:
        if not ref.strip():
            raise TunemillError(f"{model} names no model; put one after the colon")
        return SOURCES[prefix], ref.strip()
    if model.endswith(saved_program.SUFFIX):
        return SOURCES[saved_program.SavedProgram.prefix], model
    if model.startswith(LIST_PREFIX):
        raise TunemillError("a list cannot name another list; put both under `models`")
    if colon:
        raise TunemillError(f"unknown source {prefix!r}; {suggest(prefix, [*SOURCES, 'list'])}")
    if suite is not None:
        return SUITES[suite], model
    return _find_bare_name(model, folders), model


def _find_bare_name(name: str, folders: Folders) -> Suite:
    if name.endswith(".py"):
        raise TunemillError(f"{name} needs its class; write path:{name},class:NAME")
    if "/" in name:
        raise TunemillError(f"{name} has no source; for a hub id, write huggingface:{name}")
    available = catalogue.listings(folders)
    found = [s for s in available if s.listed_name(name, folders) in available[s].accepted]
    if len(found) > 1:
        choices = " or ".join(f"{suite.prefix}:{name}" for suite in found)
        raise TunemillError(f"several suites have a model {name!r}; write {choices}")
    if not found:
        known = [f"{suite.prefix}:{each}" for suite in available for each in available[suite].names]
        searched = ", ".join(suite.prefix for suite in available) or "any installed suite"
        raise unknown_model(name, searched, known)
    return found[0]


def _check_exists(source: Source, ref: str, folders: Folders) -> None:
    """If the suite is not installed, as on a node that only tunes, the export stage checks."""
    if not isinstance(source, Suite) or (name := source.listed_name(ref, folders)) is None:
        return
    listing = catalogue.listing(source, folders)
    if listing is not None and name not in listing.accepted:
        raise unknown_model(name, source.prefix, listing.names)


def _refuse_keys(spec: ModelSpec, keys: frozenset[str], what: str) -> None:
    for key in sorted(keys):
        if getattr(spec, key) != _default(key):
            raise TunemillError(f"`{key}` does not apply to {what}; remove it")


def _default(key: str) -> object:
    return ModelSpec.model_fields[key].get_default(call_default_factory=True)


def _prefixed(entry: ModelEntry, spec: ModelSpec) -> ModelEntry:
    if spec.name is None:
        return entry
    return entry.model_copy(update={"name": plain_name(f"{spec.name}-{entry.name}")})
