"""Count what Qwen3-8B asks of an H100 for one training step and for one sampled token. No GPU is needed.

The real binary runs on a checkpoint of zeros, under the emulated driver in the mode that only counts. The counts and
the shapes of the products are exact. Milliseconds are a roofline estimate, which no GPU has confirmed.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# An H100 of 80 GB, in the notation of EMULATED_CUDA_DEVICES, and the roofline that prices its products.
GPU = "9.0:81559:559"
FLOPS_PER_SECOND = 700e12
BYTES_PER_SECOND = 3e12
SECONDS_PER_LAUNCH = 4e-6

# The shape of Qwen3-8B.
LAYERS = 36
HIDDEN = 4096
INTERMEDIATE = 12288
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
VOCABULARY = 151936

# The work.
LORA_RANK = 16
ROWS = 2
ROW_TOKENS = 2048
PROMPT_WORDS = 512
SAMPLED_TOKENS = 8

# One line of the emulated driver's trace.
Call = dict[str, Any]


@dataclass
class Measure:
    name: str
    value: float
    target: float

    def is_met(self) -> bool:
        return self.value <= self.target


def projection_shapes() -> dict[str, list[int]]:
    """Returns the frozen matrices that activations are multiplied by."""
    of_layer = {
        "self_attn.q_proj": [HEADS * HEAD_DIM, HIDDEN],
        "self_attn.k_proj": [KV_HEADS * HEAD_DIM, HIDDEN],
        "self_attn.v_proj": [KV_HEADS * HEAD_DIM, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HEADS * HEAD_DIM],
        "mlp.gate_proj": [INTERMEDIATE, HIDDEN],
        "mlp.up_proj": [INTERMEDIATE, HIDDEN],
        "mlp.down_proj": [HIDDEN, INTERMEDIATE],
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in of_layer.items()}
    return shapes | {"lm_head": [VOCABULARY, HIDDEN]}


def tensor_shapes() -> dict[str, list[int]]:
    shapes = projection_shapes() | {"model.embed_tokens": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN]}
    for layer in range(LAYERS):
        for norm in ["input_layernorm", "post_attention_layernorm"]:
            shapes[f"model.layers.{layer}.{norm}"] = [HIDDEN]
        for norm in ["q_norm", "k_norm"]:
            shapes[f"model.layers.{layer}.self_attn.{norm}"] = [HEAD_DIM]
    return shapes


def write_model(folder: Path) -> None:
    """Writes a model whose weights are a hole in a sparse file, so that they take no room on the disk."""
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(ROOT / "tests/reference/qwen3/model" / name, folder / name)
    config = {
        "model_type": "qwen3",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))

    entries = {}
    offset = 0
    for name, shape in tensor_shapes().items():
        size = 2 * math.prod(shape)
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as weights:
        weights.write(len(header).to_bytes(8, "little") + header)
        weights.truncate(weights.tell() + offset)


def write_job(folder: Path, model_folder: str) -> None:
    # Each row is longer than cutoff_len, and there are enough for two steps.
    row = {"instruction": "a", "output": "q z " * ROW_TOKENS}
    (folder / "rows.json").write_text(json.dumps([row] * (2 * ROWS)))
    model = {"model_name_or_path": model_folder, "template": "empty", "cutoff_len": ROW_TOKENS}
    training = {"do_train": True, "dataset": "rows.json", "bf16": True, "lora_rank": LORA_RANK, "max_steps": 2}
    (folder / "train.json").write_text(json.dumps(model | training | {"per_device_train_batch_size": ROWS}))
    sampling = {"adapter_name_or_path": "adapter", "infer_dtype": "bfloat16", "max_new_tokens": SAMPLED_TOKENS}
    (folder / "chat.json").write_text(json.dumps(model | sampling))


def trace(fthost: Path, folder: Path, arguments: list[str], typed: str = "") -> list[Call]:
    """Runs fthost on the GPU that only counts, and returns what it asked of that GPU."""
    path = folder / "trace.jsonl"
    path.unlink(missing_ok=True)
    emulator = {"EMULATED_CUDA_MODE": "count", "EMULATED_CUDA_DEVICES": GPU, "EMULATED_CUDA_TRACE": str(path)}
    done = subprocess.run(
        [ROOT / "scripts/with-emulated-cuda", fthost, *arguments, "--device", "cuda"],
        cwd=folder,
        env=os.environ | emulator | {"XDG_CACHE_HOME": str(folder / "cache")},
        input=typed,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(f"fthost {' '.join(arguments)} failed:\n{done.stderr[-4000:]}")
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_launch(call: Call) -> bool:
    return call["call"] in ["kernel", "gemm", "memset"]


def launch_name(launch: Call) -> str:
    return str(launch.get("name", f"({launch['call']})"))


def second_step(calls: list[Call]) -> list[Call]:
    """Returns the launches of the second step, from one last update to the next. The first also loads the model."""
    launches = [call for call in calls if is_launch(call)]
    updates = [index for index, launch in enumerate(launches) if "adamw" in launch_name(launch)]
    if not updates or len(updates) % 2:
        sys.exit(f"Two steps should launch AdamW equally often, but the trace has {len(updates)} such launches.")
    return launches[updates[len(updates) // 2 - 1] + 1 : updates[-1] + 1]


def sampled_token(calls: list[Call]) -> list[Call]:
    """Returns the launches of the costliest token after the first, which also reads the prompt.

    The host downloads each token, so a token's launches are those between two downloads.
    """
    stretches: list[list[Call]] = []
    current: list[Call] = []
    for call in calls:
        if is_launch(call):
            current.append(call)
        elif call["call"] == "download" and current:
            stretches.append(current)
            current = []
    tokens = stretches[1 - SAMPLED_TOKENS :]
    # Every layer launches something for every token, so a shorter stretch is only a part of one.
    if len(stretches) < SAMPLED_TOKENS or any(len(token) < LAYERS for token in tokens):
        sys.exit(f"The trace of chat does not end in {SAMPLED_TOKENS} tokens with one download each.")
    return max(tokens, key=len)


def estimated_seconds(gemm: Call) -> float:
    """Prices a product by its arithmetic or by its memory traffic, whichever takes longer, and adds a launch."""
    m, n, k = gemm["m"], gemm["n"], gemm["k"]
    flops = 2 * m * n * k
    output_passes = 2 if gemm["reads_output"] else 1
    traffic = (m * k + k * n) * gemm["input_size"] + m * n * gemm["output_size"] * output_passes
    return float(gemm["batches"] * max(flops / FLOPS_PER_SECOND, traffic / BYTES_PER_SECOND) + SECONDS_PER_LAUNCH)


def frozen_seconds() -> float:
    """Prices the arithmetic of the frozen matrices alone: two FLOPs for each weight and token, forward and backward."""
    weights = sum(math.prod(shape) for shape in projection_shapes().values())
    return 2 * 2 * weights * ROWS * ROW_TOKENS / FLOPS_PER_SECOND


def print_kernels(columns: dict[str, list[Call]]) -> None:
    counts = [Counter(map(launch_name, launches)) for launches in columns.values()]
    print(f"| Kernel | {' | '.join(columns)} |")
    print("|---|" + "--:|" * len(columns))
    for name, _ in sum(counts, Counter[str]()).most_common():
        print(f"| `{name}` | {' | '.join(f'{count[name]:,}' for count in counts)} |")
    print()


def print_measures(measures: list[Measure]) -> None:
    print("| Measure | Found | Target, at most | |\n|---|--:|--:|---|")
    for measure in measures:
        value = f"{measure.value:,}" if isinstance(measure.value, int) else f"{measure.value:.3f}"
        print(f"| {measure.name} | {value} | {measure.target:,} | {'met' if measure.is_met() else 'MISSED'} |")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--kernels", action="store_true", help="also print the count for each kernel")
    arguments = parser.parse_args()
    fthost = arguments.fthost.resolve()

    # Reading a hole in a tmpfs takes no memory. On a disk it would fill the page cache with 16 GB of zeros.
    tmpfs = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=tmpfs) as model_folder:
        folder = Path(scratch)
        write_model(Path(model_folder))
        write_job(folder, model_folder)
        step = second_step(trace(fthost, folder, ["train", "train.json", "output_dir=adapter"]))
        in_4_bits = ["train", "train.json", "output_dir=quantized", "quantization_bit=4"]
        quantized_step = second_step(trace(fthost, folder, in_4_bits))
        token = sampled_token(trace(fthost, folder, ["chat", "chat.json"], typed="q " * PROMPT_WORDS + "\n"))

    cublas_seconds = sum(estimated_seconds(launch) for launch in step if launch["call"] == "gemm")
    measures = [
        Measure("Launches in a step", len(step), 2500),
        Measure("Separate `add` passes", sum(launch_name(launch) == "add" for launch in step), 150),
        Measure("Estimated time in cuBLAS, over that of the frozen products", cublas_seconds / frozen_seconds(), 1.2),
        Measure("Launches with `quantization_bit=4`", len(quantized_step), 3200),
        Measure("Launches for each sampled token, with an adapter", len(token), 700),
    ]
    print(f"Qwen3-8B with LoRA of rank {LORA_RANK}, on {ROWS} rows of {ROW_TOKENS:,} tokens\n")
    if arguments.kernels:
        print_kernels({"Step": step, "Step in 4 bits": quantized_step, "Sampled token": token})
    print_measures(measures)
    print(
        f"\nThe counts are exact. The ratio is of {1e3 * cublas_seconds:.0f} ms to {1e3 * frozen_seconds():.0f} ms,"
        " which are a roofline estimate and no measurement.\n"
        f"They assume {FLOPS_PER_SECOND / 1e12:.0f} TFLOP/s, {BYTES_PER_SECOND / 1e12:.0f} TB/s and"
        f" {1e6 * SECONDS_PER_LAUNCH:.0f} µs for each launch."
    )
    return all(measure.is_met() for measure in measures)


if __name__ == "__main__":
    sys.exit(not main())
