"""The MetaSchedule objects behind one search: its context, strategy and cost model."""

from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.logging import get_logger, get_logging_func

from tunemill.backends import spaces
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.history import digest
from tunemill.kernels.tasks import Task
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

# TVM's defaults, 512 and 100, suit hours of search. With minutes, one generation per task would
# take the whole budget, and the model would never be trained.
_POPULATION = 64
_WARM_UP_TRIALS = 32


def design_space_of(task: Task, variant: str, target: Target) -> Any | None:
    """Our design space, or None where TVM's own rules apply."""
    return spaces.design_space(task, variant, target) if task.has_design_space else None


class Shared:
    """What all the searches of one job have in common."""

    def __init__(
        self, target: Target, settings: TuningConfig, database: Database, cores: int
    ) -> None:
        self.target = target
        self.tvm_target = tvm_target(target)
        self.settings = settings
        self.database = database
        self.cores = cores

    @cached_property
    def cost_model(self) -> ms.CostModel:
        # Until it is trained, the model draws its scores from NumPy's global generator.
        np.random.seed(self.seed("cost model"))
        return ms.cost_model.XGBModel(
            num_warmup_samples=_WARM_UP_TRIALS,
            adaptive_training=self.settings.adaptive_training,
            num_tuning_cores=self.cores,
        )

    def seed(self, *purpose: object) -> int:
        """A seed in the range that TVM accepts, whatever other tasks share the job."""
        return int(digest(repr((self.settings.seed, *purpose)).encode()), 16) % (2**31 - 2) + 1

    def context(
        self,
        workload: tvm.IRModule,
        generator: ms.SpaceGenerator,
        strategy: ms.SearchStrategy,
        seed: int,
        threads: int,
    ) -> ms.TuneContext:
        """TVM 0.27's Python constructor loads every target's intrinsics; see `intrinsics`."""
        log = get_logging_func(get_logger(__name__))
        arguments = (workload, self.tvm_target, generator, strategy, "main", threads, seed, log)
        context = _ffi_api.TuneContext(*arguments)
        _ffi_api.TuneContextInitialize(context)
        return context


def tvm_strategy(name: str) -> ms.SearchStrategy:
    if name == "evolutionary":
        return ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=_POPULATION // 8, genetic_num_iters=2
        )
    return ms.SearchStrategy.create(name)
