"""What tuning cost, what it gained, and where more of it would help."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from tunemill.kernels.variant import Variant
from tunemill.report.findings import Finding
from tunemill.report.inputs import ReportInputs, Trial

# A kernel is worth more trials if it takes this much of its model's time and is below this much
# of the machine's peak.
NOTABLE_SHARE = 0.03
NEAR_PEAK = 0.8


@dataclass(frozen=True)
class Cost:
    trials: int
    seconds: float
    """Spent in trials. A task that several models use is split between them."""
    payback: int | None
    """After this many inferences the time saved over the best peer equals that."""


@dataclass(frozen=True)
class Opportunity:
    finding: Finding
    kernel: str
    share_of_time: float
    share_of_peak: float | None
    trials: int
    recent_gain: float | None
    """By how much the last third of its trials lowered its best time."""


class Effort:
    def __init__(self, run: ReportInputs, trials: list[Trial]) -> None:
        self._exhausted = run.exhausted
        self._trials: dict[tuple[str, str], list[Trial]] = defaultdict(list)
        for trial in sorted(
            trials if run.uses_database else (), key=lambda trial: trial.measured_at
        ):
            self._trials[trial.target, trial.task].append(trial)
        uses = {(s.model, s.target, task) for s in run.subjects for task in s.tasks}
        self._users = Counter((target, task) for _, target, task in uses)

    def cost(self, finding: Finding) -> Cost:
        trials = self._of_model(finding)
        seconds = sum(self._charge(trial) for trial in trials)
        payback = None
        if trials and finding.verdict == "faster" and finding.best_peer:
            saved_ms = finding.medians[finding.best_peer.runner] - finding.medians["tvm"]
            payback = math.ceil(seconds * 1000 / saved_ms)
        return Cost(len(trials), seconds, payback)

    def curve(self, finding: Finding) -> list[tuple[float, float]]:
        """(Seconds of tuning, the tuned tasks' best times in ms, weighted by their calls).

        Until a task's turn comes, it counts with the first time measured for it.
        """
        calls: Counter[str] = Counter()
        for kernel in finding.kernels:
            calls[kernel.task] += kernel.calls
        trials = self._of_model(finding)
        best = {t.task: t.latency_us for t in reversed(trials) if t.latency_us is not None}
        total_us = sum(calls[task] * latency for task, latency in best.items())
        if not total_us:
            return []
        seconds = 0.0
        points = [(seconds, total_us / 1000)]
        for trial in trials:
            seconds += self._charge(trial)
            if trial.latency_us is not None and trial.latency_us < best[trial.task]:
                total_us -= calls[trial.task] * (best[trial.task] - trial.latency_us)
                best[trial.task] = trial.latency_us
                points.append((seconds, total_us / 1000))
        return [*points, (seconds, total_us / 1000)]

    def opportunities(self, finding: Finding) -> list[Opportunity]:
        found = []
        for kernel in finding.kernels:
            key = (finding.subject.target, kernel.task)
            share, of_peak = finding.share_of_time(kernel), finding.share_of_peak(kernel)
            if Variant.named(kernel.variant).can_beat_peak:
                of_peak = None  # its share counts the operations that it saves
            if key in self._exhausted or share < NOTABLE_SHARE or (of_peak or 0) >= NEAR_PEAK:
                continue
            trials = self._trials.get(key, [])
            gain = _recent_gain(trials)
            found.append(Opportunity(finding, kernel.name, share, of_peak, len(trials), gain))
        return found

    def _of_model(self, finding: Finding) -> list[Trial]:
        keys = [(finding.subject.target, task) for task in dict.fromkeys(finding.subject.tasks)]
        trials = [trial for key in keys for trial in self._trials.get(key, [])]
        return sorted(trials, key=lambda trial: trial.measured_at)

    def _charge(self, trial: Trial) -> float:
        return trial.seconds / self._users[trial.target, trial.task]


def _recent_gain(trials: list[Trial]) -> float | None:
    latencies = [trial.latency_us for trial in trials if trial.latency_us]
    if len(latencies) < 3:
        return None
    return 1 - min(latencies) / min(latencies[: 2 * len(latencies) // 3])
