"""Write rope.jsonl: the frequencies and attention factors that transformers gives for some configs.

A line with "key" has LLaMA-Factory's rope_scaling applied first. Run this in the folder that it is in.
"""

import copy
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers as hf
from llamafactory.extras.constants import RopeScaling
from llamafactory.model.model_utils.rope import configure_rope
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Json = dict[str, Any]

BASE = dict(
    model_type="llama", vocab_size=9, hidden_size=48, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=2, max_position_embeddings=8192, rope_theta=50000.0,
)  # fmt: skip
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=2048)
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=2.0, high_freq_factor=5.0, original_max_position_embeddings=1000
)
YARN_OPTIONS: list[Json] = [
    {},
    dict(rope_theta=100.0),
    dict(factor=None),
    dict(factor=0.5),
    dict(attention_factor=0.8, mscale=2.0, mscale_all_dim=1.0),
    dict(mscale=0.7, mscale_all_dim=1.5),
    dict(mscale=0.7),
    dict(mscale=0.7, mscale_all_dim=0),
    dict(beta_fast=8, beta_slow=2),
    dict(beta_fast=0, beta_slow=None),
    dict(beta_fast=4, beta_slow=4, truncate=False),
    dict(beta_fast=1000, beta_slow=1e-9),
    dict(truncate=False),
    dict(truncate=None),
]


def longrope(pairs: int, **options: Any) -> Json:
    short_factor = [1 + pair / 8 for pair in range(pairs)]
    return dict(type="longrope", short_factor=short_factor, long_factor=list(range(2, pairs + 2))) | options


CONFIGS: list[Json] = [
    *(dict(rope_parameters=YARN | options) for options in YARN_OPTIONS),
    dict(rope_scaling=dict(type="yarn", factor=4.0)),
    dict(rope_scaling=YARN, original_max_position_embeddings=512),
    dict(rope_scaling={}, rope_parameters=YARN),
    dict(rope_scaling=longrope(12)),
    dict(rope_parameters=longrope(12, original_max_position_embeddings=512)),
    dict(rope_parameters=longrope(12, original_max_position_embeddings=512, factor=3.0)),
    dict(rope_parameters=longrope(12, attention_factor=1.5)),
    dict(model_type="phi3", rope_scaling=longrope(12, original_max_position_embeddings=512)),
    dict(model_type="phi3", rope_scaling=longrope(12, type="yarn"), original_max_position_embeddings=512),
    dict(model_type="phi3", rope_scaling=longrope(9), partial_rotary_factor=0.75),
    dict(model_type="phi3", rope_parameters=longrope(3, partial_rotary_factor=0.25)),
    dict(model_type="ministral3", head_dim=24),
]
# Each has a config, the value of the key, and the cutoff_len. LLaMA-Factory has no cutoff_len in a chat.
KEYS: list[tuple[Json, str, int | None]] = [
    ({}, "yarn", 8193),
    ({}, "yarn", 3 * 8192),
    ({}, "yarn", None),
    ({}, "linear", 20000),
    ({}, "llama3", 40000),
    (dict(rope_scaling=LLAMA3), "yarn", 2500),
    (dict(rope_scaling=LLAMA3), "yarn", 1000),
    (dict(rope_scaling=dict(type="linear", factor=4.0)), "linear", 10000),
    (dict(rope_parameters=YARN | dict(rope_theta=100.0, attention_factor=0.8, truncate=False)), "yarn", 5000),
]


def load(config: Json) -> Any:
    return hf.AutoConfig.for_model(**copy.deepcopy(config))


def with_key(config: Json, value: str, cutoff_len: int | None) -> Any:
    """configure_rope is written for transformers 4, where rope_theta stands apart and a length may be a float."""
    loaded = load(config)
    max_positions = loaded.max_position_embeddings
    changed = SimpleNamespace(rope_scaling=loaded.rope_parameters, max_position_embeddings=max_positions)
    configure_rope(changed, SimpleNamespace(rope_scaling=RopeScaling(value), model_max_length=cutoff_len))
    loaded.rope_parameters = changed.rope_scaling | dict(rope_theta=loaded.rope_parameters["rope_theta"])
    loaded.max_position_embeddings = int(changed.max_position_embeddings)
    return loaded


def describe(loaded: Any) -> Json:
    rope_type = loaded.rope_parameters["rope_type"]
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](loaded)
    facts = dict(frequencies=frequencies.tolist(), attention_factor=attention_factor)
    if rope_type == "longrope":
        original_len = loaded.rope_parameters["original_max_position_embeddings"]
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](loaded, seq_len=original_len + 1)
        facts |= dict(long_frequencies=long_frequencies.tolist(), longest_short_sequence=original_len)
    return facts


def main() -> None:
    lines = [dict(config=BASE | config) | describe(load(BASE | config)) for config in CONFIGS]
    for config, value, cutoff_len in KEYS:
        inputs = dict(config=BASE | config, key=value, cutoff_len=cutoff_len)
        lines.append(inputs | describe(with_key(BASE | config, value, cutoff_len)))
    Path("rope.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
