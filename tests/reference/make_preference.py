#!/usr/bin/env python3
"""Write what LLaMA-Factory logs and saves in the stages dpo, kto and rm, starting from the reference `llama`.

OUT_DIR must hold the references `llama` and `qwen2` already. LLaMA-Factory trains the sigmoid loss when it is asked for
`hinge` or `ipo`, so for those two this script passes the loss's name on to TRL's function.
"""

import argparse
import contextlib
import json
import random
import shutil
import tempfile
from functools import partialmethod
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import transformers as hf
import yaml
from make_reference import ROWS, Json, Result, draw, write_json, writing_model
from safetensors.torch import load_file, save_file
from torch import nn

REJECTED = ["Seven, I think.", "41", "Der Kaffee ist kalt und alt.", "In trees.", "pear\nfig\napple", "Bonjour"]
DESIRABLE = [True, False, True, True, False, True]
HELD_OUT = [
    ("Name a fruit.", "A fig.", "A den on the bank."),
    ("Add 2 and 5.", "The sum is 7.", "25"),
    ("Is the coffee hot?", "The coffee is hot.", "Otters sleep in the water."),
]
# LLaMA-Factory estimates KTO's KL divergence within a batch, and fthost within a step. So a step is one batch here.
CONFIG = """\
# Paths are relative to a copy of the reference `llama`, with this folder copied over it. Every step sees all six rows.
model_name_or_path: model
adapter_name_or_path: adapter
stage: dpo
do_train: true
do_eval: true
finetuning_type: lora
dataset_dir: data
dataset: pairs
eval_dataset: held_out_pairs
template: chatml
cutoff_len: 256
output_dir: output
logging_steps: 1
per_device_train_batch_size: 6
per_device_eval_batch_size: 6
max_steps: 5
learning_rate: 3.0e-3
lr_scheduler_type: cosine
warmup_steps: 1
weight_decay: 0.01
max_grad_norm: 1.0
bf16: false
"""
KTO = dict(stage="kto", dataset="feedback", eval_dataset="held_out_feedback")
# Each case has the keys that it changes in CONFIG.
CASES: dict[str, Json] = {
    "sigmoid": {},
    "smoothing_and_ftx": dict(dpo_label_smoothing=0.2, pref_ftx=0.3, pref_beta=0.05),
    "ref_model": dict(ref_model="qwen2/model", ref_model_adapters="qwen2/adapter"),
    "hinge": dict(pref_loss="hinge", pref_beta=0.03),
    "ipo": dict(pref_loss="ipo", pref_beta=0.4),
    "orpo": dict(pref_loss="orpo", pref_beta=0.3),
    "simpo": dict(pref_loss="simpo", pref_beta=2.0, simpo_gamma=0.8),
    "kto": KTO,
    "kto_weights_and_ftx": KTO | dict(
        kto_chosen_weight=0.7, kto_rejected_weight=1.6, pref_ftx=0.2, pref_beta=0.05, ref_model="qwen2/model"
    ),
    "rm": dict(stage="rm", do_predict=True),
    "rm_from_scratch": dict(stage="rm", do_predict=True, adapter_name_or_path=None, lora_rank=1),
}  # fmt: skip


def write_data() -> None:
    pairs = [
        dict(instruction=instruction, input=extra, chosen=chosen, rejected=rejected)
        for (instruction, extra, chosen), rejected in zip(ROWS, REJECTED, strict=True)
    ]
    held_out = [dict(instruction=prompt, input="", chosen=good, rejected=bad) for prompt, good, bad in HELD_OUT]
    info: Json = {}
    for prefix, rows in [("", pairs), ("held_out_", held_out)]:
        feedback = [
            {key: row[key] for key in ("instruction", "input")}
            | dict(output=row["chosen" if tag else "rejected"], tag=tag)
            for row, tag in zip(rows, DESIRABLE, strict=False)
        ]
        write_json(f"data/{prefix}pairs.json", rows)
        write_json(f"data/{prefix}feedback.json", feedback)
        prompt = dict(prompt="instruction", query="input")
        columns = prompt | dict(chosen="chosen", rejected="rejected")
        info[f"{prefix}pairs"] = dict(file_name=f"{prefix}pairs.json", ranking=True, columns=columns)
        columns = prompt | dict(response="output", kto_tag="tag")
        info[f"{prefix}feedback"] = dict(file_name=f"{prefix}feedback.json", columns=columns)
    write_json("data/dataset_info.json", info)


