"""Two runs side by side: which models got slower, stopped passing or vanished.

A machine's speed drifts between runs, which neither run's own intervals show. So the peers are the
control: a model has regressed if it slowed down both in absolute time and relative to them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pandas as pd

from tunemill.benchmark import statistics
from tunemill.benchmark.measurement import Ratio
from tunemill.config.benchmark import is_peer
from tunemill.errors import TunemillError
from tunemill.report.tables import find_report, read_manifest, read_table
from tunemill.support.text import one_line

ChangeKind = Literal[
    "slower",
    "lower quality",
    "stopped passing",
    "vanished",
    "precision changed",
    "unchanged",
    "faster",
    "new",
    "mended",
    "still failing",
]


@dataclass(frozen=True)
class Change:
    model: str
    target: str
    outcome: ChangeKind
    old_ms: float | None = None
    new_ms: float | None = None
    ratio: float | None = None
    """New over old latency, with its 95% interval."""
    ratio_low: float | None = None
    ratio_high: float | None = None
    peers_ratio: float | None = None
    """The same for the peers that both runs timed: the machine's own drift."""
    note: str = ""

    @property
    def regression(self) -> bool:
        return self.outcome in ("slower", "lower quality", "stopped passing", "vanished")


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]


@dataclass(frozen=True)
class SavedResult:
    """One model at one shape, on one target and machine."""

    status: str
    reason: str
    shape: str
    """Empty if the model failed before its benchmark."""
    threads: int | None
    processor: str | None
    median_ms: dict[str, float]
    """By runner, for those that passed."""
    precision: dict[str, str]
    """By runner."""
    quality: float | None
    samples: pd.DataFrame
    """Its rows of the samples table."""


def compare_runs(
    old: Path,
    new: Path,
    threshold: float,
    absolute: bool = False,
    quality_threshold: float = 0.002,
) -> Comparison:
    """`threshold` is the slowdown to tolerate, as a fraction, and `quality_threshold` the fall in
    quality. `absolute` ignores the peers."""
    if not quality_threshold >= 0:
        raise TunemillError(f"the quality threshold is {quality_threshold}; give 0 or more")
    if not threshold >= 0:
        raise TunemillError(f"the threshold {threshold:.0%} is not a slowdown; give 0 or more")
    before, after = _read_results(old), _read_results(new)
    if not before:
        raise TunemillError(f"{old} has no tvm rows; name the results of a run with models")
    changes, notes = [], []
    for key in before | after:
        model, target, machine = key
        # A result is paired with the same machine's, or else with one from a new machine.
        elsewhere = (each for each in after if each[:2] == key[:2] and each not in before)
        partner = key if key in after or key not in before else next(elsewhere, key)
        olds, news = before.get(key, []), after.pop(partner, [])
        machines = (machine, partner[2])
        if partner == key and olds and news and olds[0].processor and news[0].processor:
            machines = (olds[0].processor, news[0].processor)
        if differ := machines[0] != machines[1]:
            notes.append(
                f"The machines differ ({', then '.join(machines)}), so times are not alike."
                + ("" if absolute else " Speed is judged against the peers, where there are any.")
            )
        for label, first, second in _pair_shapes(model, olds, news):
            change = _status_change(label, target, first, second)
            if first and second and change.outcome == "unchanged":
                change = _speed_change(change, first, second, threshold, absolute, differ)
                change = _quality_change(change, first, second, quality_threshold)
            changes.append(change)
    return Comparison(changes, list(dict.fromkeys(notes)))


def _read_results(folder: Path) -> dict[tuple[str, str, str], list[SavedResult]]:
    """By model, target and machine, with a result for each shape."""
    report = find_report(folder)
    processors = read_manifest(report).processors
    key = ["model", "target", "machine", "shape"]
    columns = [*key, "runner", "threads", "status", "reason", "median_ms", "precision", "quality"]
    rows = _by_point(report, "results", columns)
    samples = _by_point(report, "samples", [*key, "runner", "block", "time_ms"])
    samples_of = dict(list(samples.dropna().groupby(key)))
    results: dict[tuple[str, str, str], list[SavedResult]] = {}
    rows = rows.fillna({"shape": "", "reason": "", "precision": "float32"})
    for group, runners in rows.groupby(key, sort=False):
        passed = runners[(runners.status == "pass") & (runners.median_ms > 0)]
        for tvm in runners[runners.runner == "tvm"].itertuples():
            result = SavedResult(
                status=tvm.status,
                reason=tvm.reason,
                shape=tvm.shape,
                threads=tvm.threads,
                processor=processors.get(tvm.machine),
                median_ms=dict(zip(passed.runner, passed.median_ms, strict=True)),
                precision=dict(zip(runners.runner, runners.precision, strict=True)),
                quality=tvm.quality if pd.notna(tvm.quality) else None,
                samples=samples_of.get(group, samples[:0]),
            )
            results.setdefault(group[:3], []).append(result)
    return results


def _by_point(report: Path, table: str, columns: list[str]) -> pd.DataFrame:
    """Each point of a sweep counts as a model of its own."""
    rows = read_table(report, table, [*columns, "sweep"]).to_pandas(integer_object_nulls=True)
    rows["model"] += (" (" + rows.pop("sweep") + ")").fillna("")
    return rows


