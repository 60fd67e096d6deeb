"""The plan stage: which tasks still need tuning, in which jobs, and what each job may spend."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from pydantic import Field

from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.history import History, Limits, setup_key
from tunemill.database.journal import Journal
from tunemill.errors import TunemillError
from tunemill.kernels.tasks import Alternative, PlacedCall, Task, TaskList
from tunemill.support.records import Record, Value, digest
from tunemill.targets.target import Target
from tunemill.tune.additions import Addition, Progress

# Rough rates of a processor, to estimate the cost of a task that has not been measured.
_FLOPS_PER_US = 300e3
_BYTES_PER_US = 20e3
_LAUNCH_US = 2.0

_START_UP_SECONDS = 4.0
"""What any job spends up to its first trial, however cheap its tasks."""


class PlannedTask(Value):
    task: Task
    calls: dict[str, int]
    """Calls per inference, in each model that uses the task."""
    working_set: int
    """The bytes that one inference of its largest model touches. Its weights are timed as cold as
    they would be after that much other memory."""
    additions: tuple[Addition, ...] = ()
    """What its spaces have gained since it was last searched."""
    min_trials: int = 0
    """No limit stops the task before it has this many trials, earlier ones included."""
    is_optional: bool = False
    """Whether only alternatives call it."""


class Allowance(Value):
    """What one model may spend on a batch's tasks, counting what earlier runs spent."""

    trials: int
    seconds: float | None


class Batch(Value):
    id: str
    tasks: tuple[PlannedTask, ...]
    allowances: dict[str, Allowance]
    calls: dict[str, tuple[PlacedCall, ...]] = Field(default_factory=dict)
    """Each model's calls of these tasks, in order."""
    alternatives: tuple[Alternative, ...] = ()
    """Those to time beside their default calls."""
    rivals: tuple[PlannedTask, ...] = ()
    """Their tasks that are finished."""

    @property
    def task_ids(self) -> list[str]:
        return [planned.task.id for planned in self.tasks]


class Plan(Record):
    FORMAT = "tunemill-plan"
    VERSION = 4

    batches: tuple[Batch, ...]
    """Only the work that is still to do."""
    models: dict[str, tuple[str, ...]]
    """Each model's task ids, without those of its alternatives."""
    alternatives: dict[str, tuple[Alternative, ...]] = Field(default_factory=dict)

    def batch(self, batch_id: str) -> Batch:
        for batch in self.batches:
            if batch.id == batch_id:
                return batch
        raise TunemillError(f"the plan has no batch {batch_id}; run the plan stage again")


def estimated_us(task: Task) -> float:
    return max(task.flops / _FLOPS_PER_US, task.bytes / _BYTES_PER_US) + _LAUNCH_US


def make_plan(
    task_lists: Mapping[str, TaskList],
    target: Target,
    settings: TuningConfig,
    folder: Path,
    database: Path,
) -> Plan:
    """Plan the searches that are still missing. Lost journals are rebuilt from the database."""
    tasks = _shared_tasks(task_lists)
    task_lists = dict(sorted(task_lists.items()))
    plan = Plan(
        batches=(),
        models={name: tuple(dict.fromkeys(each.task_ids)) for name, each in task_lists.items()},
        alternatives={name: each.alternatives for name, each in task_lists.items()},
    )
    if settings.trials == 0:
        return plan
    models = {
        name: tuple(dict.fromkeys(use.task.id for use in listed.all_tasks))
        for name, listed in task_lists.items()
    }
    known = Database(database)
    limits = Limits.of(settings)
    histories, progress = {}, {}
    for task_id, planned in tasks.items():
        journal = _restored_journal(planned.task, target, folder, known)
        histories[task_id] = journal.history
        progress[task_id] = made = Progress.of(planned.task, target, journal, limits)
        tasks[task_id] = planned.model_copy(
            update={"additions": made.additions, "min_trials": made.min_trials}
        )
    pending = _pending(models, histories, progress)
    offered = dict.fromkeys(x for listed in task_lists.values() for x in listed.alternatives)
    grouped = _group(_units(pending, offered), settings.tasks_per_job)
    groups = [tuple(tasks[task_id] for task_id in ids) for ids in grouped]
    uses = {model: [tasks[task_id] for task_id in ids] for model, ids in models.items()}
    shares = {model: _divide(model, uses[model], groups, histories, limits) for model in models}
    batches = []
    for index, group in enumerate(groups):
        own = {each.task.id: each for each in group}
        alternatives = [each for each in offered if not own.keys().isdisjoint(each.tasks)]
        rivals = {id: tasks[id] for each in alternatives for id in each.tasks if id not in own}
        batch = Batch(
            id=_batch_id(group, histories, target, limits),
            tasks=group,
            allowances={model: share[index] for model, share in shares.items() if index in share},
            calls=_calls_of([*own.values(), *rivals.values()], task_lists),
            alternatives=tuple(alternatives),
            rivals=tuple(rivals.values()),
        )
        batches.append(batch)
    return plan.model_copy(update={"batches": tuple(batches)})


