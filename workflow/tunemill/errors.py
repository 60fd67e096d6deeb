"""The errors that users see, and the statuses that rows carry."""

from collections.abc import Iterator
from typing import Literal

Status = Literal[
    "pass",
    "fail_load",
    "fail_export",
    "fail_import",
    "fail_tune",
    "fail_build",
    "fail_run",
    "fail_accuracy",
    "unchecked",
    "timeout",
    "skipped",
]


class TunemillError(Exception):
    """A fault that the user can mend. The message is one line: the cause, then the fix."""


class ModelError(TunemillError):
    """One model cannot go on. It becomes that model's row, and the other models finish."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status

    def __reduce__(self) -> tuple[type, tuple[Status, str]]:
        """So that a child process can send it to its parent."""
        return ModelError, (self.status, str(self))


class AccuracyWarning(UserWarning):
    """The bundle that is being loaded has not passed the accuracy gate."""


class NetworkError(TunemillError):
    """A download failed for a reason that may pass. It is a fault of the machine, and no row."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then the one that it was raised from or during, and so on."""
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__
