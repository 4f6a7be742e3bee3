"""Writes a Qwen3 model and a LoRA adapter with random weights, in the files that fthost and transformers both read."""

import functools
import json
import math
import os
import random
import statistics
import struct
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from . import Failure
from .workload import Shape

# The shape of each tensor of a file, by its name.
Tensors = dict[str, list[int]]

BF16_BYTES = 2
# transformers initializes Qwen3's matrices with this standard deviation.
WEIGHT_STD = 0.02
# Drawing billions of values would take Python many minutes, so each matrix goes round one pool of this many, from a
# start of its own. The number is prime and above any number of rows, so no two rows of a matrix are equal.
POOL_VALUES = 1_048_573
WRITER_THREADS = 4
END_TOKEN = "<end>"


def to_bf16(value: float) -> bytes:
    """Keeps the upper half of the value's f32 bits."""
    return struct.pack("<f", value)[BF16_BYTES:]


@functools.cache
def value_pool() -> bytes:
    levels = [to_bf16(level) for level in statistics.NormalDist(0, WEIGHT_STD).quantiles(4096)]
    return b"".join(random.Random(0).choices(levels, k=POOL_VALUES))


def write_safetensors(path: Path, tensors: Tensors, stop: threading.Event) -> None:
    """Writes random matrices and vectors of ones, in bf16. It gives up soon after `stop` is set."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dims in tensors.items():
        size = BF16_BYTES * math.prod(dims)
        header[name] = {"dtype": "BF16", "shape": dims, "data_offsets": [offset, offset + size]}
        offset += size
    header_text = json.dumps(header).encode()
    header_text += b" " * (-len(header_text) % 8)

    pool = memoryview(value_pool())
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header_text)) + header_text)
        for name, dims in tensors.items():
            if len(dims) == 1:
                file.write(to_bf16(1.0) * dims[0])
                continue
            start = BF16_BYTES * random.Random(name).randrange(POOL_VALUES)
            remaining = BF16_BYTES * math.prod(dims)
            while remaining:
                if stop.is_set():
                    raise Failure("the weights were not written in time; set TMPDIR to a folder on a faster disk")
                remaining -= file.write(pool[start : start + remaining])
                start = 0
        # Otherwise the system would write the pages out later, while something is being timed.
        file.flush()
        os.fsync(file.fileno())


def layer_matrices(shape: Shape) -> Tensors:
    """Returns `[outputs, inputs]` of each linear layer of a decoder layer."""
    hidden = shape.hidden_size
    query_width = shape.num_attention_heads * shape.head_dim
    key_width = shape.num_key_value_heads * shape.head_dim
    return {
        "self_attn.q_proj": [query_width, hidden],
        "self_attn.k_proj": [key_width, hidden],
        "self_attn.v_proj": [key_width, hidden],
        "self_attn.o_proj": [hidden, query_width],
        "mlp.gate_proj": [shape.intermediate_size, hidden],
        "mlp.up_proj": [shape.intermediate_size, hidden],
        "mlp.down_proj": [hidden, shape.intermediate_size],
    }


def shards(shape: Shape) -> dict[str, Tensors]:
    """Returns the tensors of each file. Each layer has its own file, so that a shallower model can share the files."""
    hidden = shape.hidden_size
    files = {
        "embedding.safetensors": {"model.embed_tokens.weight": [shape.vocab_size, hidden]},
        "head.safetensors": {"model.norm.weight": [hidden], "lm_head.weight": [shape.vocab_size, hidden]},
    }
    modules = layer_matrices(shape) | {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_norm": [shape.head_dim],
        "self_attn.k_norm": [shape.head_dim],
    }
    for layer in range(shape.num_hidden_layers):
        tensors = {f"model.layers.{layer}.{module}.weight": dims for module, dims in modules.items()}
        files[f"layer-{layer}.safetensors"] = tensors
    return files


def weight_bytes(shape: Shape) -> int:
    return BF16_BYTES * sum(math.prod(dims) for tensors in shards(shape).values() for dims in tensors.values())


def random_ids(shape: Shape, rows: int, length: int) -> list[list[int]]:
    """Returns rows of token ids, which are the same on every call. None is id 0, the end token."""
    generator = random.Random(length)
    return [[generator.randrange(1, shape.vocab_size) for _ in range(length)] for _ in range(rows)]


def to_text(ids: list[int]) -> str:
    """Returns the text that the model's tokenizer turns into `ids`."""
    return " ".join(f"w{token}" for token in ids)


def write_description(folder: Path, shape: Shape) -> None:
    """Writes all of a model's files but the weights."""
    config = asdict(shape) | {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    weight_map = {name: file for file, tensors in shards(shape).items() for name in tensors}
    index = {"metadata": {"total_size": weight_bytes(shape)}, "weight_map": weight_map}
    write_config_and_tokenizer(folder, config, shape.vocab_size)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_config_and_tokenizer(folder: Path, config: Mapping[str, object], vocab_size: int) -> None:
    # fthost samples only among its tokenizer's ids. With fewer than the model has, it would do less than its peer.
    vocabulary = {END_TOKEN: 0} | {to_text([token]): token for token in range(1, vocab_size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": END_TOKEN},
    }
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN},
    }
    folder.mkdir(parents=True)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))


def write_model(folder: Path, shape: Shape, stop: threading.Event) -> None:
    write_description(folder, shape)
    value_pool()  # The threads would otherwise each draw it.
    with ThreadPoolExecutor(WRITER_THREADS) as threads:
        writes = [threads.submit(write_safetensors, folder / file, part, stop) for file, part in shards(shape).items()]
    for write in writes:
        write.result()


def link_first_layers(folder: Path, whole_model: Path, shape: Shape, layers: int) -> None:
    """Makes a model of the first `layers` layers of `whole_model`, with hard links in place of copies."""
    shallow = replace(shape, num_hidden_layers=layers)
    write_description(folder, shallow)
    for file in shards(shallow):
        os.link(whole_model / file, folder / file)


def write_adapter(folder: Path, shape: Shape, rank: int, stop: threading.Event) -> None:
    """Writes an adapter for every linear layer but the head. Its B matrices are not zero, so it changes the logits."""
    tensors: Tensors = {}
    for layer in range(shape.num_hidden_layers):
        for module, (outputs, inputs) in layer_matrices(shape).items():
            prefix = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{prefix}.lora_A.weight"] = [rank, inputs]
            tensors[f"{prefix}.lora_B.weight"] = [outputs, rank]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "lora_dropout": 0.0,
        "target_modules": [module.split(".")[1] for module in layer_matrices(shape)],
    }
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_safetensors(folder / "adapter_model.safetensors", tensors, stop)
