#!/usr/bin/env python3
"""Check that LLaMA-Factory loads what fthost saves in the stages dpo, kto and rm, and evaluates it to the same loss.

For a reward model it checks the export too. LLaMA-Factory loads each adapter through PEFT.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import yaml
from make_preference import CONFIG, KTO, lay_out
from make_reference import Json

HERE = Path(__file__).resolve().parent
LOSS_TOLERANCE = 1e-5


def eval_loss(folder: str) -> float:
    return json.loads(Path(folder, "eval_results.json").read_text())["eval_loss"]


def llamafactorys_loss(keys: Json) -> float:
    from llamafactory.train.tuner import run_exp

    local = dict(do_train=False, output_dir="peer", cache_dir="cache", use_cpu=True, report_to="none")
    run_exp(yaml.safe_load(CONFIG) | keys | local)
    return eval_loss("peer")


def check(fthost: Path, keys: Json) -> list[float]:
    """Returns fthost's loss, and then LLaMA-Factory's for the adapter and for any export."""

    def run(command: str, *more: str) -> None:
        overrides = [f"{key}={value}" for key, value in keys.items()]
        subprocess.run([fthost, command, "preference.yaml", *overrides, *more], check=True, capture_output=True)

    run("train")
    # Without `do_train` or `ref_model`, LLaMA-Factory would compare the model with itself.
    losses = [eval_loss("output"), llamafactorys_loss(keys | dict(adapter_name_or_path="output", ref_model="model"))]
    if keys["stage"] == "rm":
        run("export", "adapter_name_or_path=output", "export_dir=merged", "infer_dtype=float32")
        losses.append(llamafactorys_loss(keys | dict(model_name_or_path="merged", adapter_name_or_path=None)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fthost", type=Path, help="the binary")
    fthost = parser.parse_args().fthost.resolve()
    results = {}
    for keys in [dict(stage="dpo"), KTO, dict(stage="rm")]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            lay_out(HERE)
            results[keys["stage"]] = check(fthost, keys)
    for stage, losses in results.items():
        print(f"{stage}: {losses}")
    assert all(max(losses) - min(losses) < LOSS_TOLERANCE for losses in results.values())


if __name__ == "__main__":
    main()
