"""Two runs side by side: which models got slower, stopped passing or vanished.

A machine's speed drifts between runs by more than any one run can see. The peers are the control:
a model has regressed if it slowed down both on the clock and relative to them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

from tunemill.errors import TunemillError
from tunemill.measure import statistics
from tunemill.measure.measurement import Ratio
from tunemill.report.tables import read_table
from tunemill.text import one_line

Outcome = Literal[
    "slower", "stopped passing", "vanished", "unchanged", "faster", "new", "mended", "still failing"
]
REGRESSIONS: tuple[Outcome, ...] = ("slower", "stopped passing", "vanished")

_KEY = ["model", "target", "machine"]


@dataclass
class _Timing:
    median_ms: float
    blocks: list[list[float]] = field(default_factory=list)


@dataclass
class _Result:
    """One model at one shape, on one target and machine, in one run."""

    status: str = ""
    reason: str = ""
    shape: str | None = None
    threads: int | None = None
    timings: dict[str, _Timing] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    model: str
    target: str
    outcome: Outcome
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
        return self.outcome in REGRESSIONS


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]


def compare_runs(old: Path, new: Path, threshold: float, absolute: bool = False) -> Comparison:
    """`threshold` is the slowdown to tolerate, as a fraction. `absolute` ignores the peers."""
    before, after = _read_results(old), _read_results(new)
    if not before:
        raise TunemillError(f"{old} has no tvm rows; name the results of a run with models")
    # Results of one machine are paired first, and what is left over is paired across machines.
    spare: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for key in after:
        if key not in before:
            spare[key[:2]].append(key)
    pairs, notes = [], []
    for key, results in before.items():
        model, target, machine = key
        partner = key
        if key not in after and spare[model, target]:
            partner = spare[model, target].pop(0)
            notes.append(
                f"The machines differ ({machine}, then {partner[2]}), so times are not alike."
                + ("" if absolute else " Speed is judged against the peers, where there are any.")
            )
        pairs += _pair_shapes(model, target, results, after.get(partner, []), partner == key)
    for key in chain.from_iterable(spare.values()):
        pairs += _pair_shapes(key[0], key[1], [], after[key], same_machine=True)
    changes = [pair.judge(threshold, absolute) for pair in pairs]
    return Comparison(changes, list(dict.fromkeys(notes)))


def _pair_shapes(
    model: str, target: str, old: list[_Result], new: list[_Result], same_machine: bool
) -> list["_Pair"]:
    """A dynamic model has a result for each sample, unless it failed before its benchmark."""
    if len(old) == len(new) == 1:
        return [_Pair(model, target, old[0], new[0], same_machine)]
    sides = [{result.shape: result for result in results} for results in (old, new)]
    shapes = [shape for shape in sides[0] | sides[1] if shape is not None]
    return [
        _Pair(
            f"{model} ({shape})" if len(shapes) > 1 else model,
            target,
            sides[0].get(shape, sides[0].get(None)),
            sides[1].get(shape, sides[1].get(None)),
            same_machine,
        )
        for shape in shapes or (None,)
    ]


@dataclass(frozen=True)
class _Pair:
    model: str
    target: str
    old: _Result | None
    new: _Result | None
    same_machine: bool

    def judge(self, threshold: float, absolute: bool) -> Change:
        old, new = self.old, self.new
        old_ms, new_ms = _tvm_ms(old), _tvm_ms(new)
        if old is None or new is None:
            return Change(self.model, self.target, "vanished" if old else "new", old_ms, new_ms)
        if old_ms is None or new_ms is None:
            outcome: Outcome = "stopped passing" if old_ms else "mended"
            outcome = outcome if old_ms or new_ms else "still failing"
            note = "" if new_ms else one_line(f"{new.status}: {new.reason}")
            return Change(self.model, self.target, outcome, old_ms, new_ms, note=note)

        clock = _ratio(old, new, peers=[])
        # tvm_untuned is no control: a fault in the compiler would slow it down as well.
        shared = (name for name in old.timings if name in new.timings)
        peers = [] if absolute else [name for name in shared if not name.startswith("tvm")]
        relative = _ratio(old, new, peers)
        if self.same_machine:  # the peers excuse a change only by sharing most of it
            evidence = [(clock, threshold), (relative, threshold / 2)]
        else:
            evidence = [(relative, threshold)]
        notes = [
            f"{name} changed from {getattr(old, name)} to {getattr(new, name)}"
            for name in ("shape", "threads")
            if getattr(old, name) != getattr(new, name)
        ]
        if all(_is_slower(*each) for each in evidence):
            outcome = "slower"
        elif all(_is_faster(*each) for each in evidence):
            outcome = "faster"
        else:
            outcome = "unchanged"
            if _is_slower(clock, threshold):
                notes.append("the peers slowed down too")
            elif clock.value > 1 + threshold:
                notes.append("within the noise")
        drift = clock.value / relative.value if peers else None
        bounds = (clock.value, clock.low, clock.high)
        return Change(
            self.model, self.target, outcome, old_ms, new_ms, *bounds, drift, "; ".join(notes)
        )


def _ratio(old: _Result, new: _Result, peers: list[str]) -> Ratio:
    """The tuned model's new latency over its old one, divided by the same for the peers."""
    weights = {"tvm": 1.0} | {peer: -1 / len(peers) for peer in peers}
    value, errors, blocks = 1.0, [], []
    for runner, weight in weights.items():
        before, after = old.timings[runner], new.timings[runner]
        value *= (after.median_ms / before.median_ms) ** weight
        for timing in (before, after):
            blocks.append(len(timing.blocks))
            if timing.blocks:
                errors.append(weight * statistics.log_median_error(timing.blocks))
    return statistics.with_interval(value, math.hypot(*errors), min(blocks))


def _is_slower(ratio: Ratio, threshold: float) -> bool:
    return ratio.value > 1 + threshold and (ratio.low is None or ratio.low > 1)


def _is_faster(ratio: Ratio, threshold: float) -> bool:
    return ratio.value < 1 / (1 + threshold) and (ratio.high is None or ratio.high < 1)


def _tvm_ms(result: _Result | None) -> float | None:
    return result.timings["tvm"].median_ms if result and "tvm" in result.timings else None


def _read_results(folder: Path) -> dict[tuple[str, ...], list[_Result]]:
    """By model, target and machine, one for each shape."""
    report = folder if (folder / "results.parquet").is_file() else folder / "report"
    place = [*_KEY, "shape"]
    columns = [*place, "runner", "threads", "status", "reason", "median_ms"]
    results: dict[tuple[str, ...], _Result] = defaultdict(_Result)
    for row in read_table(report, "results", columns).to_pylist():
        result = results[tuple(row[column] for column in place)]
        if row["runner"] == "tvm":
            result.status, result.reason = row["status"], row["reason"] or ""
            result.shape, result.threads = row["shape"], row["threads"]
        if row["status"] == "pass" and (row["median_ms"] or 0) > 0:
            result.timings[row["runner"]] = _Timing(row["median_ms"])

    samples = read_table(report, "samples", [*place, "runner", "block", "time_ms"]).drop_null()
    blocks = samples.group_by([*place, "runner", "block"], use_threads=False)
    for row in blocks.aggregate([("time_ms", "list")]).to_pylist():
        timings = results[tuple(row[column] for column in place)].timings
        if row["runner"] in timings:
            timings[row["runner"]].blocks.append(row["time_ms_list"])
    grouped = defaultdict(list)
    for key, result in results.items():
        if result.status:
            grouped[key[: len(_KEY)]].append(result)
    return dict(grouped)
