"""Ends the experiment as the interpreter would end a process, which componentize-py leaves undone."""

import atexit
import contextlib
import gc
import io
import os
import sys
import traceback
import weakref

from wit_world.imports.exit import exit_with_code

ABORTED = 134


def prepare() -> None:
    # An experiment that is stopped from outside gets no chance to flush.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # The C library's own would lose the code, and trap.
    vars(os).update(_exit=leave, abort=abort)
    # The first finalizer registers the exit hook that drops all handles. Being first, it runs after the script's.
    weakref.finalize(sys, lambda: None)


def explain(error: BaseException) -> int:
    """Reports what ended the script, and returns the exit code."""
    if not isinstance(error, SystemExit):
        frames = error.__traceback__
        while frames and is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    elif error.code is None or isinstance(error.code, int):
        return error.code or 0
    else:
        print(error.code, file=sys.stderr)
    return 1


def finish(code: int) -> None:
    atexit._run_exitfuncs()
    # Before the collector, which may close a file ahead of the buffer that wraps it.
    flush_files()
    sys.modules.pop("__main__", None)
    gc.collect()
    flush_files()
    leave(code)


def flush_files() -> None:
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def leave(code: int) -> None:
    exit_with_code(code % 256)


def abort() -> None:
    print("Aborted (most recent call last):", file=sys.stderr)
    traceback.print_list([frame for frame in traceback.extract_stack() if not is_ours(frame.filename)])
    leave(ABORTED)


def is_ours(path: str) -> bool:
    return os.path.dirname(path) == os.path.dirname(__file__)
