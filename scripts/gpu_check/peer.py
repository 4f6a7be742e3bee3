"""The peer: a process that trains and samples with transformers and PEFT.

It prints one line of JSON when its imports are done. Then it answers each line of its input, a JSON list of a method
of `Peer` and its arguments, with one line. It leaves the GPU alone until the request `load`.
"""

import gc
import importlib.metadata
import importlib.util
import json
import os
import sys
import time
from typing import Any

PACKAGES = ["torch", "transformers", "peft"]
# The optimizer makes its state in the first step, so the allocator may still grow in the second.
WARM_UP_STEPS = 2


def import_packages() -> dict[str, Any]:
    """Returns the packages' versions, or why the peer cannot run."""
    missing = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        return {"unavailable": f"{sys.executable} has no {', '.join(missing)}"}
    for module in [*PACKAGES, "transformers.models.qwen3.modeling_qwen3"]:
        importlib.import_module(module)
    installed = [name for name in [*PACKAGES, "bitsandbytes"] if importlib.util.find_spec(name)]
    return {"versions": {name: importlib.metadata.version(name) for name in installed}}


class Peer:
    def __init__(self) -> None:
        self.device = "cpu"
        self.model: Any = None

    def load(self, folder: str, quantized: bool, trains: bool, needs_gpu: bool) -> dict[str, Any]:
        import torch
        from peft import PeftModel
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if needs_gpu and self.device == "cpu":
            return {"unavailable": f"PyTorch {torch.__version__} finds no GPU"}
        options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": {"": self.device}}
        if quantized:
            if importlib.util.find_spec("bitsandbytes") is None:
                return {"unavailable": f"{sys.executable} has no bitsandbytes"}
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
        base = AutoModelForCausalLM.from_pretrained(f"{folder}/model", **options)
        # The adapter is trained in f32, as fthost's is. For sampling it stays in bf16, which is faster.
        self.model = PeftModel.from_pretrained(
            base, f"{folder}/adapter", is_trainable=trains, autocast_adapter_dtype=trains, torch_device=self.device
        )
        self.model.train(trains)
        return {"device": self.device}

    def train(self, rows: list[Any], steps: int, learning_rate: float) -> dict[str, Any]:
        """Trains in the fastest of three settings that fits the GPU. Each starts from the adapter as it was loaded."""
        import torch

        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        initial_values = [weight.detach().to("cpu", copy=True) for weight in trained]
        settings = [
            ("all rows at once", len(rows), False),
            ("one row at a time", 1, False),
            ("gradient checkpointing", len(rows), True),
        ]
        for name, rows_at_once, checkpoints in settings:
            if checkpoints:
                self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            try:
                return {"setting": name} | self._train_steps(trained, rows, rows_at_once, steps, learning_rate)
            except torch.cuda.OutOfMemoryError:
                print(f"the peer ran out of memory with {name}", file=sys.stderr)
            # The error refers to the activations, so they can be freed only after its handler.
            for weight, values in zip(trained, initial_values, strict=True):
                weight.grad = None
                weight.data.copy_(values)
            gc.collect()
            if self.device == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
        return {"unavailable": "it does not fit the GPU, even with gradient checkpointing"}

    def _train_steps(
        self, trained: list[Any], rows: list[Any], rows_at_once: int, steps: int, learning_rate: float
    ) -> dict[str, Any]:
        import torch

        optimizer = torch.optim.AdamW(trained, lr=learning_rate, weight_decay=0.0, fused=True)
        ids = torch.tensor([row["input_ids"] for row in rows], device=self.device)
        labels = torch.tensor([row["labels"] for row in rows], device=self.device)
        micro_batches = list(zip(ids.split(rows_at_once), labels.split(rows_at_once), strict=True))
        history = []
        seconds = []
        for _ in range(steps):
            started = time.perf_counter()
            optimizer.zero_grad()
            loss = torch.zeros((), device=self.device)
            for micro_ids, micro_labels in micro_batches:
                with torch.autocast(self.device, torch.bfloat16):
                    share = self.model(input_ids=micro_ids, labels=micro_labels, use_cache=False).loss
                # All rows have equally many labels, so the mean of the micro-batches' losses is the step's.
                share = share / len(micro_batches)
                share.backward()
                loss += share.detach()
            grad_norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            # Reading the values waits for the GPU, as it does in fthost's step.
            history.append({"loss": loss.item(), "grad_norm": grad_norm.item()})
            seconds.append(time.perf_counter() - started)
        timed = seconds[WARM_UP_STEPS:]
        return {
            "tokens_per_second": ids.numel() * len(timed) / sum(timed),
            "step_seconds": seconds,
            "log_history": history,
            "peak_reserved_bytes": torch.cuda.max_memory_reserved() if self.device == "cuda" else None,
        }

    def sample(self, prompts: list[list[int]], options: dict[str, Any]) -> dict[str, Any]:
        """The prompts are equally long. The model has no end token, so each gets `max_new_tokens`."""
        import torch

        ids = torch.tensor(prompts, device=self.device)
        try:
            with torch.inference_mode():
                found = self.model.generate(
                    input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=True, pad_token_id=0, **options
                )
        except torch.cuda.OutOfMemoryError:
            return {"unavailable": f"{len(prompts)} sequences do not fit the GPU"}
        return {"completions": found[:, ids.shape[1] :].tolist()}


def main() -> None:
    # Whatever the libraries print goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    print(json.dumps(import_packages()), file=answers, flush=True)
    peer = Peer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
