"""Writes each result as it arrives: to the terminal, to `log.txt` and to `report.json`."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from . import MIB, Failure

# A reader of report.json can count on its keys while this number stays. Adding a key does not change it.
FORMAT_VERSION = 1
# The summary shows this many failures of a part, so that it stays short enough to read in a terminal.
SUMMARIZED_FAILURES = 3

Status = Literal["not run", "running", "passed", "incomplete", "failed"]


@dataclass
class PartResult:
    status: Status = "not run"
    seconds: float = 0.0
    # What was found to be wrong.
    failures: list[str] = field(default_factory=list)
    # What could not be checked, and why.
    omissions: list[str] = field(default_factory=list)
    # The lines that the summary repeats.
    headlines: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Report:
    def __init__(self, folder: Path, part_names: list[str]) -> None:
        self.folder = folder.resolve()
        self.commands_log = self.folder / "commands.txt"
        self.started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.is_finished = False
        # What the figures were measured on, and with.
        self.setup: dict[str, Any] = {}
        self.parts = {name: PartResult() for name in part_names}
        # The largest cost of the CUDA context in any part so far, with its allowance and that part's name.
        self.context: dict[str, Any] | None = None
        if (self.folder / "report.json").exists():
            raise Failure(f"{folder} already holds a report; give --output another folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.save()

    def say(self, text: str) -> None:
        with (self.folder / "log.txt").open("a") as log:
            print(text, file=log)
        print(text, flush=True)

    def save(self) -> None:
        """Replaces report.json whole, so that it is valid JSON whenever the run is cut off."""
        contents = {
            "version": FORMAT_VERSION,
            "started": self.started,
            "finished": self.is_finished,
            "setup": self.setup,
            "context": self.context,
            "parts": {name: asdict(result) for name, result in self.parts.items()},
        }
        partial = self.folder / "report.json.partial"
        partial.write_text(json.dumps(contents, indent=1) + "\n")
        partial.replace(self.folder / "report.json")

    def note_context(self, part_name: str, measured_bytes: int, allowance_bytes: int) -> None:
        if self.context is None or measured_bytes > self.context["bytes"]:
            self.context = {"bytes": measured_bytes, "allowance_bytes": allowance_bytes, "part": part_name}

    def finish(self) -> bool:
        """Prints the summary, and tells whether every part ran without a failure."""
        self.is_finished = True
        self.save()
        self.say("\n== summary")
        for name, result in self.parts.items():
            self.say(f"{name}: {result.status} ({result.seconds:.0f} s)")
            failures = [f"FAILED: {failure.splitlines()[0]}" for failure in result.failures[:SUMMARIZED_FAILURES]]
            if len(result.failures) > SUMMARIZED_FAILURES:
                failures.append(f"and {len(result.failures) - SUMMARIZED_FAILURES} more failures")
            omissions = [f"not checked: {omission}" for omission in result.omissions]
            for line in result.headlines + failures + omissions:
                self.say(f"  {line}")
        if self.context:
            self.say(
                f"The CUDA context cost at most {self.context['bytes'] // MIB} MiB, in {self.context['part']}. "
                f"Its allowance there was {self.context['allowance_bytes'] // MIB} MiB."
            )
        self.say(f"The report and the logs are in {self.folder}")
        return all(result.status in ("passed", "incomplete") for result in self.parts.values())
