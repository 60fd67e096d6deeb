"""Finds the knob values and variants added since a task was tuned, and how many trials they get."""

import json
import math
from collections.abc import Sequence
from typing import Self

from tunemill.database.history import FinishedSearch, KnobValues, Limits, SearchSpace, Trial
from tunemill.database.journal import Journal
from tunemill.kernels.tasks import Task
from tunemill.support.records import Value
from tunemill.targets.target import Target

# When `minutes` runs out, a round may lose one candidate and keep up to this many later ones.
_LONGEST_ROUND = 8


class Addition(Value):
    """A new value of a knob, or without a knob, a new variant."""

    variant: str
    knob: str | None = None
    value: str | None = None

    def is_in(self, variant: str, knobs: dict[str, str]) -> bool:
        return variant == self.variant and (self.knob is None or knobs.get(self.knob) == self.value)


class Progress(Value):
    """How far a task's earlier searches go towards one of today's spaces under today's limits."""

    is_current_space_exhausted: bool = False
    is_finished: bool = False
    additions: tuple[Addition, ...] = ()
    min_trials: int = 0
    """The task's trials once the additions have had theirs, which no other limit holds back."""

    @classmethod
    def of(cls, task: Task, target: Target, journal: Journal, limits: Limits) -> Self:
        verdicts = [each for each in journal.history.searches if each.stop != "failed"]
        if not verdicts:
            return cls()
        today = search_space(task, target)
        searched = [each.space or _infer_space(each, journal, today) for each in verdicts]
        exhausted = [
            space
            for each, space in zip(verdicts, searched, strict=True)
            if each.stop == "exhausted"
        ]
        # Trials after the last verdict are those of an interrupted search, perhaps of additions.
        trials = _until(verdicts[-1], journal.history.live_trials())
        additions = _additions(today, searched)
        if not exhausted:  # then the limits kept the search from the variants that it left out
            tried = {trial.variant for trial in trials}
            additions = [a for a in additions if a.variant in tried or (tried and a.knob is None)]
        if additions:
            extra = max(len(additions), math.ceil(len(trials) * _share(additions, today)))
            min_trials = len(trials) + min(extra, limits.trials_per_task)
            return cls(additions=tuple(additions), min_trials=min_trials)
        is_current_space_exhausted = any(not _additions(today, [space]) for space in exhausted)
        is_covered = any(verdict.limits.covers(limits) for verdict in verdicts)
        return cls(
            is_current_space_exhausted=is_current_space_exhausted,
            is_finished=is_current_space_exhausted or is_covered,
        )


def search_space(task: Task, target: Target) -> SearchSpace:
    """Today's. TVM's own spaces have no knobs that we could name."""
    if not task.has_design_space:
        return {variant: {} for variant in task.variants}
    from tunemill.backends.spaces import design_space

    knobs = {variant: design_space(task, variant, target).knobs for variant in task.variants}
    return {
        variant: {name: tuple(map(str, values)) for name, values in knobs[variant].items()}
        for variant in task.variants
    }


def _additions(today: SearchSpace, searched: Sequence[SearchSpace]) -> list[Addition]:
    """Within a variant the knobs take turns, so that a short allowance reaches each of them."""
    additions = []
    for variant, knobs in today.items():
        earlier = [space[variant] for space in searched if variant in space]
        if not earlier:
            additions.append(Addition(variant=variant))
            continue
        turns = []
        for knob, values in knobs.items():
            known = {value for each in earlier for value in each.get(knob, ())}
            new = [value for value in values if value not in known]
            if not known:
                # A new knob's default is most likely what the schedule did without the knob.
                new = [*values[1:], values[0]] if len(values) > 1 else []
            turns += [(turn, knob, value) for turn, value in enumerate(new)]
        additions += [Addition(variant=variant, knob=k, value=v) for _, k, v in sorted(turns)]
    return additions


def _share(additions: Sequence[Addition], today: SearchSpace) -> float:
    """Of today's points, those that hold an addition."""
    old_points = 0
    for variant, knobs in today.items():
        if Addition(variant=variant) not in additions:
            new = [each.knob for each in additions if each.variant == variant]
            old_points += math.prod(max(1, len(knobs[name]) - new.count(name)) for name in knobs)
    return 1 - old_points / sum(math.prod(map(len, knobs.values())) for knobs in today.values())


def _until(verdict: FinishedSearch, trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.measured_at <= verdict.finished_at]


def _infer_space(verdict: FinishedSearch, journal: Journal, today: SearchSpace) -> SearchSpace:
    """For a verdict of format version 1: today's space, less what its trials prove to be new."""
    trials = _until(verdict, journal.history.ordered_trials())
    if verdict.stop == "exhausted" and not trials:  # it had one variant, and no choices
        return {variant: {} for variant in today} if len(today) == 1 else {"plain": {}}
    by_variant: dict[str, list[Trial]] = {}
    for trial in filter(lambda each: each.knobs, trials):
        by_variant.setdefault(trial.variant, []).append(trial)
    # A search tries every variant before it tries one again.
    repeats = sum(len(each) - 1 for each in by_variant.values())
    tried_all = repeats > (_LONGEST_ROUND if verdict.stop == "minutes" else 0)
    tried_all |= verdict.stop == "exhausted" and bool(by_variant)
    return {
        variant: _infer_knobs(by_variant[variant], journal, knobs)
        if variant in by_variant
        else knobs
        for variant, knobs in today.items()
        if variant in by_variant or not tried_all
    }


def _infer_knobs(trials: Sequence[Trial], journal: Journal, today: KnobValues) -> KnobValues:
    """A trial names every knob, and its trace starts by sampling them, which gives their sizes."""
    sizes: dict[str, int] = {}
    if recorded := next((trial for trial in trials if trial.id in journal.payloads), None):
        instructions, _ = json.loads(journal.payloads[recorded.id].read())[0]
        samples = (len(each[2][0]) for each in instructions if each[0] == "SampleCategorical")
        sizes = dict(zip(recorded.knobs, samples, strict=False))
    knobs = {}
    for name, values in today.items():
        seen = {trial.knobs[name] for trial in trials if name in trial.knobs}
        if seen:
            has_grown = len(seen.union(values)) > sizes.get(name, math.inf)
            knobs[name] = tuple(seen) if has_grown else values
    return knobs
