"""What the benchmarks share: their arguments, their data, and ways to run fthost, a guest and the peer."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parents[1] / "target")).resolve() / "bench"
CASES = HERE.parents[1] / "examples/cases"
NATIVE_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
PEER = ["llamafactory==0.9.5", "transformers==5.6.0", "peft==0.18.1"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a harbour light keeper boat storm tide rope sails reaches watches before after slowly north and of".split()


def run(command: list[object], folder: Path) -> str:
    done = subprocess.run([str(word) for word in command], cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def peer_python() -> Path:
    """FTHOST_PEER_PYTHON, or an environment of our own, which takes some GB."""
    if named := os.environ.get("FTHOST_PEER_PYTHON"):
        return Path(named).absolute()
    python, ready = WORK / "venv/bin/python", WORK / "venv/ready"
    if not ready.exists():
        print(f"Installing LLaMA-Factory in {WORK / 'venv'}", file=sys.stderr)
        run([sys.executable, "-m", "venv", "venv"], WORK)
        run([python, "-m", "pip", "install", *PEER], WORK)
        ready.touch()
    return python


class Guest:
    """tests/guest, which does what it is asked."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def ask(self, *request: object):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if isinstance(answer, dict) and "error" in answer:
            sys.exit(answer["error"]["message"])
        return answer


class Bench:
    """A folder to work in, with two datasets of seeded words. Speed does not depend on what rows say.

    `generated` has rows about as long as Alpaca's, and `long` has rows that any cutoff_len up to 8,192 cuts.
    """

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.fthost, self.rounds, self.scratch = arguments.fthost.resolve(), arguments.rounds, scratch
        self.wasm, rng = arguments.guest.resolve(), random.Random(0)

        def text(shortest: int, longest: int) -> str:
            return " ".join(rng.choices(WORDS, k=rng.randint(shortest, longest))) + "."

        (scratch / "data").mkdir()
        sizes = {"generated": (100, 10, 320), "long": (8, 8192, 8192)}
        for name, (count, *lengths) in sizes.items():
            rows = [{"instruction": text(5, 25), "input": "", "output": text(*lengths)} for _ in range(count)]
            (scratch / f"data/{name}.json").write_text(json.dumps(rows))
        (scratch / "data/dataset_info.json").write_text(json.dumps({n: {"file_name": f"{n}.json"} for n in sizes}))
        self.config = (arguments.config or Path(shutil.copy(HERE / "train.yaml", scratch))).resolve()
        self.long_rows = [f"dataset_dir={scratch / 'data'}", "dataset=long", "gradient_accumulation_steps=1"]

    def run(self, *command: object) -> str:
        return run(list(command), self.config.parent)

    def ask(self, command: str, *keys: object) -> dict:
        """The JSON of `fthost COMMAND` on the config, with the `seconds` that it took."""
        output, started = [f"output_dir={self.scratch / 'out'}", "overwrite_output_dir=true"], time.perf_counter()
        answer = self.run(self.fthost, command, self.config, *output, *keys, "--json")
        return json.loads(answer or "{}") | {"seconds": time.perf_counter() - started}

    def seconds_in_steps(self, output_dir: str) -> float:
        return json.loads((self.scratch / output_dir / "train_results.json").read_text())["train_runtime"]

    @contextmanager
    def guest(self) -> Iterator[Guest]:
        command, pipe = [self.fthost, "run", self.wasm], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.scratch, stdin=pipe, stdout=pipe, text=True) as process:
            yield Guest(process)


def best_product_rates(work: Bench, python: Path) -> dict[str, float]:
    """Returns the GFLOP/s of fthost's and of PyTorch's best matrix product, in each type."""
    rates = json.loads(run(["cargo", "bench", "--locked", "--bench", "products"], HERE))
    return rates | json.loads(work.run(python, HERE / "peer_products.py"))


def guest_config(**changes: object) -> dict:
    """For a guest's run on the generated rows."""
    usual = {"model_name_or_path": MODEL, "template": "smollm2", "cutoff_len": 512, "bf16": True, "do_train": True}
    data = {"dataset": "generated", "disable_shuffling": True, "per_device_train_batch_size": 1, "max_steps": 1}
    return usual | data | {"logging_steps": 1, "output_dir": "saves/out", "overwrite_output_dir": True} | changes


@contextmanager
def bench(description: str) -> Iterator[Bench]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--guest", type=Path, required=True, help="tests/guest, built")
    parser.add_argument("--config", type=Path, help="like train.yaml here; its paths are relative to its own folder")
    parser.add_argument("--rounds", type=int, default=3)
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        yield Bench(parser.parse_args(), Path(scratch))
