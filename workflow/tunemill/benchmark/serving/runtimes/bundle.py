"""One loaded bundle, which every caller calls with its share of the threads."""

import functools
import warnings
from pathlib import Path

import tunemill
from tunemill.benchmark.serving.deployment import Bind, Concurrency


def load(concurrency: Concurrency, folder: Path) -> Bind:
    # The benchmark has checked the bundle, and records that in it when it ends.
    warnings.simplefilter("ignore", tunemill.AccuracyWarning)
    model = tunemill.load(folder, threads=concurrency.threads_per_call)
    return lambda inputs: functools.partial(model.run, inputs)
