"""Trains the references of the preference stages and of DoRA, and compares their steps with LLaMA-Factory's."""

import json
import shutil
from pathlib import Path

from .. import fthost
from ..check import Check
from ..steps import F32_LIMIT, compare_steps


def prepare_preferences(check: Check) -> Path:
    """Returns a folder with the `llama` reference, the preference data and its config, and `qwen2` as `ref_model`."""
    folder = check.scratch / "preference"
    for name, destination in [("llama", folder), ("preference", folder), ("qwen2", folder / "qwen2")]:
        shutil.copytree(fthost.REFERENCE / name, destination, dirs_exist_ok=True)
    shutil.copy(folder / "preference.yaml", folder / "train.yaml")
    # The references were made without the value head's dropout, whose masks differ from PyTorch's.
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"summary_dropout_prob": 0}))
    return folder


def run(check: Check) -> None:
    folder = prepare_preferences(check)
    cases = json.loads((folder / "cases.json").read_text())
    runs = [(name, folder, case) for name, case in cases.items() if "steps" in case]
    dora_runs = json.loads((fthost.REFERENCE / "dora/runs.json").read_text())
    runs.append(("dora", fthost.REFERENCE / "qwen2", dora_runs["new"]))
    for name, folder, case in runs:
        report = fthost.train(check, folder, case["keys"])
        compare_steps(check, name, report["log_history"], case["steps"], F32_LIMIT)
