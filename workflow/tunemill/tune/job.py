"""What the searches of one tuning job share, and which strategy each of them gets."""

from functools import cached_property
from typing import get_args

import numpy as np
from tvm.s_tir import meta_schedule as ms

from tunemill.config.tuning import MetaScheduleStrategy, TuningConfig
from tunemill.database.database import Database
from tunemill.support.records import digest
from tunemill.targets.target import Target
from tunemill.tune.space import Space, WarmStart
from tunemill.tune.strategies import Strategy
from tunemill.tune.strategies.guided import GuidedSearch
from tunemill.tune.strategies.metaschedule import MetaScheduleSearch
from tunemill.tune.strategies.user import UserStrategy, load_strategy

# With TVM's default of 100, a search of minutes would never train its cost model.
_WARM_UP_TRIALS = 32


class TuningJob:
    def __init__(
        self, target: Target, settings: TuningConfig, database: Database, cores: int
    ) -> None:
        self.target = target
        self.settings = settings
        self.database = database
        self.cores = cores
        self.warm_start = WarmStart(database.contents.histories.values())
        self.user_class = load_strategy(*own) if (own := settings.user_strategy) else None

    def strategy(self, space: Space) -> Strategy:
        name: str = self.settings.strategy
        if not space.has_choices:
            return GuidedSearch(space)  # which proposes nothing
        if name not in get_args(MetaScheduleStrategy):
            if space.task.has_design_space:
                own = self.user_class
                return UserStrategy(own, space) if own else GuidedSearch(space)
            name = "evolutionary"  # TVM's own spaces have no knobs to choose from
        cost_model = self.cost_model if name == "evolutionary" else None
        return MetaScheduleSearch(name, space, cost_model, self.database, self.cores)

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
        """A seed in the range that TVM accepts. It does not depend on the job's other tasks."""
        return int(digest(repr((self.settings.seed, *purpose)).encode()), 16) % (2**31 - 2) + 1
