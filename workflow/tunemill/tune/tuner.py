"""The loop that tunes a batch: build a round of candidates on every core, then time them one by
one on a quiet machine; at the end, hold each task's final."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tunemill.config.tuning import TuningConfig
from tunemill.database.history import StopReason, Trial
from tunemill.tune.budget import Budget
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.search import TaskSearch
from tunemill.tune.variant import Candidate
from tunemill.tune.worker_pool import WorkerPool
from tunemill.tune.workers import CandidateError

_CANDIDATES_PER_BUILDER = 6
_CANDIDATES_PER_TASK = 4
_UNSCHEDULED_SLOWDOWN = 10
_PROGRESS_SECONDS = 10


class _Attempt(NamedTuple):
    search: TaskSearch
    candidate: Candidate
    kernel: Future[BuiltKernel]


class Tuner:
    def __init__(
        self,
        searches: Sequence[TaskSearch],
        budget: Budget,
        workers: WorkerPool,
        settings: TuningConfig,
        builders: int,
        started: float,
    ) -> None:
        self._searches = searches
        self._budget = budget
        self._workers = workers
        self._settings = settings
        self._builders = builders
        self._references: dict[TaskSearch, Future[None]] = {}
        self._rebuilt: dict[str, Future[BuiltKernel]] = {}
        self._lap_started = self._reported_at = started

    def search(self) -> list[StopReason]:
        """Spend the budget. Returns why each search ended."""
        self._charge(self._searches)
        while attempts := self._build_round():
            if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
                self.report_progress()
            for attempt in attempts:
                self._try(attempt)
        return self._budget.stops()

    def retime_best(self, search: TaskSearch) -> dict[str, float]:
        """Check the best trials again and time them in rotation: the fastest of many noisy
        timings is mostly the luckiest. Returns each one's latency, by id."""
        standing = search.journal.history.best_search()
        if standing is not None and search.is_confirmed():
            return standing.finalists
        finalists = search.finalists()
        if not finalists:
            return {}
        self._prepare(search, finalists)
        self._workers.finish_building()
        timeout = self._settings.timeout_seconds
        kernels = {}
        for trial in finalists:
            try:
                self._references[search].result()
                kernel = self._kernel(search, trial)
                self._workers.time(timeout, "check", kernel)
                kernels[trial.id] = kernel
            except CandidateError as error:
                search.failure = f"its best schedules failed a second check: {error.message}"
                if error.status == "wrong":
                    search.rejected.append(trial.id)
        latencies = self._rotate(search, kernels) if kernels else {}
        self._charge([search])
        return latencies

    def report_progress(self) -> None:
        self._reported_at = time.monotonic()
        models = sorted({model for search in self._searches for model in search.calls})
        for model in models:
            searches = [each for each in self._searches if model in each.calls]
            tried = [each for each in searches if each.best]
            if not tried:
                continue
            trials = sum(len(each.trials) for each in searches)
            seconds = sum(each.seconds / len(each.calls) for each in searches)
            best_ms = sum(each.latency_us * each.calls[model] for each in tried) / 1e3
            print(
                f"tuning {model}: {trials} trials in {seconds:.0f} s; "
                f"best so far {best_ms:.4g} ms in {len(tried)} tasks",
                file=sys.stderr,
                flush=True,
            )

    def _build_round(self) -> list[_Attempt]:
        attempts: list[_Attempt] = []
        most_in_flight = max(self._builders, _CANDIDATES_PER_TASK)
        while len(attempts) < self._builders * _CANDIDATES_PER_BUILDER:
            search = self._budget.next_search(most_in_flight)
            if search is None:
                break
            candidate = self._propose(search)
            if candidate is not None:
                self._prepare(search, [search.yardstick] if search.yardstick else [])
                attempts.append(_Attempt(search, candidate, self._build(search, candidate)))
            self._charge([search])
        self._workers.finish_building()
        self._charge([attempt.search for attempt in attempts])
        return attempts

    def _propose(self, search: TaskSearch) -> Candidate | None:
        try:
            return search.propose()
        except Exception as error:  # one task's fault must not cost the batch's other models
            reason = CandidateError("fail_build", f"{type(error).__name__}: {error}").message
            search.failure = f"no candidate could be made: {reason}"
            return None

    def _build(self, search: TaskSearch, candidate: Candidate) -> Future[BuiltKernel]:
        if candidate.error is not None:
            refused: Future[BuiltKernel] = Future()
            refused.set_exception(CandidateError("fail_build", candidate.error))
            return refused
        timeout = self._budget.timeout(search, self._settings.timeout_seconds)
        variant = candidate.variant.name
        return self._workers.build(timeout, search.task.id, variant, candidate.trace())

    def _prepare(self, search: TaskSearch, trials: Sequence[Trial]) -> None:
        """Start the task's reference run, and the builds of trials that an earlier job made."""
        timeout = self._settings.timeout_seconds
        if search not in self._references:
            patience = timeout * _UNSCHEDULED_SLOWDOWN
            if not search.trials:
                patience = self._budget.timeout(search, patience)
            self._references[search] = self._workers.run_reference(patience, search.task.id)
        for trial in trials:
            if trial.id not in search.kernels and trial.id not in self._rebuilt:
                arguments = (search.task.id, trial.variant, search.trace(trial))
                self._rebuilt[trial.id] = self._workers.build(timeout, *arguments)

    def _kernel(self, search: TaskSearch, trial: Trial) -> BuiltKernel:
        return search.kernels.get(trial.id) or self._rebuilt[trial.id].result()

    def _try(self, attempt: _Attempt) -> None:
        search, candidate, built = attempt
        yardstick, best = search.yardstick, search.best
        try:
            self._references[search].result()
            beside = self._kernel(search, yardstick) if yardstick else None
        except CandidateError as error:
            if not self._was_cut_short(search, error, _UNSCHEDULED_SLOWDOWN):
                search.failure = f"the kernel to compare with did not run: {error.message}"
            search.abandon(candidate)
            return
        to_beat = search.latency_us if best else None
        if to_beat and yardstick and yardstick.steady_us:
            to_beat /= yardstick.steady_us
        try:
            kernel = built.result()
            timeout = self._budget.timeout(search, self._settings.timeout_seconds)
            timing = self._workers.time(timeout, "measure", kernel, beside, to_beat)
        except CandidateError as error:
            self._charge([search])
            if self._was_cut_short(search, error):
                search.abandon(candidate)
            else:
                search.add_error(candidate, error)
        else:
            self._charge([search])
            search.add_timing(candidate, kernel, timing, yardstick)

    def _was_cut_short(self, search: TaskSearch, error: CandidateError, patience: int = 1) -> bool:
        """A step that `minutes` ended before its own time limit says nothing of the kernel."""
        if error.waited is None or error.waited >= self._settings.timeout_seconds * patience:
            return False
        self._budget.run_out_of_time(search)
        return True

    def _rotate(self, search: TaskSearch, kernels: dict[str, BuiltKernel]) -> dict[str, float]:
        rounds = self._budget.final_rounds(search, len(kernels))
        timeout = self._settings.timeout_seconds * rounds * len(kernels)
        try:
            samples = np.array(self._workers.time(timeout, "rotate", [*kernels.values()], rounds))
        except CandidateError as error:
            search.failure = f"its best schedules failed when timed again: {error.message}"
            return {}
        # Each sample is taken relative to its round, which cancels what slowed the whole round.
        pace = np.exp(np.log(samples).mean(axis=0))
        latencies = np.median(samples / pace, axis=1) * np.median(pace)
        return dict(zip(kernels, latencies.tolist(), strict=True))

    def _charge(self, searches: Sequence[TaskSearch]) -> None:
        """Share the time since the last charge, so that every second is some task's."""
        if not searches:
            return
        now = time.monotonic() - self._workers.seconds_waited
        seconds, self._lap_started = now - self._lap_started, now
        for search in searches:
            search.charge(seconds / len(searches))
