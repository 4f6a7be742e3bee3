"""Runs the bundle's fthost: its commands, and a trainer that the test guest holds."""

import json
import time
from pathlib import Path
from typing import Any

from . import HOME, MIB, Failure, Unavailable
from .check import Check
from .memory import MemoryMeter

BINARY = HOME / "fthost"
# The folders in here each hold a tiny model, a train.yaml, and the steps that LLaMA-Factory takes on them.
REFERENCE = HOME / "reference"
DEVICE = "cuda:0"

# Keys that replace those of a folder's train.yaml.
Keys = dict[str, object]


def precision_keys(quantized: bool) -> Keys:
    return {"quantization_bit": 4} if quantized else {}


def unexpected_notices(report: Any) -> list[str]:
    """Returns a run's notices that tell of a fallback or a fault."""
    # A run in f32 is told that it is slow, and Gemma 4's references have a key that only LLaMA-Factory needs.
    harmless = ("the GPU computes in f32", "disable_gradient_checkpointing ignored")
    return [notice for notice in report["notices"] if not any(words in notice for words in harmless)]


def command(name: str, keys: Keys, *flags: str) -> list[object]:
    def spell(value: object) -> str:
        return json.dumps(value) if value is None or isinstance(value, bool) else str(value)

    settings = [f"{key}={spell(value)}" for key, value in keys.items()]
    return [BINARY, name, "train.yaml", *settings, *flags, "--json"]


def plan(check: Check, folder: Path, keys: Keys) -> Any:
    """Returns the plan that `train` would take now. If none fits, this machine cannot run the part."""
    process = check.start(command("plan", keys, "--device", DEVICE), folder)
    answer = json.loads(process.finish(check.deadline, must_succeed=False))
    if "fits" not in answer:
        raise Failure(f"{process.name}: {answer}")
    if not answer["fits"]:
        shortfall = f"it needs {answer['leanest_bytes'] // MIB} MiB, and {answer['available_bytes'] // MIB} are free"
        raise Unavailable(f"work that does not fit this machine: {answer['obstacle'] or shortfall}")
    return answer


def tokenized_rows(check: Check, folder: Path) -> list[Any]:
    """Returns the `input_ids` and `labels` of each row that `train` trains on."""
    output = check.start(command("data", {}), folder).finish(check.deadline)
    return [json.loads(line) for line in output.splitlines()]


def train(
    check: Check, folder: Path, keys: Keys, meter: MemoryMeter | None = None, device: str = DEVICE, **variables: str
) -> Any:
    """Returns the run's report. Its adapter stays in the report's `output_dir` until the part's next run."""
    keys = keys | {"output_dir": check.scratch / "output", "overwrite_output_dir": True}
    process = check.start(command("train", keys, "--device", device), folder, **variables)
    return json.loads(process.finish(check.deadline, lambda: meter.sample(process) if meter else None))


def trainer_config(folder: Path, keys: Keys, available_bytes: int) -> Keys:
    """Returns a config for a trainer like the run in `folder`. Without a budget it would take the leanest plan."""
    run_config = json.loads((folder / "train.yaml").read_text())
    shared = ["model_name_or_path", "adapter_name_or_path", "bf16", "cutoff_len", "per_device_train_batch_size"]
    budget = f"{int(0.95 * available_bytes) // MIB}MiB"
    return {key: run_config[key] for key in shared} | keys | {"memory_budget": budget, "sampling_width": 256}


class Guest:
    """The test guest, which answers each line of JSON with one. tests/guest/src has its requests."""

    def __init__(self, check: Check, folder: Path, **variables: str) -> None:
        self._check = check
        self.process = check.start([BINARY, "run", HOME / "guest.wasm", "--device", DEVICE], folder, **variables)
        # The duration of the last request, from sending it to the arrival of its answer.
        self.seconds = 0.0

    def ask(self, *request: object) -> Any:
        started = time.perf_counter()
        self.process.send(request)
        answer = self.process.receive(self._check.deadline)
        self.seconds = self.process.last_line_time - started
        if isinstance(answer, dict) and "error" in answer:
            raise Failure(f"the guest's {request[0]} failed: {answer['error']['message']}")
        return answer

    def open_trainer(self, config: Keys) -> None:
        self.ask("open", config, "trainer")

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the open trainer."""
        return self.ask("call", "trainer", method, *arguments)

    def close(self) -> None:
        """Returns once the guest has ended, and its memory is free."""
        self.process.finish(self._check.deadline)
