"""Whole training runs, and the budget that they share."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from wit_world.imports import budget as host_budget
from wit_world.imports import runs as host

from . import arguments
from .config import Config, from_command_line
from .errors import call, invalid
from .handle import Handle


@dataclass(frozen=True)
class Report:
    """What a finished run did. `details` is all that `fthost train --json` prints."""

    steps: int
    train_loss: float | None
    eval_loss: float | None
    planned_bytes: int
    peak_bytes: int
    output_dir: str
    details: dict[str, Any] = field(repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the run's result, such as `eval_accuracy` and `predict_rouge-l`."""
        return dict(self.details.get("metrics", {}))


@dataclass(frozen=True)
class Plan:
    """What a run would need. `details` is all that `fthost plan --json` prints."""

    fits: bool
    planned_bytes: int
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Usage:
    """The budget on the fullest device. `details["devices"]` has the same for each."""

    limit_bytes: int
    held_bytes: int
    peak_bytes: int
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class LogEntry:
    """It has either `loss` or `eval_loss`. `details` is the whole entry."""

    step: int
    loss: float | None
    eval_loss: float | None
    details: dict[str, Any] = field(repr=False)


def run_exp(args: Config | None = None, callbacks: Sequence[object] | None = None) -> Report:
    """Trains to the end. On return, nothing of the run is left on any device.

    As in LLaMA-Factory, without `args` the command line gives them: `CONFIG [key=value ...]`.
    """
    if callbacks:
        raise invalid(
            "callbacks are not supported, since training runs outside the experiment; to watch or stop a run, use "
            "`with Run.start(config) as run: for entry in run: ...`, and to change its steps, use a Trainer",
            reason="unsupported",
        )
    config = from_command_line(sys.argv[1:]) if args is None else args
    return _report(call(host.run_exp, arguments.json_object("config", config)))


def plan(config: Config) -> Plan:
    """Says what `run_exp` would need, without reading weights."""
    found = call(host.plan, arguments.json_object("config", config))
    return Plan(found.fits, found.planned_bytes, json.loads(found.details))


def budget() -> Usage:
    """The experiment's memory budget, and how much of it open runs and trainers hold."""
    usage = host_budget.current()
    return Usage(usage.limit_bytes, usage.held_bytes, usage.peak_bytes, json.loads(usage.details))


class Run(Handle[host.Run]):
    """A run that proceeds while the experiment watches. Iterating gives its log entries. Closing cancels it."""

    @classmethod
    def start(cls, config: Config) -> Self:
        """Takes the leanest plan, to leave room for other runs, unless the config has a `memory_budget`."""
        return cls(call(host.Run.start, arguments.json_object("config", config)))

    def next_log(self) -> LogEntry | None:
        """Waits for the next log entry. None once the run has ended; `wait` then says how."""
        if (text := self._live.next_log()) is None:
            return None
        entry = json.loads(text)
        return LogEntry(entry["step"], entry.get("loss"), entry.get("eval_loss"), entry)

    def __iter__(self) -> Iterator[LogEntry]:
        return iter(self.next_log, None)

    def stop(self) -> None:
        """Asks the run to save and end after its current step."""
        self._live.stop()

    def wait(self) -> Report:
        """Waits for the end, with the same guarantee as `run_exp`."""
        return _report(call(self._live.wait))


def wait_any(runs: Iterable[Run]) -> int | None:
    """Waits until one of `runs` has a log entry or has ended, and returns its index. None if there are no runs."""
    runs = arguments.items("runs", runs)
    for index, run in enumerate(runs):
        if not isinstance(run, Run):
            raise arguments.unexpected(f"runs[{index}]", run, "a Run", index)
        if run.closed:
            raise invalid(f"runs[{index}] is closed; leave it out of the list", index, reason="closed")
    return host.wait_any([run._live for run in runs])


def _report(report: host.Report) -> Report:
    return Report(**vars(report) | {"details": json.loads(report.details)})
