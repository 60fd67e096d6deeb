"""What tuning cost, what it gained, and where more of it would help."""

import math
from dataclasses import dataclass

import pandas as pd

from tunemill.database.history import time_ratio
from tunemill.kernels.tasks import Alternative
from tunemill.kernels.variant import Variant
from tunemill.report.findings import Finding
from tunemill.report.inputs import ReportInputs
from tunemill.report.tables import trials_frame

# A kernel is worth more trials if it takes this much of its model's time and is below this much
# of the machine's peak.
NOTABLE_SHARE = 0.03
NEAR_PEAK = 0.8

_TASK = ["target", "task"]


@dataclass(frozen=True)
class Cost:
    trials: int
    seconds: float
    """Spent in trials. A task that several models use is split between them."""
    payback: int | None
    """After this many inferences, the time saved over the best peer equals `seconds`."""
    gain: float | None
    """How many times as fast its kernels are as at their default schedules, timed side by side."""


@dataclass(frozen=True)
class Opportunity:
    finding: Finding
    kernel: str
    share_of_time: float
    share_of_peak: float | None
    trials: int
    recent_gain: float | None
    """By how much the last third of its trials lowered its best time."""


@dataclass(frozen=True)
class Decision:
    finding: Finding
    alternative: Alternative
    kernels: str
    """The names of those that it would replace."""
    speedup: float
    is_taken: bool


class TuningCost:
    def __init__(self, run: ReportInputs) -> None:
        self._exhausted = {key for key, each in run.histories.items() if each.is_exhausted()}
        histories = run.histories if run.uses_database else {}
        self._histories = histories
        self._searches = {key: each.best_search() for key, each in histories.items()}
        uses = {
            (each.model + each.point.suffix, each.target, task)
            for each in run.subjects
            for task in each.tasks
        }
        models = pd.DataFrame(list(uses), columns=["model", *_TASK]).groupby(_TASK).size()
        table = trials_frame(histories)
        table = table.astype({"latency_us": float, "seconds": float})
        table = table.join(models.rename("models"), on=_TASK)
        table["seconds"] /= table.models
        self._trials = table.sort_values("measured_at", kind="stable", ignore_index=True)
        self._rows_of_task = self._trials.groupby(_TASK).indices

    def cost(self, finding: Finding) -> Cost:
        trials = self._trials_of(finding.subject.target, *finding.subject.tasks)
        seconds, payback = float(trials.seconds.sum()), None
        if len(trials) and finding.verdict == "faster" and finding.best_peer:
            saved_ms = finding.medians[finding.best_peer.runner] - finding.medians["tvm"]
            payback = math.ceil(seconds * 1000 / saved_ms)
        return Cost(len(trials), seconds, payback, self._gain(finding))

    def _gain(self, finding: Finding) -> float | None:
        """Each kernel counts by its time in the model. An untuned one has gained nothing. An
        alternative is compared with the default schedules of the kernels that it replaced."""
        target = finding.subject.target
        replaced: dict[str, float] = {}
        for each in (each for each in self.decisions(finding) if each.is_taken):
            searches = (self._searches.get((target, id)) for id in each.alternative.default)
            timed = [search for search in searches if search and search.default_us]
            before = sum(search.default_us or 0 for search in timed) or 1
            after = sum(search.latency_us or 0 for search in timed) or 1
            replaced |= dict.fromkeys(each.alternative.other, each.speedup * before / after)
        tuned = default = 0.0
        is_known = False
        for kernel in finding.kernels:
            search, ratio = self._searches.get((target, kernel.task)), 1.0
            if kernel.task in replaced:
                ratio, is_known = replaced[kernel.task], True
            elif kernel.tuned and search and search.default_us and search.latency_us:
                # Compile may have taken another variant than the winner's.
                trials = self._histories[target, kernel.task].trials
                own = (
                    t
                    for id, t in search.finalists.items()
                    if id in trials and trials[id].variant == kernel.variant
                )
                ratio, is_known = search.default_us / min(own, default=search.latency_us), True
            tuned, default = tuned + kernel.weighted_ms, default + kernel.weighted_ms * ratio
        return default / tuned if is_known else None

    def decisions(self, finding: Finding) -> list[Decision]:
        """The model's alternatives that tuning has timed."""
        compiled, found = {kernel.task for kernel in finding.kernels}, []
        for each in finding.subject.alternatives:
            histories = {id: self._histories.get((finding.subject.target, id)) for id in each.tasks}
            if ratio := time_ratio(each, histories.values()):
                names = (known.task.name for id in each.default if (known := histories[id]))
                is_taken = ratio < 1 and compiled >= set(each.other)
                found.append(Decision(finding, each, ", ".join(names), 1 / ratio, is_taken))
        return found

    def curve(self, finding: Finding) -> list[tuple[float, float]]:
        """Seconds of tuning so far, with the sum of the tasks' best times per inference, in ms.

        Before its first trial, a task counts with that trial's time.
        """
        trials = self._trials_of(finding.subject.target, *finding.subject.tasks)
        timed = trials.assign(elapsed=trials.seconds.cumsum()).dropna(subset="latency_us")
        calls = pd.Series([k.calls for k in finding.kernels], [k.task for k in finding.kernels])
        per_inference = timed.latency_us * timed.task.map(calls.groupby(level=0).sum()) / 1000
        start = per_inference.groupby(timed.task).first().sum()
        if not start:
            return []
        steps = per_inference.groupby(timed.task).cummin().groupby(timed.task).diff()
        steps = steps[steps < 0]
        gains = zip(timed.elapsed[steps.index], start + steps.cumsum(), strict=True)
        return [(0, start), *gains, (trials.seconds.sum(), start + steps.sum())]

    def opportunities(self, finding: Finding) -> list[Opportunity]:
        found = []
        for kernel in finding.kernels:
            key = (finding.subject.target, kernel.task)
            share, of_peak = finding.share_of_time(kernel), finding.share_of_peak(kernel)
            if Variant.named(kernel.variant).can_beat_peak:
                of_peak = None  # it is credited with the direct algorithm's operations
            if key in self._exhausted or share < NOTABLE_SHARE or (of_peak or 0) >= NEAR_PEAK:
                continue
            latencies = self._trials_of(*key).latency_us
            gain = _recent_gain(latencies[latencies > 0])
            found.append(Opportunity(finding, kernel.name, share, of_peak, len(latencies), gain))
        return found

    def _trials_of(self, target: str, *tasks: str) -> pd.DataFrame:
        """The oldest first."""
        rows = {row for task in tasks for row in self._rows_of_task.get((target, task), ())}
        return self._trials.iloc[sorted(rows)]


def _recent_gain(latencies: pd.Series) -> float | None:
    if len(latencies) < 3:
        return None
    return 1 - latencies.min() / latencies.head(2 * len(latencies) // 3).min()
