"""Gives each kernel's time in a layer of experts and in a layer of gated DeltaNet, which Qwen3-8B has neither of."""

import shutil
import threading
from dataclasses import asdict, replace

from .. import random_model
from ..check import Check
from ..profiler import Profiler, examples
from ..random_model import Tensors
from ..workload import Shape, Workload
from .profile import PROMPT_LEN, record_profile
from .sampling import OPTIONS

Config = dict[str, object]

# A small vocabulary and two layers leave little but the kernels in question.
VOCAB_SIZE = 4096
LAYERS = 2
SAMPLED_TOKENS = 4
SAMPLED_SEQUENCES = 16


def common_tensors(shape: Shape, of_layer: Tensors) -> Tensors:
    """Returns a model's tensors, given those of a layer's two blocks."""
    hidden = shape.hidden_size
    of_layer = of_layer | {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    tensors = {f"model.layers.{layer}.{name}": dims for layer in range(LAYERS) for name, dims in of_layer.items()}
    table = [shape.vocab_size, hidden]
    return tensors | {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": [hidden]}


def matrices_of(shape: Shape, block: str) -> Tensors:
    matrices = random_model.layer_matrices(shape)
    return {f"{module}.weight": dims for module, dims in matrices.items() if module.startswith(block)}


def experts_model(workload: Workload, shape: Shape) -> tuple[Config, Tensors]:
    """At full size, the layers are those of Qwen3-30B-A3B."""
    experts, top_k, width = (128, 8, 768) if workload.is_full_size else (4, 2, 64)
    if workload.is_full_size:
        shape = replace(shape, hidden_size=2048, num_key_value_heads=4)
    hidden = shape.hidden_size
    config = {"model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    of_layer = matrices_of(shape, "self_attn") | {
        "self_attn.q_norm.weight": [shape.head_dim],
        "self_attn.k_norm.weight": [shape.head_dim],
        "mlp.gate.weight": [experts, hidden],
        "mlp.experts.gate_up_proj": [experts, 2 * width, hidden],
        "mlp.experts.down_proj": [experts, hidden, width],
    }
    return asdict(shape) | config | {"moe_intermediate_size": width}, common_tensors(shape, of_layer)


def delta_model(workload: Workload, shape: Shape) -> tuple[Config, Tensors]:
    """At full size, the layers are those of Qwen3.5-9B."""
    key_heads, value_heads, head_dim = (16, 32, 128) if workload.is_full_size else (1, 2, 16)
    hidden = shape.hidden_size
    channels = (2 * key_heads + value_heads) * head_dim
    config = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * LAYERS,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "linear_conv_kernel_dim": 4,
    }
    of_layer = matrices_of(shape, "mlp") | {
        "linear_attn.in_proj_qkv.weight": [channels, hidden],
        "linear_attn.in_proj_z.weight": [value_heads * head_dim, hidden],
        "linear_attn.in_proj_b.weight": [value_heads, hidden],
        "linear_attn.in_proj_a.weight": [value_heads, hidden],
        "linear_attn.conv1d.weight": [channels, 1, 4],
        "linear_attn.A_log": [value_heads],
        "linear_attn.dt_bias": [value_heads],
        "linear_attn.norm.weight": [head_dim],
        "linear_attn.out_proj.weight": [hidden, value_heads * head_dim],
    }
    return asdict(shape) | config, common_tensors(shape, of_layer)


def run(check: Check) -> None:
    workload = check.workload
    shape = replace(workload.shape, num_hidden_layers=LAYERS, vocab_size=min(workload.shape.vocab_size, VOCAB_SIZE))
    for name, describe in [("experts", experts_model), ("DeltaNet", delta_model)]:
        config, tensors = describe(workload, shape)
        folder = check.scratch / name
        random_model.write_config_and_tokenizer(folder / "model", config, shape.vocab_size)
        random_model.write_safetensors(folder / "model/model.safetensors", tensors, threading.Event())
        # The leanest plan would cut the tokens into small chunks, which leave each expert only a few rows.
        keys = {"bf16": True, "cutoff_len": workload.row_len, "memory_budget": workload.families_budget}
        profiler = Profiler(check, folder, {"model_name_or_path": "model", **keys})

        row = examples(random_model.random_ids(shape, 1, workload.row_len))
        record_profile(check, f"{name}, forward and backward", profiler.profile(["forward_backward", row]))
        prompts = random_model.random_ids(shape, SAMPLED_SEQUENCES, PROMPT_LEN)
        options = OPTIONS | {"max_new_tokens": SAMPLED_TOKENS, "stop": []}
        record_profile(check, f"{name}, sampling", profiler.profile(["sample", prompts, options]))
        profiler.guest.close()
        shutil.rmtree(folder)
