"""The tuning loop: build a round of candidates on every core, then time them one by one on a quiet
machine. When the budget is spent, time each task's best trials again, in the running model, to
pick its winner."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from tunemill.database.history import Trial
from tunemill.kernels.tasks import Alternative, PlacedCall
from tunemill.support.text import one_line
from tunemill.tune.alternatives import build_best_known, time_alternatives
from tunemill.tune.budget import Budget
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.job import TuningJob
from tunemill.tune.plan import Batch
from tunemill.tune.search import TaskSearch
from tunemill.tune.strategies.user import StrategyError
from tunemill.tune.variant import Candidate
from tunemill.tune.worker_pool import WorkerPool
from tunemill.tune.workers import CandidateError, DeviceLostError

_CANDIDATES_PER_BUILDER = 6
_CANDIDATES_PER_TASK = 4
# The unscheduled kernel, which gives the reference outputs, may take this many time limits.
_REFERENCE_TIMEOUTS = 10
_PROGRESS_SECONDS = 10

_log = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        job: TuningJob,
        budget: Budget,
        workers: WorkerPool,
        started: float,
        after_trial: Callable[[], None] | None = None,
    ) -> None:
        self._job = job
        self._budget = budget
        self._workers = workers
        self._after_trial = after_trial
        self._builders = job.cores
        self._timeout = job.settings.timeout_seconds
        self._references: dict[TaskSearch, Future[None]] = {}
        self._kernels: dict[Candidate | str, Future[BuiltKernel]] = {}
        """By candidate, and by trial id."""
        self._charged_at = self._reported_at = started

    def run(self, batch: Batch) -> None:
        models = [*batch.calls.values()]
        self._charge(self._budget.searches)
        while candidates := self._build_round():
            if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
                self._report_progress()
            for candidate, search in candidates.items():
                try:
                    self._measure(search, candidate)
                finally:
                    self._announce_trial()
        stops = self._budget.stops()
        confirmed = {search: search.journal.history.confirmed_finalists() for search in stops}
        finalists = {
            search: self._checked_finalists(search) for search in stops if not confirmed[search]
        }
        confirmed |= self._rotate_in_models(
            models, {s: each for s, (each, _) in finalists.items() if each}
        )
        for search, (kernels, _) in finalists.items():
            if kernels and not confirmed[search]:
                confirmed[search] = self._rotate(search, kernels)
                self._charge([search])
        ratios = self._time_alternatives(batch, confirmed)
        for search, stop in stops.items():
            _, rejected = finalists.get(search, ({}, []))
            own = {each.key: ratios[each] for each in ratios if search.task.id in each.tasks}
            search.finish(stop or "minutes", confirmed[search], rejected, own)
            search.journal.write_result()
            self._announce_trial()
        self._report_progress()

    def _announce_trial(self) -> None:
        if self._after_trial:
            started = time.monotonic()
            self._after_trial()
            self._charged_at += time.monotonic() - started

    def _build_round(self) -> dict[Candidate, TaskSearch]:
        self._budget.check_peak()
        candidates: dict[Candidate, TaskSearch] = {}
        while len(candidates) < self._builders * _CANDIDATES_PER_BUILDER:
            search = self._budget.next_search(max(self._builders, _CANDIDATES_PER_TASK))
            if search is None:
                break
            if candidate := self._propose(search):
                candidates[candidate] = search
                self._prepare(search, [search.baseline] if search.baseline else [])
                if candidate.schedule is not None:
                    self._kernels[candidate] = self._build(search, candidate)
            self._charge([search])
        self._workers.finish_building()
        self._charge(list(candidates.values()))
        return candidates

    def _propose(self, search: TaskSearch) -> Candidate | None:
        try:
            return search.propose()
        except StrategyError:
            raise
        except Exception as error:  # one task's fault must not fail the batch's other models
            reason = one_line(f"{type(error).__name__}: {error}", 300)
            search.failure = f"no candidate could be made: {reason}"
            return None

    def _build(self, search: TaskSearch, candidate: Candidate) -> Future[BuiltKernel]:
        timeout = self._budget.timeout(search, self._timeout)
        trace = candidate.variant.space.trace_json(candidate.schedule)
        return self._workers.build(timeout, search.task.id, candidate.variant.name, trace)

    def _prepare(self, search: TaskSearch, trials: Sequence[Trial]) -> None:
        """Start the task's reference run, and the builds of trials that an earlier job made."""
        if search not in self._references:
            timeout = self._timeout * _REFERENCE_TIMEOUTS
            if not search.trials:
                timeout = self._budget.timeout(search, timeout)
            self._references[search] = self._workers.run_reference(timeout, search.task.id)
        for trial in trials:
            self._kernel_of(search, trial)

    def _kernel_of(self, search: TaskSearch, trial: Trial) -> Future[BuiltKernel]:
        if trial.id not in self._kernels:
            arguments = (search.task.id, trial.variant, search.journal.trace(trial))
            self._kernels[trial.id] = self._workers.build(self._timeout, *arguments)
        return self._kernels[trial.id]

    def _measure(self, search: TaskSearch, candidate: Candidate) -> None:
        baseline, built = search.baseline, self._kernels.pop(candidate, None)
        try:
            self._references[search].result()
            beside = self._kernels[baseline.id].result() if baseline else None
        except CandidateError as error:
            if not _was_cut_short(error, self._timeout * _REFERENCE_TIMEOUTS):
                search.failure = f"the kernel to compare with did not run: {error.message}"
            search.abandon(candidate)
            return
        to_beat = search.latency_us if search.best else None
        if to_beat and baseline and baseline.steady_us:
            to_beat /= baseline.steady_us
        try:
            if built is None:
                raise CandidateError("fail_build", str(candidate.error))
            timeout = self._budget.timeout(search, self._timeout)
            timing = self._workers.time(timeout, "measure", built.result(), beside, to_beat)
        except DeviceLostError as error:
            # Without its trial, the next run would propose it again and end the server again.
            search.add_trial(candidate, status="crash", error=error.cause)
            raise
        except CandidateError as error:
            self._charge([search])
            if _was_cut_short(error, self._timeout):
                search.abandon(candidate)
            else:
                search.add_trial(candidate, status=error.status, error=error.message)
        else:
            self._charge([search])
            self._kernels[search.add_timing(candidate, timing).id] = built

    def _checked_finalists(self, search: TaskSearch) -> tuple[dict[str, BuiltKernel], list[str]]:
        """The best trials' kernels by id, to be timed again because the fastest of many noisy
        timings was mostly lucky. Also the ids of those that prove wrong in a second check."""
        finalists = search.finalists()
        if finalists:
            self._prepare(search, finalists)
            self._workers.finish_building()
        kernels, rejected = {}, []
        for trial in finalists:
            try:
                self._references[search].result()
                self._workers.time(self._timeout, "check", self._kernels[trial.id].result())
                kernels[trial.id] = self._kernels[trial.id].result()
            except CandidateError as error:
                search.failure = f"its best schedules failed a second check: {error.message}"
                if error.status == "wrong":
                    rejected.append(trial.id)
        self._charge([search])
        return kernels, rejected

    def _rotate_in_models(
        self,
        models: Sequence[Sequence[PlacedCall]],
        finalists: dict[TaskSearch, dict[str, BuiltKernel]],
    ) -> dict[TaskSearch, dict[str, float]]:
        """Their latencies by id. A task that is left out is then timed alone."""
        called = {call.task for model in models for call in model}
        finalists = {search: each for search, each in finalists.items() if search.task.id in called}
        if not finalists:
            return {}
        kernels = {search.task.id: [*each.values()] for search, each in finalists.items()}
        rounds = max(self._budget.retiming_rounds(s, len(each)) for s, each in finalists.items())
        timeout = self._timeout * rounds * len(finalists)
        try:
            times = self._workers.time(timeout, "rotate_in_models", models, kernels, rounds)
        except CandidateError as error:
            _log.warning(
                "the best schedules failed in the model, so each is timed alone: %s", error
            )
            times = {}
        self._charge([*finalists])
        return {
            search: dict(zip(each, times[search.task.id], strict=True))
            for search, each in finalists.items()
            if search.task.id in times
        }

    def _rotate(self, search: TaskSearch, kernels: dict[str, BuiltKernel]) -> dict[str, float]:
        rounds = self._budget.retiming_rounds(search, len(kernels))
        timeout = self._timeout * rounds * len(kernels)
        try:
            samples = np.array(self._workers.time(timeout, "rotate", [*kernels.values()], rounds))
        except CandidateError as error:
            search.failure = f"its best schedules failed when timed again: {error.message}"
            return {}
        # Each sample is taken relative to its round, which cancels what slowed the whole round.
        pace = np.exp(np.log(samples).mean(axis=0))
        latencies = np.median(samples / pace, axis=1) * np.median(pace)
        return dict(zip(kernels, latencies.tolist(), strict=True))

    def _time_alternatives(
        self, batch: Batch, latencies: dict[TaskSearch, dict[str, float]]
    ) -> dict[Alternative, float]:
        """Each one's time as a multiple of its default calls', with the winners on both sides."""
        involved = {id for each in batch.alternatives for id in each.tasks}
        searches = [search for search in latencies if search.task.id in involved]
        if not searches:
            return {}
        builds = {
            each.task.id: build_best_known(each.task, self._job, self._workers)
            for each in batch.rivals
        }
        for search, own in latencies.items():
            if own:
                winner = search.journal.history.trials[min(own, key=own.__getitem__)]
                if winner.id in self._kernels or search in searches:
                    builds[search.task.id] = self._kernel_of(search, winner)
            elif search in searches and not search.trials and search.own_stop() == "exhausted":
                builds[search.task.id] = build_best_known(search.task, self._job, self._workers)
        rounds = min(self._budget.retiming_rounds(search, 2) for search in searches)
        ratios = time_alternatives(batch, builds, self._workers, rounds, self._timeout)
        self._charge(searches)
        return ratios

    def _charge(self, searches: Sequence[TaskSearch]) -> None:
        """Split the time since the last charge between these tasks, so that none is uncounted."""
        if searches:
            now = time.monotonic() - self._workers.seconds_waited
            for search in searches:
                search.charge((now - self._charged_at) / len(searches))
            self._charged_at = now

    def _report_progress(self) -> None:
        self._reported_at = time.monotonic()
        for model, searches in sorted(self._budget.by_model.items()):
            if tried := [each for each in searches if each.best and not each.is_optional]:
                trials = sum(len(each.trials) for each in searches)
                best_ms = sum(each.latency_us * each.calls[model] for each in tried) / 1e3
                spent = f"{trials} trials in {self._budget.seconds_spent(model):.0f} s"
                best = f"best so far {best_ms:.4g} ms in {len(tried)} tasks"
                print(f"tuning {model}: {spent}; {best}", file=sys.stderr, flush=True)


def _was_cut_short(error: CandidateError, timeout: float) -> bool:
    """Whether `minutes` ended a step before its own time limit, which is no fault of the kernel."""
    return error.waited is not None and error.waited < timeout
