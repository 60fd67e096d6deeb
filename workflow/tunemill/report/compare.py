"""Two runs side by side: which models got slower, stopped passing or vanished.

A machine's speed drifts between runs by more than any one run can see. The peers are the control:
a model has regressed if it slowed down both on the clock and relative to them.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tunemill.errors import TunemillError
from tunemill.measure import statistics
from tunemill.measure.measurement import Ratio
from tunemill.report.tables import Row, read_table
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
    """One model on one target and machine, in one run."""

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
    changes, notes = [], []
    for key, result in before.items():
        model, target, machine = key
        if key in after:
            partner = key
        elif spare[model, target]:
            partner = spare[model, target].pop(0)
            notes.append(
                f"The machines differ ({machine}, then {partner[2]}), so times are not alike."
                + ("" if absolute else " Speed is judged against the peers, where there are any.")
            )
        else:
            changes.append(Change(model, target, "vanished", old_ms=_tvm_ms(result)))
            continue
        pair = _Pair(model, target, result, after[partner], same_machine=partner == key)
        changes.append(pair.judge(threshold, absolute))
    for keys in spare.values():
        changes += [Change(key[0], key[1], "new", new_ms=_tvm_ms(after[key])) for key in keys]
    return Comparison(changes, list(dict.fromkeys(notes)))


@dataclass(frozen=True)
class _Pair:
    model: str
    target: str
    old: _Result
    new: _Result
    same_machine: bool

    def judge(self, threshold: float, absolute: bool) -> Change:
        old_ms, new_ms = _tvm_ms(self.old), _tvm_ms(self.new)
        if old_ms is None or new_ms is None:
            outcome: Outcome = "stopped passing" if old_ms else "mended"
            outcome = outcome if old_ms or new_ms else "still failing"
            note = "" if new_ms else one_line(f"{self.new.status}: {self.new.reason}")
            return Change(self.model, self.target, outcome, old_ms, new_ms, note=note)

        clock = self._ratio(new_ms / old_ms)
        drift = None if absolute else self._drift()
        evidence = [clock] if self.same_machine or drift is None else []
        if drift is not None:
            evidence.append(self._ratio(clock.value / drift))
        notes = [
            f"{name} changed from {getattr(self.old, name)} to {getattr(self.new, name)}"
            for name in ("shape", "threads")
            if getattr(self.old, name) != getattr(self.new, name)
        ]
        if all(_is_slower(ratio, threshold) for ratio in evidence):
            outcome = "slower"
        elif all(_is_faster(ratio, threshold) for ratio in evidence):
            outcome = "faster"
        else:
            outcome = "unchanged"
            if _is_slower(clock, threshold):
                notes.append("the peers slowed down too")
            elif clock.value > 1 + threshold:
                notes.append("within the noise")
        bounds = (clock.value, clock.low, clock.high)
        return Change(
            self.model, self.target, outcome, old_ms, new_ms, *bounds, drift, "; ".join(notes)
        )

    def _ratio(self, value: float) -> Ratio:
        samples = [self.old.timings["tvm"].blocks, self.new.timings["tvm"].blocks]
        blocks = min(map(len, samples))
        error = math.hypot(*map(statistics.log_median_error, samples)) if blocks else 0.0
        return statistics.with_interval(value, error, blocks)

    def _drift(self) -> float | None:
        old, new = self.old.timings, self.new.timings
        # tvm_untuned is no control: a fault in the compiler would slow it down as well.
        peers = [runner for runner in old if runner in new and not runner.startswith("tvm")]
        ratios = [new[runner].median_ms / old[runner].median_ms for runner in peers]
        return statistics.geometric_mean(ratios) if ratios else None


def _is_slower(ratio: Ratio, threshold: float) -> bool:
    return ratio.value > 1 + threshold and (ratio.low is None or ratio.low > 1)


def _is_faster(ratio: Ratio, threshold: float) -> bool:
    return ratio.value < 1 / (1 + threshold) and (ratio.high is None or ratio.high < 1)


def _tvm_ms(result: _Result) -> float | None:
    return result.timings["tvm"].median_ms if "tvm" in result.timings else None


def _read_results(folder: Path) -> dict[tuple[str, ...], _Result]:
    report = folder if (folder / "results.parquet").is_file() else folder / "report"
    columns = [*_KEY, "runner", "shape", "threads", "status", "reason", "median_ms"]
    results: dict[tuple[str, ...], _Result] = defaultdict(_Result)
    rows = read_table(report, "results", columns).to_pylist()
    shapes = Counter(
        tuple(row[column] for column in _KEY) for row in rows if row["runner"] == "tvm"
    )

    def key_of(row: Row) -> tuple[str, ...]:
        """Each sample of a dynamic model is compared as a model of its own."""
        model, *place = key = tuple(row[column] for column in _KEY)
        return (f"{model} ({row['shape']})", *place) if shapes[key] > 1 else key

    for row in rows:
        result = results[key_of(row)]
        if row["runner"] == "tvm":
            result.status, result.reason = row["status"], row["reason"] or ""
            result.shape, result.threads = row["shape"], row["threads"]
        if row["status"] == "pass" and (row["median_ms"] or 0) > 0:
            result.timings[row["runner"]] = _Timing(row["median_ms"])

    block_key = [*_KEY, "shape", "runner", "block"]
    samples = read_table(report, "samples", [*block_key, "time_ms"]).drop_null()
    blocks = samples.group_by(block_key, use_threads=False)
    for row in blocks.aggregate([("time_ms", "list")]).to_pylist():
        timings = results[key_of(row)].timings
        if row["runner"] in timings:
            timings[row["runner"]].blocks.append(row["time_ms_list"])
    return {key: result for key, result in results.items() if result.status}
