"""Runs the parts in turn, each within its budget, and all within the time limit."""

import contextlib
import platform
import signal
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from . import Failure, Unavailable
from .check import Check, Part
from .nvml import Gpu
from .preparation import Preparation
from .report import Report
from .workload import Workload

# This leaves half a minute of ten for unpacking the bundle and for cleaning up.
DEFAULT_TIME_LIMIT = 570
# The budget for writing the model and importing PyTorch, under the default time limit.
PREPARATION_SECONDS = 180


def next_part(waiting: dict[str, Part], is_prepared: bool) -> str:
    """Returns the first part that can start now, or else the first of all."""
    startable = (name for name, part in waiting.items() if is_prepared or not part.waits_for_preparation)
    return next(startable, next(iter(waiting)))


def run_part(part: Part, check: Check) -> None:
    """Runs one part, and gives it its status. Whatever goes wrong in it, the other parts can still run."""
    result = check.result
    started = time.monotonic()
    result.status = "running"
    check.report.save()
    check.report.say(f"\n== {check.name}")
    try:
        part.run(check)
    except Unavailable as reason:
        check.omit(str(reason))
    except Failure as failure:
        check.fail(str(failure))
    except KeyboardInterrupt:
        check.fail("the run was interrupted")
        raise
    except Exception as error:
        check.fail(f"{error!r}\n{traceback.format_exc()}")
    finally:
        for process in check.processes:
            process.kill()
        result.seconds = round(time.monotonic() - started, 1)
        result.status = "failed" if result.failures else "incomplete" if result.omissions else "passed"
        check.report.save()
    check.report.say(f"({result.status}, {result.seconds:.0f} s)")


def run_parts(parts: dict[str, Part], workload: Workload, output: Path, time_limit: float) -> bool:
    """Tells whether every part ran without a failure."""
    started = time.monotonic()
    end = started + time_limit
    stretch = max(time_limit / DEFAULT_TIME_LIMIT, 1)
    gpu = Gpu()
    report = Report(output, list(parts))
    report.setup = {
        "gpu": gpu.name,
        "driver": gpu.driver_version,
        "system": platform.platform(),
        "python": platform.python_version(),
        "workload": asdict(workload),
    }
    report.say(f"{gpu.name}, driver {gpu.driver_version}; {workload.name}; results go to {report.folder}")
    # These signals then end the run as Ctrl-C does: with its summary, and with no process or weights left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpu-check-")))
        preparation = Preparation(scratch, min(started + stretch * PREPARATION_SECONDS, end))
        cleanup.callback(preparation.close)
        if any(part.uses_model for part in parts.values()):
            preparation.start_job(workload)
        for part in parts.values():
            if part.uses_peer:
                preparation.start_peer(gpu.uuid, report.commands_log)

        waiting = dict(parts)
        while waiting:
            name = next_part(waiting, preparation.is_done())
            part = waiting.pop(name)
            if part.waits_for_preparation:
                preparation.wait()
            if time.monotonic() >= end:
                report.say(f"\nThe {time_limit:g} s are spent. Run the rest with --parts {' '.join([name, *waiting])}")
                break
            deadline = min(time.monotonic() + stretch * part.seconds, end)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                run_part(part, Check(name, workload, gpu, preparation, report, Path(folder), deadline))
    return report.finish()
