"""Save the chatglm3 reference model and its adapter again, as PyTorch `.bin` files. Run it in this folder."""

import json
import os
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import load_file


class Command:
    """Leaves a file behind if its pickle is ever executed."""

    def __reduce__(self):
        return os.system, ("touch executed",)


def main():
    tensors = sorted(load_file("../reference/chatglm3/model/model.safetensors").items())
    # One shard has views of a single storage, and the other parameters and a module's metadata.
    first, second = tensors[:8], tensors[8:]
    storage = torch.cat([tensor.flatten() for _, tensor in first]).split([tensor.numel() for _, tensor in first])
    shards = [
        {name: part.view_as(tensor) for (name, tensor), part in zip(first, storage, strict=True)},
        OrderedDict((name, torch.nn.Parameter(tensor)) for name, tensor in second),
    ]
    shards[0]["command"] = Command()
    shards[1]._metadata = OrderedDict(transformer={"version": 1})
    files = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    where = {}
    for file, shard in zip(files, shards, strict=True):
        torch.save(shard, file)
        where |= dict.fromkeys(shard, file)
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": where}) + "\n")
    torch.save(load_file("../reference/chatglm3/adapter/adapter_model.safetensors"), "adapter_model.bin")
    save_rare_layouts(dict(tensors))
    save_tower()


def save_rare_layouts(tensors):
    """Each of these files holds the whole model, with matrices that lie transposed in their storages."""

    def strided(tensor):
        return tensor.t().contiguous().t() if tensor.dim() == 2 else tensor

    Path("layouts").mkdir(exist_ok=True)
    legacy = {"transformer.rotary_pos_emb.inv_freq": torch.ones(3, dtype=torch.bool)}
    legacy |= {name: strided(tensor) for name, tensor in tensors.items()}
    torch.save(legacy, "layouts/legacy.bin", _use_new_zipfile_serialization=False)
    doubles = {name: strided(tensor.double() if "layernorm" in name else tensor) for name, tensor in tensors.items()}
    for tensor in doubles.values():
        tensor.note = "PyTorch pickles a tensor with attributes differently"
    torch.save(doubles, "layouts/attributes.bin")


def save_tower():
    """These tensors of a vision tower are never loaded, and an export has to copy them."""
    tensors = {
        "model.visual.transposed": torch.arange(6, dtype=torch.int16).view(2, 3).t(),
        "model.visual.scalar": torch.tensor(0.1, dtype=torch.float64),
        "model.visual.empty": torch.zeros(0, 7, dtype=torch.uint8),
    }
    torch.save(tensors, "layouts/tower.bin")


if __name__ == "__main__":
    main()
