"""Train LoRA with transformers and PEFT alone, without gradient checkpointing, and print the speed as JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("ids", type=Path, help="a JSON list of one row's token ids, on which every step trains")
    parser.add_argument("--adapter-config", type=Path, required=True, help="it gives the rank and the modules")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], required=True)
    parser.add_argument("--experts", help="transformers' experts_implementation")
    arguments = parser.parse_args()

    architecture = json.loads((arguments.model / "config.json").read_text())["architectures"][0]
    options = {"experts_implementation": arguments.experts} if arguments.experts else {}
    base = getattr(transformers, architecture).from_pretrained(arguments.model, dtype=arguments.dtype, **options)
    adapter = json.loads(arguments.adapter_config.read_text())
    lora = LoraConfig(r=adapter["r"], lora_alpha=adapter["lora_alpha"], target_modules=adapter["target_modules"])
    # An adapter in the model's own type is the fastest, since it saves two conversions in each module.
    model = get_peft_model(base, lora, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)

    ids = torch.tensor([json.loads(arguments.ids.read_text())])
    # Gemma 3 asks which tokens are images when it trains.
    inputs = {"token_type_ids": torch.zeros_like(ids)} if base.config.model_type == "gemma3" else {}
    losses, ends = [], []
    for _ in range(arguments.steps):
        loss = model(input_ids=ids, labels=ids, use_cache=False, **inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    # Like fthost's rate, this one leaves out the first step.
    rate = ids.numel() * (arguments.steps - 1) / (ends[-1] - ends[0])
    print(json.dumps({"tokens_per_second": rate, "first_loss": losses[0]}))


if __name__ == "__main__":
    main()
