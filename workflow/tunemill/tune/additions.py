"""Finds the knob values and variants added since a task was tuned, and how many trials they get."""

import math
from collections.abc import Sequence
from typing import Self

from tunemill.database.history import FinishedSearch, KnobValues, Limits, SearchSpace, Trial
from tunemill.database.journal import Journal
from tunemill.kernels.tasks import Task
from tunemill.support.records import Value
from tunemill.targets.target import Target

# When `minutes` ends a search, a variant's first trial may be dropped while this many later
# candidates of its round are still measured.
_LONGEST_ROUND = 8


class Addition(Value):
    """A new value of a knob, or a new variant if `knob` is None."""

    variant: str
    knob: str | None = None
    value: str | None = None

    def is_in(self, trial: Trial) -> bool:
        has_value = self.knob is None or trial.knobs.get(self.knob) == self.value
        return trial.variant == self.variant and has_value


class Progress(Value):
    """What a task's earlier searches leave to do, given today's space and today's limits."""

    is_exhausted: bool = False
    is_finished: bool = False
    additions: tuple[Addition, ...] = ()
    min_trials: int = 0
    """The task's earlier trials plus those granted to the additions. It overrides other limits."""

    @classmethod
    def of(cls, task: Task, target: Target, journal: Journal, limits: Limits) -> Self:
        searches = [each for each in journal.history.searches if each.stop != "failed"]
        if not searches:
            return cls()
        today = search_space(task, target)
        spaces = [each.space or _infer_space(each, journal, today) for each in searches]
        exhausted = [
            spaces[index] for index, each in enumerate(searches) if each.stop == "exhausted"
        ]
        # Later trials belong to an interrupted search, which may have been trying the additions.
        trials = _until(searches[-1], journal.history.live_trials())
        additions = _additions(today, spaces)
        if not exhausted:  # a task or variant that the limits left untried gets no extra trials
            tried = {trial.variant for trial in trials}
            additions = [a for a in additions if a.variant in tried or (tried and a.knob is None)]
        if additions:
            extra = max(len(additions), math.ceil(len(trials) * _share(additions, today)))
            min_trials = len(trials) + min(extra, limits.trials_per_task)
            return cls(additions=tuple(additions), min_trials=min_trials)
        is_exhausted = any(not _additions(today, [space]) for space in exhausted)
        is_covered = any(search.limits.covers(limits) for search in searches)
        return cls(is_exhausted=is_exhausted, is_finished=is_exhausted or is_covered)


def search_space(task: Task, target: Target) -> SearchSpace:
    """Today's variants and knob values. TVM's own spaces have no named knobs."""
    if not task.has_design_space:
        return {variant: {} for variant in task.variants}
    from tunemill.backends.spaces import design_space

    knobs = {variant: design_space(task, variant, target).knobs for variant in task.variants}
    return {
        variant: {name: tuple(map(str, values)) for name, values in knobs[variant].items()}
        for variant in task.variants
    }


def _additions(today: SearchSpace, searched: Sequence[SearchSpace]) -> list[Addition]:
    """What no earlier space held. The knobs alternate, so that a few trials reach all of them."""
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
    """The share of today's points that hold at least one addition."""
    old_points = 0
    for variant, knobs in today.items():
        if Addition(variant=variant) not in additions:
            new = [each.knob for each in additions if each.variant == variant]
            old_points += math.prod(max(1, len(knobs[name]) - new.count(name)) for name in knobs)
    return 1 - old_points / sum(math.prod(map(len, knobs.values())) for knobs in today.values())


def _until(search: FinishedSearch, trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.measured_at <= search.finished_at]


def _infer_space(search: FinishedSearch, journal: Journal, today: SearchSpace) -> SearchSpace:
    """Format version 1 stored no space. Take today's, less what the trials prove to be new."""
    trials = _until(search, journal.history.ordered_trials())
    if search.stop == "exhausted" and not trials:  # it had one variant, and no choices
        return {variant: {} for variant in today} if len(today) == 1 else {"plain": {}}
    by_variant: dict[str, list[Trial]] = {}
    for trial in filter(lambda each: each.knobs, trials):
        by_variant.setdefault(trial.variant, []).append(trial)
    # A search tries every variant before it tries one again.
    repeats = sum(len(each) - 1 for each in by_variant.values())
    tried_all = repeats > (_LONGEST_ROUND if search.stop == "minutes" else 0)
    tried_all |= search.stop == "exhausted" and bool(by_variant)
    return {
        variant: _infer_knobs(by_variant[variant], journal, knobs)
        if variant in by_variant
        else knobs
        for variant, knobs in today.items()
        if variant in by_variant or not tried_all
    }


def _infer_knobs(trials: Sequence[Trial], journal: Journal, today: KnobValues) -> KnobValues:
    """A trial names every knob. Its trace starts by sampling them, which shows their old sizes."""
    sizes: dict[str, int] = {}
    if recorded := next((trial for trial in trials if trial.id in journal.payloads), None):
        instructions, _ = journal.trace(recorded)
        samples = (len(each[2][0]) for each in instructions if each[0] == "SampleCategorical")
        sizes = dict(zip(recorded.knobs, samples, strict=False))
    knobs = {}
    for name, values in today.items():
        seen = {trial.knobs[name] for trial in trials if name in trial.knobs}
        if seen:
            has_grown = len(seen.union(values)) > sizes.get(name, math.inf)
            knobs[name] = tuple(seen) if has_grown else values
    return knobs