def _pair_shapes(
    model: str, old: list[SavedResult], new: list[SavedResult]
) -> Iterator[tuple[str, SavedResult | None, SavedResult | None]]:
    """A dynamic model has a result for each sample. One that failed early is paired with each."""
    if len(old) == len(new) == 1:
        yield model, old[0], new[0]
    elif old or new:
        olds, news = ({result.shape: result for result in results} for results in (old, new))
        shapes = list(filter(None, olds | news))
        for shape in shapes or [""]:
            label = f"{model} ({shape})" if len(shapes) > 1 else model
            yield label, olds.get(shape, olds.get("")), news.get(shape, news.get(""))


def _status_change(
    model: str, target: str, old: SavedResult | None, new: SavedResult | None
) -> Change:
    """It is `unchanged` if the model passed in both runs."""
    old_ms, new_ms = (each.median_ms.get("tvm") if each else None for each in (old, new))
    if old is None or new is None:
        return Change(model, target, "vanished" if old else "new", old_ms, new_ms)
    if new_ms:
        return Change(model, target, "unchanged" if old_ms else "mended", old_ms, new_ms)
    note = one_line(f"{new.status}: {new.reason}")
    return Change(
        model, target, "stopped passing" if old_ms else "still failing", old_ms, note=note
    )


def _speed_change(
    change: Change,
    old: SavedResult,
    new: SavedResult,
    threshold: float,
    ignore_peers: bool,
    machines_differ: bool,
) -> Change:
    # A peer whose precision changed says nothing about the machine.
    shared = (
        name
        for name in old.median_ms
        if name in new.median_ms and old.precision[name] == new.precision[name]
    )
    peers = [] if ignore_peers else list(filter(is_peer, shared))
    absolute, relative = _ratio(old, new, peers=[]), _ratio(old, new, peers)

    def has_changed(is_clear: Callable[[Ratio, float], bool], factor: float) -> bool:
        if machines_differ:
            return is_clear(relative, threshold)
        # A change is put down to the machine only if the peers share most of it.
        if is_clear(absolute, threshold) and is_clear(relative, threshold / 2):
            return True
        # Noise that all runners share widens the absolute interval, but cancels in the relative.
        return factor > 1 + threshold and is_clear(relative, threshold)

    notes = [
        f"{name} changed from {getattr(old, name)} to {getattr(new, name)}"
        for name in ("shape", "threads")
        if getattr(old, name) != getattr(new, name)
    ]
    if has_changed(_is_slower, absolute.value):
        change = replace(change, outcome="slower")
    elif has_changed(_is_faster, 1 / absolute.value):
        change = replace(change, outcome="faster")
    elif _is_slower(absolute, threshold) and relative.value <= 1 + threshold / 2:
        notes.append("the peers slowed down too")
    elif absolute.value > 1 + threshold:
        notes.append("within the noise")
    return replace(
        change,
        ratio=absolute.value,
        ratio_low=absolute.low,
        ratio_high=absolute.high,
        peers_ratio=absolute.value / relative.value if peers else None,
        note="; ".join(notes),
    )


def _quality_change(change: Change, old: SavedResult, new: SavedResult, threshold: float) -> Change:
    outcome, notes = change.outcome, [change.note]
    types = old.precision["tvm"], new.precision["tvm"]
    if types[0] != types[1]:
        notes.append(f"precision changed from {types[0]} to {types[1]}")
        outcome = outcome if change.regression else "precision changed"
    # Quality is relative to the float32 model, so that model's own is 1.
    before = 1.0 if old.quality is None and types[0] == "float32" else old.quality
    if before is not None and new.quality is not None and round(before - new.quality, 4) > 0:
        notes.append(f"quality fell from {before:.4f} to {new.quality:.4f}")
        if before - new.quality > threshold and not change.regression:
            outcome = "lower quality"
    return replace(change, outcome=outcome, note="; ".join(filter(None, notes)))


def _ratio(old: SavedResult, new: SavedResult, peers: list[str]) -> Ratio:
    """The tuned model's new latency over its old one, divided by the same for the peers."""
    powers = {"tvm": 1.0} | {peer: -1 / len(peers) for peer in peers}
    value = math.prod(
        (new.median_ms[name] / old.median_ms[name]) ** powers[name] for name in powers
    )
    errors, counts = [], []
    for result in (old, new):
        blocks = result.samples.groupby(["block", "runner"]).time_ms.agg(list).unstack()
        # A row for each round in which all these runners were timed.
        rounds = blocks.reindex(columns=list(powers)).dropna()
        counts.append(len(rounds))
        if len(rounds):
            errors.append(statistics.log_error(rounds.T.to_numpy(), list(powers.values())))
    return statistics.with_interval(value, math.hypot(*errors), min(counts))


def _is_slower(ratio: Ratio, threshold: float) -> bool:
    return ratio.value > 1 + threshold and (ratio.low is None or ratio.low > 1)


def _is_faster(ratio: Ratio, threshold: float) -> bool:
    return ratio.value < 1 / (1 + threshold) and (ratio.high is None or ratio.high < 1)