def write_value_head(hidden_size: int) -> None:
    """Writes the head that the stage rm finds beside the adapter, and goes on from."""
    blank = nn.Linear(hidden_size, 1).state_dict()
    head = {f"v_head.summary.{name}": draw(name, like) for name, like in blank.items()}
    Path("adapter").mkdir()
    save_file(head, "adapter/value_head.safetensors", {"format": "pt"})


def with_trls_loss(name: str | None) -> contextlib.AbstractContextManager[Any]:
    from llamafactory.train.dpo.trainer import CustomDPOTrainer

    if name not in ("hinge", "ipo"):
        return contextlib.nullcontext()
    return mock.patch.object(CustomDPOTrainer, "dpo_loss", partialmethod(CustomDPOTrainer.dpo_loss, loss_type=name))


def is_comparable(metric: str) -> bool:
    """Timings are not, nor are the statistics of logits, which include the padding."""
    return not any(part in metric for part in ("logits/", "runtime", "per_second", "epoch", "step"))


def llamafactory(keys: Json) -> Result:
    """Runs preference.yaml with `keys` in the working directory, and keeps what LLaMA-Factory logged and saved."""
    from llamafactory.train.tuner import run_exp

    facts: Json = {"keys": keys, "steps": []}

    class Recorder(hf.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Json, **_: Any) -> None:
            metrics = {name: value for name, value in logs.items() if is_comparable(name)}
            if "loss" in logs:
                facts["steps"].append(metrics)
            elif "eval_loss" in logs:
                facts["evaluation"] = metrics

    local = dict(cache_dir="cache", use_cpu=True, report_to="none", save_strategy="no")
    with with_trls_loss(keys.get("pref_loss")):
        run_exp(yaml.safe_load(CONFIG) | keys | local, [Recorder()])
    tensors = load_file("output/adapter_model.safetensors")
    if keys.get("stage") == "rm":
        tensors |= load_file("output/value_head.safetensors")
        lines = Path("output/generated_predictions.jsonl").read_text().splitlines()
        facts["predictions"] = [json.loads(line) for line in lines]
    return facts, {name: tensor.clone() for name, tensor in tensors.items()}


def lay_out(references: Path) -> None:
    """Fills the working directory as the end-to-end tests fill theirs."""
    shutil.copytree(references / "llama", ".", dirs_exist_ok=True)
    shutil.copytree(references / "preference", ".", dirs_exist_ok=True)
    shutil.copytree(references / "qwen2", "qwen2")
    # The value head's dropout would take its masks from PyTorch's generator.
    config = json.loads(Path("model/config.json").read_text())
    write_json("model/config.json", config | {"summary_dropout_prob": 0.0})


def run_case(references: Path, keys: Json) -> Result:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out(references)
        return llamafactory(keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, help="the folder `preference` in here is replaced")
    parser.add_argument("--seed", type=int, default=0, help="draws the value head")
    args = parser.parse_args()
    references = args.out_dir.resolve()
    with writing_model(references / "preference", random.Random(args.seed)):
        write_data()
        write_value_head(json.loads((references / "llama/model/config.json").read_text())["hidden_size"])
        Path("preference.yaml").write_text(CONFIG)
        results = {name: run_case(references, keys) for name, keys in CASES.items()}
        versions = {name: version(name) for name in ["torch", "transformers", "peft", "trl", "llamafactory"]}
        write_json("cases.json", {"versions": versions} | {name: facts for name, (facts, _) in results.items()})
        tensors = {f"{case}.{name}": t for case, (_, saved) in results.items() for name, t in saved.items()}
        save_file(tensors, "cases.safetensors")


if __name__ == "__main__":
    main()