def _shared_tasks(task_lists: Mapping[str, TaskList]) -> dict[str, PlannedTask]:
    tasks: dict[str, PlannedTask] = {}
    needed = {id for listed in task_lists.values() for id in listed.task_ids}
    for model, listed in sorted(task_lists.items()):
        working_set = sum(use.task.bytes * use.calls for use in listed.tasks)
        for use in listed.all_tasks:
            known = tasks.get(use.task.id) or PlannedTask(task=use.task, calls={}, working_set=0)
            tasks[use.task.id] = PlannedTask(
                task=known.task,
                calls=known.calls | {model: known.calls.get(model, 0) + use.calls},
                working_set=max(known.working_set, working_set),
                is_optional=use.task.id not in needed,
            )
    return tasks


def _calls_of(
    group: Sequence[PlannedTask], task_lists: Mapping[str, TaskList]
) -> dict[str, tuple[PlacedCall, ...]]:
    ids = {each.task.id for each in group if each.task.has_design_space}
    models = sorted({model for each in group for model in each.calls})
    return {m: tuple(call for call in task_lists[m].calls if call.task in ids) for m in models}


def _restored_journal(task: Task, target: Target, folder: Path, database: Database) -> Journal:
    journal = Journal.of(folder, target, task)
    if merged := database.history(task.id, target):
        journal.restore(merged, database.contents.payloads)
    if journal.history.searches and not journal.result_path.exists():
        journal.write_result()
    return journal


def _pending(
    models: Mapping[str, Sequence[str]],
    histories: Mapping[str, History],
    progress: Mapping[str, Progress],
) -> list[list[str]]:
    """The tasks to tune, each under the first model that needs it."""
    first_model: dict[str, str] = {}
    for model, task_ids in models.items():
        has_work = any(not progress[task_id].is_finished for task_id in task_ids)
        for task_id in task_ids:
            # Another model's budget may have run out before this task got a single trial.
            was_passed_over = not histories[task_id].trials and not progress[task_id].is_exhausted
            if not progress[task_id].is_finished or (has_work and was_passed_over):
                first_model.setdefault(task_id, model)
    return [list(task_ids) for _, task_ids in groupby(first_model, first_model.__getitem__)]


def _units(
    by_model: Sequence[Sequence[str]], alternatives: Iterable[Alternative]
) -> list[list[list[str]]]:
    """Each model's tasks, in lists that one job must tune: it times an alternative's two sides."""
    units = {id: [id] for ids in by_model for id in ids}
    for alternative in alternatives:
        joined = list(dict.fromkeys(x for id in alternative.tasks for x in units.get(id, ())))
        units |= dict.fromkeys(joined, joined)
    return [[units[id] for id in ids if id == units[id][0]] for ids in by_model]


def _group(by_model: Sequence[Sequence[list[str]]], size: int) -> list[list[str]]:
    """A model is split only if it does not fit one job, as jobs cannot pass on unused time."""
    groups: list[list[str]] = []
    for units in by_model:
        for place, unit in enumerate(units):
            needed = len(unit) if place else sum(map(len, units))
            if not groups or len(groups[-1]) + needed > size:
                groups.append([])
            groups[-1] += unit
    return groups


def _divide(
    model: str,
    tasks: Sequence[PlannedTask],
    batches: Sequence[Sequence[PlannedTask]],
    histories: Mapping[str, History],
    limits: Limits,
) -> dict[int, Allowance]:
    """Divide what is left of a model's budget between the batches, by what their tasks cost it."""

    def trials_spent(some: Iterable[PlannedTask]) -> int:
        return sum(len(histories[each.task.id].live_trials()) for each in some)

    def seconds_spent(some: Iterable[PlannedTask]) -> float:
        return sum(histories[each.task.id].charged_seconds() / len(each.calls) for each in some)

    groups = {
        index: group
        for index, batch in enumerate(batches)
        if (group := [each for each in batch if model in each.calls])
    }
    costs = {
        index: sum(estimated_us(each.task) * each.calls[model] for each in group)
        for index, group in groups.items()
    }
    trials_left = max(0, limits.trials - trials_spent(tasks))
    room = {
        index: max(0, limits.trials_per_task * len(group) - trials_spent(group))
        for index, group in groups.items()
    }
    trials = _apportion(trials_left, costs, room)
    allowances = {}
    for index, group in groups.items():
        seconds = None
        if limits.minutes is not None:
            seconds_left = max(0.0, limits.minutes * 60 - seconds_spent(tasks))
            floor = min(_START_UP_SECONDS, seconds_left / len(groups))
            spare = seconds_left - floor * len(groups)
            seconds = seconds_spent(group) + floor + spare * costs[index] / sum(costs.values())
        allowances[index] = Allowance(trials=trials_spent(group) + trials[index], seconds=seconds)
    return allowances


def _apportion(total: int, weights: Mapping[int, float], room: Mapping[int, int]) -> dict[int, int]:
    """Split `total` by weight into whole numbers. What exceeds one's room goes to the others."""
    shares = {}
    weight_left = sum(weights.values())
    for index in sorted(weights, key=lambda index: room[index] / weights[index]):
        fair = round(total * weights[index] / max(weight_left, weights[index]))
        shares[index] = min(room[index], fair)
        total -= shares[index]
        weight_left -= weights[index]
    return shares


def _batch_id(
    tasks: Sequence[PlannedTask], histories: Mapping[str, History], target: Target, limits: Limits
) -> str:
    """A later search of the same tasks gets another id, so that its job does not look finished."""
    searches = {each.task.id: len(histories[each.task.id].searches) for each in tasks}
    return digest(json.dumps([setup_key(target), limits.model_dump(), searches]).encode())[:12]
