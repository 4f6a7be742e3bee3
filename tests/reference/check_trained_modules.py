#!/usr/bin/env python3
"""Check that the peers load what fthost saves with additional_target and with trainable_tokens.

fthost trains each adapter and exports it. PEFT and LLaMA-Factory then load the adapter, and transformers the export.
Each must compute the loss that fthost reported.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from check_saved import HERE, LOSS_TOLERANCE, load
from make_reference import sft_loss
from peft import PeftModel
from torch import nn

WHOLE = "additional_target=embed_tokens,lm_head,norm"
ROWS = "trainable_tokens=<|im_end|>,1,40,41"
CASES = [
    ("llama", WHOLE),
    ("llama", ROWS),
    ("llama", f"{ROWS} additional_target=lm_head"),
    ("llama", "additional_target=k_proj,layers.1.mlp use_dora=true"),
    ("llama3", "additional_target=embed_tokens"),
    ("llama3", ROWS),
    ("gemma3", WHOLE),
    ("gemma4", ROWS),
    ("gemma4_text", f"{WHOLE},embed_tokens_per_layer"),
    ("qwen2_vl", WHOLE),
    ("mistral3", ROWS),
    ("qwen3_moe", "additional_target=gate,norm"),
    ("mamba2", "additional_target=embeddings,lm_head,norm_f"),
]


def load_in_llamafactory() -> nn.Module:
    """Loads the model and the adapter as LLaMA-Factory does for inference, which merges them."""
    from llamafactory.hparams import get_infer_args
    from llamafactory.model import load_model, load_tokenizer

    keys = dict(model_name_or_path="model", adapter_name_or_path="output", template="chatml", infer_dtype="float32")
    model_args, _, finetuning_args, _ = get_infer_args(keys)
    return load_model(load_tokenizer(model_args)["tokenizer"], model_args, finetuning_args)


def losses(fthost: Path, keys: str, with_llamafactory: bool) -> dict[str, float]:
    """Returns each program's loss, for the reference in the current directory."""

    def run(command: str, keys: str) -> str:
        return subprocess.check_output([fthost, command, "train.yaml", "--json", *keys.split()], text=True)

    report = json.loads(run("train", f"adapter_name_or_path=null do_eval=true eval_dataset=tiny {keys}"))
    rows: list[Any] = [json.loads(line) for line in run("data", "").splitlines()]
    run("export", "adapter_name_or_path=output export_dir=merged infer_dtype=float32")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        models = {"PEFT": PeftModel.from_pretrained(load("model"), "output"), "export": load("merged")}
    if with_llamafactory:
        models["LLaMA-Factory"] = load_in_llamafactory()
    with torch.no_grad():
        return {"fthost": report["eval_loss"]} | {name: sft_loss(model, rows).item() for name, model in models.items()}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fthost", type=Path, help="the binary")
    fthost = parser.parse_args().fthost.resolve()
    torch.set_num_threads(1)
    all_agree = True
    for family, keys in CASES:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            # A model that LLaMA-Factory cannot train comes without a config and data.
            shutil.copy(HERE / "llama/train.yaml", scratch)
            shutil.copytree(HERE / "llama/data", "data")
            shutil.copytree(HERE / family, scratch, dirs_exist_ok=True)
            found = losses(fthost, keys, with_llamafactory=family.startswith("llama"))
        agrees = all(abs(loss - found["fthost"]) < LOSS_TOLERANCE for loss in found.values())
        shown = ", ".join(f"{name} {loss:.6f}" for name, loss in found.items())
        print(f"{family}, {keys}: {shown}{'' if agrees else ': they differ'}", flush=True)
        all_agree &= agrees
    return all_agree


if __name__ == "__main__":
    sys.exit(not main())
