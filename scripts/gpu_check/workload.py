"""The sizes of the work that is timed: Qwen3-8B's, and tiny ones for trying the script."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """The sizes of a Qwen3 model, under the names that its config.json gives them."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    # Whether the work fills a GPU, so that its rates mean something.
    is_full_size: bool

    # Training takes `steps` optimizer steps, each on the same `rows` rows of `row_len` tokens.
    lora_rank: int
    rows: int
    row_len: int
    steps: int

    # Sampling is timed for each of these numbers of sequences.
    sequence_counts: tuple[int, ...]
    prompt_len: int
    new_tokens: int

    # `offload` loads its model up to six times, so it takes only this many of the layers.
    offload_layers: int
    # `attention` launches its kernels on as many tokens as the longest of these rows has. Its heads are together
    # about `attention_width` wide.
    attention_row_lens: tuple[int, ...]
    attention_width: int
    # The `memory_budget` of the trainers of `families`.
    families_budget: str
    # A pattern for the names of the reference families that `parity` trains.
    parity_families: str
    # The number of runs that `repeat` makes, and of steps in each.
    repeats: int
    repeat_steps: int


FULL = Workload(
    name="Qwen3-8B's shape",
    shape=Shape(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
    ),
    is_full_size=True,
    lora_rank=16,
    rows=2,
    row_len=2048,
    steps=10,
    sequence_counts=(1, 16, 256),
    prompt_len=128,
    new_tokens=64,
    offload_layers=6,
    attention_row_lens=(2048, 16384),
    attention_width=4096,
    families_budget="8GiB",
    parity_families="*",
    repeats=20,
    repeat_steps=20,
)

SMALL = Workload(
    name="a tiny model",
    shape=Shape(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        vocab_size=320,
    ),
    is_full_size=False,
    lora_rank=16,
    rows=2,
    row_len=32,
    steps=3,
    sequence_counts=(1, 3),
    prompt_len=8,
    new_tokens=4,
    offload_layers=3,
    attention_row_lens=(16, 32),
    attention_width=256,
    families_budget="1GiB",
    parity_families="qwen3",
    repeats=2,
    repeat_steps=1,
)
