"""A run: the config, and the facts that it is judged by, fixed at the moment it starts."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from tunemill.config.base import suggest
from tunemill.config.benchmark import PEER_PACKAGES
from tunemill.config.model import ModelSpec
from tunemill.config.quality import Precision, QualityConfig
from tunemill.config.root import Config
from tunemill.config.sweep import Point
from tunemill.config.target import TargetConfig
from tunemill.config.user_code import local_modules
from tunemill.database.database import Database
from tunemill.errors import TunemillError
from tunemill.models.data import DataSource, data_files, find_data, find_metric
from tunemill.models.entries import expand_with_specs
from tunemill.models.entry import ModelEntry
from tunemill.models.sources import SUITES
from tunemill.models.sources.base import Folders
from tunemill.paths import Layout
from tunemill.support import machine
from tunemill.support.packages import how_to_install, installed_version
from tunemill.support.records import Record, Value, checksum

_VERSIONED = (
    *("apache-tvm", "torch", "nncf", "sentence-transformers", *PEER_PACKAGES),
    *filter(None, (suite.package for suite in SUITES.values())),
)

COLLECTORS = ("plan", "report")
"""The stages that go on when a model has failed, for the sake of the other models."""


class Model(Value):
    entry: ModelEntry
    fingerprint: str
    """A digest of its settings and its files' contents, equal in any folder on any machine."""
    precision: Precision = "float32"
    data: DataSource | None = None
    quality: QualityConfig | None = None
    """Below float32 it is never None."""
    example_files: tuple[Path, ...] = ()
    """The files of its data, but for images, and of its own metric."""
    examples_fingerprint: str = ""
    """Such a digest of its data and its metric. Empty if the model needs no examples."""
    point: Point = Point()

    @property
    def shared_name(self) -> str:
        """Its name in the tables, which all points of a sweep share."""
        return self.entry.name.removesuffix(self.point.suffix)

    @property
    def has_examples(self) -> bool:
        return bool(self.examples_fingerprint)


class Run(Record):
    """Jobs read this and not the config, so that an edit cannot reach a run that is under way."""

    FORMAT = "tunemill-run"
    VERSION = 8

    config: Config
    models: dict[str, Model]
    machine: str
    hardware: str
    """The processor and cores of the machine that started the run."""
    versions: dict[str, str | None]
    databases: dict[str, str]
    """In `eval` mode, a digest of each target's database."""
    only_targets: tuple[str, ...] = ()
    """The config's targets that the run needs. Empty for all."""
    collectors: tuple[str, ...] = COLLECTORS
    """The `COLLECTORS` in this run. A failure that none of them collects fails its job."""
    directory: Path = Field(default_factory=Path.cwd)
    """The working directory of the Snakemake that started it."""
    retries: int = 0
    """How often a cluster's job is submitted again after it failed."""
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @classmethod
    def start(cls, config: Config) -> Self:
        layout = Layout(config.results)
        _check_folder(config.results)
        databases = {}
        if config.mode == "eval":
            for target in config.targets:
                folder = layout.database(target.name)
                Database(folder).tuned_target()
                files = set(folder.glob("[!.]*")) - {layout.merged(target.name)}
                databases[target.name] = digest(_contents(sorted(files)))
        elif (own := config.tuning.user_strategy) and not own[0].is_file():
            raise TunemillError(f"tuning.strategy: there is no file {own[0]}; check the path")
        entries = expand_with_specs(config.models, Path.cwd(), config.torchbench_dir)
        contents = functools.cache(_contents)  # the models of a list share their data
        return cls(
            config=config,
            models={
                entry.name: _model(entry, spec, contents).model_copy(update={"point": point})
                for entry, spec, point in entries
            },
            machine=config.machine or machine.machine_name(),
            hardware=f"{machine.physical_cores()} cores of {machine.processor_name()}",
            versions={name: installed_version(name) for name in _VERSIONED},
            databases=databases,
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.config.results)

    @property
    def targets(self) -> dict[str, TargetConfig]:
        kept = self.only_targets
        return {each.name: each for each in self.config.targets if not kept or each.name in kept}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each model with each target."""
        return list(itertools.product(self.models, self.targets))

    @property
    def tunes(self) -> bool:
        return self.config.mode != "eval"

    @property
    def evaluates(self) -> bool:
        return self.config.mode != "tune"

    @property
    def uses_database(self) -> bool:
        """`trials: 0` asks for default schedules, whatever an earlier run has tuned."""
        return not self.tunes or self.config.tuning.trials != 0

    @property
    def builds_untuned(self) -> bool:
        return "tvm_untuned" in self.config.benchmark.against

    def check_cost_model(self) -> None:
        """TVM's own spaces are searched by `evolutionary`, unless a `replay-*` strategy is set."""
        tuning = self.config.tuning
        is_stock = tuning.space == "stock" or any(each.is_gpu for each in self.targets.values())
        evolves = tuning.strategy == "evolutionary" or (
            is_stock and not tuning.strategy.startswith("replay")
        )
        if self.tunes and tuning.trials and evolves and not installed_version("xgboost"):
            raise TunemillError(f"evolutionary search needs XGBoost; {how_to_install('xgboost')}")

    def check_names(self, model: str | None, target: str | None) -> None:
        for kind, name, known in (("model", model, self.models), ("target", target, self.targets)):
            if name is not None and name not in known:
                hint = suggest(name, known, otherwise=f"add it under `{kind}s`")
                raise TunemillError(f"the config has no {kind} named {name!r}; {hint}")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def _check_folder(results: Path) -> None:
    nearest = next(path for path in (results, *results.parents) if path.exists())
    if not nearest.is_dir():
        raise TunemillError(f"results: {nearest} is a file; name a folder")


def _model(
    entry: ModelEntry, spec: ModelSpec, contents: Callable[[tuple[Path, ...]], list[str]]
) -> Model:
    model, folders = _fingerprinted(entry), Folders(Path.cwd())
    quality = spec.quality or (None if spec.precision == "float32" else QualityConfig())
    if not (spec.data or quality):
        return model
    with _about(f"{entry.name}: data"):
        data = find_data(spec.data, entry, folders) if spec.data else None
        files = data_files(data, entry) if data else []
    with _about(f"{entry.name}: quality.metric"):
        quality = quality and find_metric(quality, folders)
    function = quality.function if quality else None
    code = local_modules(function[0]) if function else []
    metric = ["function", function[1]] if function else (quality or QualityConfig()).metric
    described = [data and [data.kind, data.function], metric, contents((*files, *code))]
    listed = [] if data and data.kind == "images" else files
    return model.model_copy(
        update={
            "precision": spec.precision,
            "data": data,
            "quality": quality,
            "example_files": (*listed, *code),
            "examples_fingerprint": digest(described),
        }
    )


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except TunemillError as error:
        raise TunemillError(f"{key}: {error}") from None


def _fingerprinted(entry: ModelEntry) -> Model:
    settings = entry.model_dump_json().replace(
        json.dumps(f"{Path.cwd()}/", ensure_ascii=False)[1:-1], ""
    )
    return Model(entry=entry, fingerprint=digest([settings, _contents(entry.files)]))


def _contents(paths: Iterable[Path]) -> list[str]:
    """Contents and not dates, so that a fresh clone or a restored file reruns nothing."""
    digests = []
    for path in filter(Path.is_file, paths):
        try:
            digests.append(checksum(path))
        except OSError as error:
            raise TunemillError(f"cannot read {path}: {error.strerror}") from None
    return digests
