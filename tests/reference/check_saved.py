#!/usr/bin/env python3
"""Check that PEFT and transformers load what fthost saves for each reference model.

fthost trains a new adapter and exports it. PEFT must load that adapter into the whole model, and transformers must load
the export, with any towers and its processor. Both must give the loss that fthost measured.

PEFT 0.19.1 or later loads LoRA on routed experts. With such a release, `--targets all,experts` checks that too.
`--dora` checks DoRA in place of plain LoRA.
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
import transformers as hf
from make_reference import sft_loss, trainable
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn

HERE = Path(__file__).resolve().parent
LOSS_TOLERANCE = 1e-5
# transformers has no ChatGLM3, and normalises the groups of Mamba-2 wrongly.
NO_ORACLE = ["chatglm3", "mamba2_groups"]


def load(folder: str) -> nn.Module:
    """Loads the whole model. None of its tensors may be missing from the files."""
    is_multimodal = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    kind = hf.AutoModelForImageTextToText if is_multimodal else hf.AutoModelForCausalLM
    # PyTorch's grouped product of experts refuses the references' awkward sizes.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
    return model


def check_towers(original: nn.Module, exported: nn.Module) -> None:
    tensors = original.state_dict()
    towers = [name for name in tensors if not name.startswith(("model.language_model.", "lm_head."))]
    assert towers and all(torch.equal(exported.state_dict()[name], tensors[name]) for name in towers)
    if Path("model/processor_config.json").exists() or Path("model/preprocessor_config.json").exists():
        before, after = (hf.AutoProcessor.from_pretrained(folder) for folder in ("model", "merged"))
        assert after.image_processor.to_dict() == before.image_processor.to_dict()


def losses(fthost: Path, targets: str, use_dora: bool) -> list[float]:
    """Returns the losses of fthost, of PEFT and of the export, for the reference in the current directory."""

    def run(command: str, keys: str) -> str:
        return subprocess.check_output([fthost, command, "train.yaml", "--json", *keys.split()], text=True)

    keys = f"adapter_name_or_path=null lora_target={targets} use_dora={use_dora} do_eval=true eval_dataset=tiny"
    expected = json.loads(run("train", keys))["eval_loss"]
    rows: list[Any] = [json.loads(line) for line in run("data", "").splitlines()]
    run("export", "adapter_name_or_path=output export_dir=merged infer_dtype=float32")

    base = "model"
    if "quantization_config" in Path("model/config.json").read_text():
        # On a CPU, transformers does not compute with packed weights in f32, so it gets them dequantized.
        base = "dequantized"
        run("export", f"adapter_name_or_path=null export_dir={base} infer_dtype=float32")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = PeftModel.from_pretrained(load(base), "output", is_trainable=True)
    saved = {name for name in load_file("output/adapter_model.safetensors") if ".lora_" in name}
    trained = {name.replace("magnitude_vector.weight", "magnitude_vector") for name in trainable(adapted)}
    assert trained == saved, "PEFT puts LoRA on other modules than fthost did"

    exported = load("merged")
    if hasattr(exported.config, "vision_config"):
        check_towers(load(base), exported)
    with torch.no_grad():
        return [expected, sft_loss(adapted, rows).item(), sft_loss(exported, rows).item()]


def main() -> bool:
    names = sorted(path.parent.name for path in HERE.glob("*/expected.json") if path.parent.name not in NO_ORACLE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fthost", type=Path, help="the binary")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--targets", nargs="+", default=["all"], help="the values of lora_target to try")
    parser.add_argument("--dora", action="store_true", help="train with use_dora")
    arguments = parser.parse_args()
    fthost = arguments.fthost.resolve()
    torch.set_num_threads(1)
    all_agree = True
    for name in arguments.only:
        for targets in arguments.targets:
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                # A model that LLaMA-Factory cannot train comes without a config and data.
                shutil.copy(HERE / "llama/train.yaml", scratch)
                shutil.copytree(HERE / "llama/data", "data")
                shutil.copytree(HERE / name, scratch, dirs_exist_ok=True)
                ours, of_peft, of_export = losses(fthost, targets, arguments.dora)
            agrees = abs(of_peft - ours) < LOSS_TOLERANCE and abs(of_export - ours) < LOSS_TOLERANCE
            shown = f"fthost {ours:.6f}, PEFT {of_peft:.6f}, export {of_export:.6f}"
            print(f"{name}, {targets}: {shown}{'' if agrees else ': they differ'}", flush=True)
            all_agree &= agrees
    return all_agree


if __name__ == "__main__":
    sys.exit(not main())
