"""One exception for each case of the contract's `error`."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from componentize_py_types import Err
from wit_world.imports import types

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Error(Exception):
    """Why a call failed. If it is caught, the next call starts clean."""

    def __init__(self, message: str, details: dict[str, Any]) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    @property
    def reason(self) -> str:
        """A stable word, such as `diverged`, `disk-full` or `worker-lost`."""
        return str(self.details.get("reason", ""))

    @property
    def index(self) -> int | None:
        """Which item of a batch is wrong."""
        return self.details.get("index")


class InvalidError(Error):
    """A config, dataset, model or argument is wrong."""


class OverBudgetError(Error):
    """The work does not fit in what is left of the budget. `details` is the leanest plan."""

    def __init__(self, needed_bytes: int, available_bytes: int, advice: str, details: dict[str, Any]) -> None:
        needed, available = -(-needed_bytes >> 20), available_bytes >> 20
        super().__init__(f"the leanest plan needs {needed} MiB, and {available} MiB is available. {advice}", details)
        self.needed_bytes = needed_bytes
        self.available_bytes = available_bytes
        self.advice = advice


class DeniedError(Error):
    """The experiment was not granted this path, model or device."""


class CancelledError(Error):
    """Ended from outside. `details["checkpoint"]` is the last checkpoint, if there is one."""


class FailedError(Error):
    """Anything else."""


def invalid(message: str, index: int | None = None, reason: str = "bad-argument") -> InvalidError:
    return InvalidError(message, {"reason": reason, "checkpoint": None, "index": index})


def call(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Calls the host, and raises its error as one of ours."""
    try:
        return function(*arguments)
    except Err as failure:
        error = _convert(failure.value)
    raise error


def _convert(error: types.Error) -> Error:
    details = json.loads(error.value.details)
    match error:
        case types.Error_OverBudget(shortfall):
            return OverBudgetError(shortfall.needed_bytes, shortfall.available_bytes, shortfall.advice, details)
        case types.Error_Invalid(problem):
            return InvalidError(problem.message, details)
        case types.Error_Denied(problem):
            return DeniedError(problem.message, details)
        case types.Error_Cancelled(problem):
            return CancelledError(problem.message, details)
        case types.Error_Failed(problem):
            return FailedError(problem.message, details)
