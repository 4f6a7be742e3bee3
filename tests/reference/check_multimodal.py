#!/usr/bin/env python3
"""Check that PEFT and transformers load what fthost saves for each multimodal reference model.

fthost trains a new adapter and exports it. PEFT must load that adapter into the whole model, and transformers must load
the export with its towers and its processor. Both must give the loss that fthost measured.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from make_multimodal import load_whole_model, wrappers
from make_reference import Shape, sft_loss, trainable
from peft import PeftModel
from safetensors.torch import load_file

LOSS_TOLERANCE = 1e-5


def check(fthost: Path, targets: str) -> list[float]:
    """Returns the losses of fthost, of PEFT and of the export, for the reference in the current directory."""

    def run(command: str, keys: str) -> Any:
        return json.loads(subprocess.check_output([fthost, command, "train.yaml", "--json", *keys.split()]))

    keys = f"adapter_name_or_path=null lora_target={targets} do_eval=true eval_dataset=tiny overwrite_output_dir=true"
    expected = run("train", keys)["eval_loss"]
    run("export", "adapter_name_or_path=output export_dir=merged infer_dtype=float32")
    rows = json.loads(Path("expected.json").read_text())["llamafactory"]["examples"]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = PeftModel.from_pretrained(load_whole_model(), "output", is_trainable=True)
    saved = {name for name in load_file("output/adapter_model.safetensors") if ".lora_" in name}
    assert set(trainable(adapted)) == saved, "PEFT puts LoRA on other modules than fthost did"

    exported = load_whole_model("merged")
    original = load_whole_model().state_dict()
    towers = [name for name in original if not name.startswith(("model.language_model.", "lm_head."))]
    assert towers and all(torch.equal(exported.state_dict()[name], original[name]) for name in towers)
    before, after = (hf.AutoProcessor.from_pretrained(folder) for folder in ("model", "merged"))
    assert after.image_processor.to_dict() == before.image_processor.to_dict()

    with torch.no_grad():
        losses = [expected, sft_loss(adapted, rows).item(), sft_loss(exported, rows).item()]
    assert all(abs(loss - expected) < LOSS_TOLERANCE for loss in losses), losses
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fthost", type=Path, help="the binary")
    fthost = parser.parse_args().fthost.resolve()
    torch.set_num_threads(1)
    references = Path(__file__).resolve().parent
    for name in wrappers(Shape()):
        for targets in ["all", "lm_head,up_proj"]:
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                shutil.copytree(references / name, scratch, dirs_exist_ok=True)
                ours, of_peft, of_export = check(fthost, targets)
            print(f"{name}, {targets}: fthost {ours:.6f}, PEFT {of_peft:.6f}, export {of_export:.6f}")


if __name__ == "__main__":
    main()
