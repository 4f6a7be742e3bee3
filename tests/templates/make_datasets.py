"""Write the rows that LLaMA-Factory 0.9.5 trains and evaluates on under packing, val_size and stage pt.

Run it in this folder after the other two scripts, in an environment that has LLaMA-Factory.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import get_train_args
from make_sentencepiece import WORDS, text
from transformers import AutoTokenizer

PT = {"stage": "pt", "cutoff_len": 24}
ADDED = {"add_bos_token": True, "added_tokens_decoder": {"420": {"content": "<|im_end|>", "special": True}}}
# Each has a tokenizer, changes to its tokenizer_config.json, and settings.
CASES = [
    ("bytelevel", {}, {"template": "chatml", "cutoff_len": 90, "packing": True}),
    ("bytelevel", {}, {"template": "empty", "cutoff_len": 60, "neat_packing": True, "preprocessing_batch_size": 4}),
    ("bytelevel", {}, {"template": "empty", "cutoff_len": 20, "val_size": 0.25, "seed": 7}),
    ("bytelevel", {}, {"template": "empty", "packing": True, "cutoff_len": 60, "val_size": 4}),
    ("bytelevel", {}, {"template": "empty", "cutoff_len": 20, "eval_dataset": "many", "max_samples": 2}),
    ("bytelevel", {}, PT | {"preprocessing_num_workers": 2, "preprocessing_batch_size": 3}),
    ("bytelevel", {}, PT | {"template": "llama3", "packing": True}),
    ("sentencepiece", {"add_bos_token": True}, PT | {"packing": False, "val_size": 2}),
    *[
        ("sentencepiece", {}, PT | {"template": name, "max_samples": 4})
        for name in ["qwen", "qwen3_nothink", "smollm2"]
    ],
    ("sentencepiece", {"tokenizer_class": "CodeLlamaTokenizer"}, PT | {"packing": False}),
    ("spm-bpe", {"tokenizer_class": "LlamaTokenizer"} | ADDED, PT),
    ("spm-bpe", {"tokenizer_class": "LlamaTokenizer"} | ADDED, PT | {"packing": False, "template": "chatml"}),
    ("spm-bpe", {"tokenizer_class": "LlamaTokenizer"}, {"template": "mistral", "cutoff_len": 40}),
]


def splits(name, changes, settings):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(name, f"{scratch}/model"))
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps((json.loads(config.read_text()) if config.exists() else {}) | changes))
        local = {"model_name_or_path": str(folder), "output_dir": f"{scratch}/out", "cache_dir": scratch}
        model, data, training, tuning, _ = get_train_args(
            {"dataset": "many", "dataset_dir": ".", "do_train": True, "use_cpu": True} | local | settings
        )
        tokenizer = AutoTokenizer.from_pretrained(folder)
        found = get_dataset(
            get_template_and_fix_tokenizer(tokenizer, data), model, data, training, tuning.stage, tokenizer
        )
        return [[unpadded(row) for row in found.get(key) or []] for key in ["train_dataset", "eval_dataset"]]


def unpadded(row):
    """Stage pt has no labels: they are its ids. A pack's padding is the run of zero positions at its end."""
    positions = row.get("position_ids") or range(len(row["input_ids"]))
    end = max(at for at, position in enumerate(positions) if position > 0) + 1
    starts = [at for at in range(end) if positions[at] == 0]
    parts = [after - at for at, after in zip(starts, starts[1:] + [end], strict=True)]
    return {"input_ids": row["input_ids"][:end], "labels": row.get("labels", row["input_ids"])[:end], "parts": parts}


def main():
    rng, words = random.Random(1), [word for word in WORDS if "<" not in word]
    rows = [{"instruction": text(rng, words)[:24], "input": "", "output": text(rng, words)[:16]} for _ in range(11)]
    Path("many.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    with open("datasets.jsonl", "w") as out:
        for name, changes, settings in CASES:
            case = {
                "tokenizer": name,
                "changes": changes,
                "settings": settings,
                "splits": splits(name, changes, settings),
            }
            print(json.dumps(case, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
