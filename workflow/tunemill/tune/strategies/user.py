"""The user's own strategy, `path:FILE,class:NAME`. Any fault in it stops the job with one line."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunemill.config.base import suggest
from tunemill.config.user_code import load_class
from tunemill.errors import TunemillError
from tunemill.support.text import one_line
from tunemill.tune.space import Choice, Space


class StrategyError(TunemillError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"tuning.strategy: {one_line(problem)}")


def load_strategy(file: Path, name: str) -> type:
    with _reporting_errors(f"importing {file}"):
        loaded = load_class(file, name)
    for method in ("propose(self)", "observe(self, choice, latency_us)"):
        if not callable(getattr(loaded, method.partition("(")[0], None)):
            raise StrategyError(f"{name} in {file} lacks a method; add `def {method}`")
    return loaded


class UserStrategy:
    def __init__(self, user_class: type, space: Space) -> None:
        self._name = user_class.__name__
        self._space = space
        with _reporting_errors(f"{self._name}(space)"):
            self._strategy = user_class(space)

    def propose(self) -> Choice | None:
        with _reporting_errors(f"{self._name}.propose()"):
            proposal = self._strategy.propose()
            return None if proposal is None else self._checked(proposal)

    def observe(self, proposal: Choice, latency_us: float | None) -> None:
        with _reporting_errors(f"{self._name}.observe()"):
            self._strategy.observe(dict(proposal), latency_us)

    def _checked(self, proposal: Any) -> Choice:
        space = self._space
        bad = f"{self._name} proposed {one_line(repr(proposal), 100)} for {space.task.name}"
        if not isinstance(proposal, Mapping):
            raise TunemillError(f"{bad}; return a dict of knobs and their values, or None")
        for knob, value in proposal.items():
            if knob not in space.knobs:
                raise TunemillError(
                    f"{bad}; {knob!r} is no knob; {suggest(str(knob), space.knobs)}"
                )
            if value not in space.knobs[knob]:
                raise TunemillError(f"{bad}; give {knob} one of {space.knobs[knob]}")
        return space.choice_at(space.indices(space.default | dict(proposal)))


@contextmanager
def _reporting_errors(action: str) -> Iterator[None]:
    try:
        yield
    except TunemillError as error:
        raise StrategyError(str(error)) from None
    except (Exception, SystemExit) as error:
        # The first two frames are this function's and its caller's.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
        raise StrategyError(
            f"{action} raised {type(error).__name__} ({one_line(str(error), 150)}){place}; "
            "mend it and run again, and tuning resumes where it stopped"
        ) from error
