"""The errors that users see, and the statuses that rows carry."""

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


class AccuracyWarning(UserWarning):
    """The bundle that is being loaded has not passed the accuracy gate."""
