"""Runs a command so that no wait for it passes a deadline, and so that it can be ended with all of its children."""

import contextlib
import json
import os
import queue
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import Failure

# How often `finish` calls its watcher.
WATCH_SECONDS = 0.05
# How long killed processes get to exit. One that is stuck inside the driver may never do so.
KILL_SECONDS = 5
# How many of a failed command's last characters its error shows.
SHOWN_CHARACTERS = 2000


class Process:
    """A command in a session of its own. Its standard error goes straight to the end of the file `log`.

    Deadlines are values of `time.monotonic()`.
    """

    def __init__(self, command: Sequence[object], folder: Path, environment: Mapping[str, str], log: Path) -> None:
        words = [str(word) for word in command]
        self.name = shlex.join([Path(words[0]).name, *words[1:]])
        # The moment, by `time.perf_counter()`, at which the line that was last read had arrived.
        self.last_line_time = 0.0
        self._log = log
        with log.open("ab", buffering=0) as errors:
            errors.write(f"$ {self.name}\n".encode())
            self._log_offset = errors.tell()
            self._child = subprocess.Popen(
                words,
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        # Threads do the reading and the writing, since either blocks for as long as the command hangs.
        # In both queues, None stands for the end of the stream.
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._output: queue.SimpleQueue[tuple[bytes, float] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_input, daemon=True).start()
        threading.Thread(target=self._read_output, daemon=True).start()

    def _write_input(self) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError), self._child.stdin as pipe:
            while (line := self._input.get()) is not None:
                pipe.write(line)
                pipe.flush()

    def _read_output(self) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe:
            for line in pipe:
                self._output.put((line, time.perf_counter()))
        self._output.put(None)

    def take_errors(self) -> str:
        """Returns what the log has gained since the last call. Commands that run beside this one add to it too."""
        with self._log.open("rb") as file:
            file.seek(self._log_offset)
            text = file.read()
        self._log_offset += len(text)
        return text.decode(errors="replace")

    def _failure(self, what: str, output: str = "") -> Failure:
        shown = output[-SHOWN_CHARACTERS:] + self.take_errors()[-SHOWN_CHARACTERS:]
        return Failure(f"{what}: {self.name}\n{shown}".strip())

    def has_output(self) -> bool:
        """Tells whether `receive` would return or fail at once."""
        return not self._output.empty()

    def send(self, request: object) -> None:
        self._input.put(json.dumps(request).encode() + b"\n")

    def receive(self, deadline: float) -> Any:
        """Returns the next line of output, which must be JSON."""
        try:
            item = self._output.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise self._failure("out of time") from None
        if item is None:
            raise self._failure("ended without an answer")
        line, self.last_line_time = item
        return json.loads(line)

    def finish(self, deadline: float, watch: Callable[[], None] = lambda: None, must_succeed: bool = True) -> str:
        """Closes the command's input, and returns its remaining output. It calls `watch` often while it waits."""
        self._input.put(None)
        output = ""
        while True:
            if time.monotonic() > deadline:
                raise self._failure("out of time", output)
            try:
                item = self._output.get(timeout=WATCH_SECONDS)
            except queue.Empty:
                watch()
                continue
            if item is None:
                break
            output += item[0].decode(errors="replace")
        try:
            code = self._child.wait(max(deadline - time.monotonic(), WATCH_SECONDS))
        except subprocess.TimeoutExpired:
            raise self._failure("out of time", output) from None
        if code != 0 and must_succeed:
            raise self._failure(f"exit code {code}", output)
        return output

    @property
    def exit_code(self) -> int | None:
        return self._child.returncode

    def descendants(self) -> list[int]:
        """Returns the other live processes of the command's session. fthost's workers leave its group, but not that."""
        found = []
        for entry in os.listdir("/proc"):
            if entry.isdigit() and int(entry) != self._child.pid:
                with contextlib.suppress(OSError, ValueError):
                    stat = Path("/proc", entry, "stat").read_bytes()
                    state, _parent, _group, session = stat.rpartition(b")")[2].split()[:4]
                    if int(session) == self._child.pid and state != b"Z":
                        found.append(int(entry))
        return found

    def kill(self) -> None:
        """Ends the command and its descendants, and waits until they have given their memory back."""
        self._input.put(None)
        deadline = time.monotonic() + KILL_SECONDS
        while time.monotonic() < deadline:
            descendants = self.descendants()
            if self._child.poll() is not None and not descendants:
                return
            self._child.kill()
            for pid in descendants:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(WATCH_SECONDS)
