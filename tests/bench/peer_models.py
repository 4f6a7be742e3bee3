"""Save a Mamba-2 of 130M parameters with random weights in bf16, as FOLDER/mamba, with the config's tokenizer.

Usage: peer_models.py CONFIG FOLDER [f32]

With f32, it also saves copies in that type: FOLDER/mamba-f32, and the config's model as FOLDER/model-f32.
"""

import sys
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, Mamba2Config

config, folder, *f32 = sys.argv[1:]
name = yaml.safe_load(Path(config).read_text())["model_name_or_path"]


def save(model: torch.nn.Module, place: str) -> None:
    model.save_pretrained(Path(folder, place))
    AutoTokenizer.from_pretrained(name).save_pretrained(Path(folder, place))


torch.manual_seed(0)
# The sizes of state-spaces/mamba2-130m. Its chunks of 256 would slow the PyTorch path, and change no result.
sizes = dict(hidden_size=768, num_hidden_layers=24, num_heads=24, head_dim=64, n_groups=1, state_size=128)
mamba_config = Mamba2Config(**sizes, vocab_size=50288, tie_word_embeddings=True, chunk_size=32)
mamba = AutoModelForCausalLM.from_config(mamba_config)
save(mamba.to(torch.bfloat16), "mamba")
if f32:
    save(mamba.float(), "mamba-f32")
    save(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), "model-f32")
