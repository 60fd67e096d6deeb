"""Two runs side by side: which models got slower, stopped passing or vanished.

A machine's speed drifts between runs by more than any one run can see. The peers are the control:
a model has regressed if it slowed down both on the clock and relative to them.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from tunemill.benchmark import statistics
from tunemill.benchmark.measurement import Ratio
from tunemill.config.benchmark import is_peer
from tunemill.errors import TunemillError
from tunemill.report.saved_results import Result, read_results
from tunemill.support.text import one_line

Outcome = Literal[
    "slower", "stopped passing", "vanished", "unchanged", "faster", "new", "mended", "still failing"
]
REGRESSIONS: tuple[Outcome, ...] = ("slower", "stopped passing", "vanished")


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
    if not threshold >= 0:
        raise TunemillError(f"the threshold {threshold:.0%} is not a slowdown; give 0 or more")
    before, after = read_results(old), read_results(new)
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
        partners = after.get(partner, [])
        places = [machine, partner[2]]
        if partner == key and partners and results[0].processor and partners[0].processor:
            places = [results[0].processor, partners[0].processor]
        if places[0] != places[1]:
            notes.append(
                f"The machines differ ({places[0]}, then {places[1]}), so times are not alike."
                + ("" if absolute else " Speed is judged against the peers, where there are any.")
            )
        pairs += _pair_shapes(model, target, results, partners, places[0] == places[1])
    for key in chain.from_iterable(spare.values()):
        pairs += _pair_shapes(key[0], key[1], [], after[key], same_machine=True)
    changes = [pair.judge(threshold, absolute) for pair in pairs]
    return Comparison(changes, list(dict.fromkeys(notes)))


def _pair_shapes(
    model: str, target: str, old: list[Result], new: list[Result], same_machine: bool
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
    old: Result | None
    new: Result | None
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
        shared = (name for name in old.timings if name in new.timings)
        peers = [] if absolute else [name for name in shared if is_peer(name)]
        relative = _ratio(old, new, peers)

        def is_beyond(clearly: Callable[[Ratio, float], bool], on_clock: float) -> bool:
            if not self.same_machine:
                return clearly(relative, threshold)
            # The peers excuse a change only by sharing most of it. Where noise blurs the clock,
            # the comparison with them, round by round, may still be clear.
            if clearly(clock, threshold) and clearly(relative, threshold / 2):
                return True
            return on_clock > 1 + threshold and clearly(relative, threshold)

        notes = [
            f"{name} changed from {getattr(old, name)} to {getattr(new, name)}"
            for name in ("shape", "threads")
            if getattr(old, name) != getattr(new, name)
        ]
        if is_beyond(_is_slower, clock.value):
            outcome = "slower"
        elif is_beyond(_is_faster, 1 / clock.value):
            outcome = "faster"
        else:
            outcome = "unchanged"
            if _is_slower(clock, threshold) and relative.value <= 1 + threshold / 2:
                notes.append("the peers slowed down too")
            elif clock.value > 1 + threshold:
                notes.append("within the noise")
        return Change(
            self.model,
            self.target,
            outcome,
            old_ms,
            new_ms,
            ratio=clock.value,
            ratio_low=clock.low,
            ratio_high=clock.high,
            peers_ratio=clock.value / relative.value if peers else None,
            note="; ".join(notes),
        )


def _ratio(old: Result, new: Result, peers: list[str]) -> Ratio:
    """The tuned model's new latency over its old one, divided by the same for the peers."""
    weights = {"tvm": 1.0} | {peer: -1 / len(peers) for peer in peers}
    value = math.prod(
        (new.timings[runner].median_ms / old.timings[runner].median_ms) ** weight
        for runner, weight in weights.items()
    )
    errors, counts = [], []
    for result in (old, new):
        blocks = [result.timings[runner].blocks for runner in weights]
        rounds = sorted(set.intersection(*map(set, blocks)))
        counts.append(len(rounds))
        if rounds:
            paired = [[each[index] for index in rounds] for each in blocks]
            errors.append(statistics.log_error(paired, list(weights.values())))
    return statistics.with_interval(value, math.hypot(*errors), min(counts))


def _is_slower(ratio: Ratio, threshold: float) -> bool:
    return ratio.value > 1 + threshold and (ratio.low is None or ratio.low > 1)


def _is_faster(ratio: Ratio, threshold: float) -> bool:
    return ratio.value < 1 / (1 + threshold) and (ratio.high is None or ratio.high < 1)


def _tvm_ms(result: Result | None) -> float | None:
    return result.timings["tvm"].median_ms if result and "tvm" in result.timings else None
