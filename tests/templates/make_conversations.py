"""Write conversations in each kind of file, with the ids and labels that LLaMA-Factory and transformers give them.

Run it in this folder after make_fixtures.py, in an environment that has LLaMA-Factory. The rows are model-written.
"""

import copy
import json
import shutil
import tempfile
from datetime import datetime
from pathlib import Path
from unittest import mock

import pyarrow.feather
from datasets import Dataset, DatasetDict
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.data.template import TEMPLATES as REGISTERED
from llamafactory.hparams import get_train_args
from transformers import AutoTokenizer

TOOLS = [{"name": "tide", "description": "Marée", "parameters": {"type": "object", "properties": {"port": {}}}}]
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
THOUGHT = "<think>\nIt is hot.\n</think>\n\n"
CHATS = [
    [("human", "Le café?"), ("gpt", THOUGHT + "你好"), ("human", "And the next?"), ("gpt", "Red.")],
    [("system", "Be brief."), ("human", "Count."), ("gpt", "One."), ("human", "More."), ("gpt", THOUGHT + "Two.")],
    [("human", "Tide?"), ("function_call", THOUGHT + json.dumps(CALL)), ("observation", "6:10"), ("gpt", "Soon.")],
    [("human", "Out of turn."), ("human", "So it is dropped.")],
]
OTHERS = "chatml_de deepseek3 fewshot llama2_zh ministral openchat smollm vicuna yi zephyr".split()
SETTINGS = [
    {"template": "qwen3"},
    {"template": "qwen3", "enable_thinking": False},
    {"template": "qwen3", "enable_thinking": None, "cutoff_len": 100},
    {"template": "qwen3", "mask_history": True},
    {"template": "qwen3", "mask_history": True, "preserve_thinking": True, "max_samples": 2},
    {"template": "deepseekr1", "max_samples": 2},
    {"template": "llama3", "cutoff_len": 120},
    {"template": "empty", "dataset": "drawn", "cutoff_len": 12, "seed": 3},
    *[{"template": name, "max_samples": 2} for name in OTHERS],
]
FOLDER = Path("conversations")


def write_files():
    tools = ["", "", json.dumps(TOOLS), ""]
    chats = [[{"from": role, "value": text} for role, text in chat] for chat in CHATS]
    rows = Dataset.from_dict({"conversations": chats, "tools": tools})
    shutil.rmtree(FOLDER, ignore_errors=True)
    rows.to_json(FOLDER / "rows.jsonl", force_ascii=False)
    rows.to_parquet(FOLDER / "rows.parquet")
    pyarrow.feather.write_feather(rows.data.table, FOLDER / "rows.arrow")
    DatasetDict({"train": rows}).save_to_disk(FOLDER / "saved", num_shards={"train": 2})
    columns = {"messages": "conversations", "tools": "tools"}
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "columns": columns}
    (FOLDER / "dataset_info.json").write_text(json.dumps({"rows": entry, "drawn": entry | {"num_samples": 9}}) + "\n")


def named(settings):
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(REGISTERED, copy.deepcopy(REGISTERED)):
        local = {"model_name_or_path": "bytelevel", "output_dir": scratch, "cache_dir": scratch, "use_cpu": True}
        model, data, training, _, _ = get_train_args({"dataset_dir": str(FOLDER), "do_train": True} | local | settings)
        tokenizer = AutoTokenizer.from_pretrained("bytelevel")
        with mock.patch("llamafactory.data.tool_utils.datetime", now=lambda: datetime(2024, 7, 26)):
            template = get_template_and_fix_tokenizer(tokenizer, data)
            found = get_dataset(template, model, data, training, "sft", tokenizer)["train_dataset"]
        return [{key: row[key] for key in ["input_ids", "labels"]} for row in found]


def own(chat):
    def message(role, text):
        if role == "function_call":
            return {"role": "assistant", "content": THOUGHT, "tool_calls": [{"function": CALL}]}
        return {"role": {"human": "user", "gpt": "assistant", "observation": "tool"}.get(role, role), "content": text}

    found = AutoTokenizer.from_pretrained("bytelevel").apply_chat_template(
        [message(*said) for said in chat],
        tools=TOOLS if chat is CHATS[2] else None,
        chat_template=Path("own/thinking.jinja").read_text(),
        return_assistant_tokens_mask=True,
    )
    pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
    return {"input_ids": found["input_ids"], "labels": [token if mask else -100 for token, mask in pairs]}


write_files()
with open("conversations.jsonl", "w") as out:
    cases = [(settings, named(settings)) for settings in [{"dataset": "rows"} | more for more in SETTINGS]]
    for settings, examples in [*cases, ({"dataset": "rows"}, [own(chat) for chat in CHATS[:3]])]:
        print(json.dumps({"settings": settings, "examples": examples}, separators=(",", ":")), file=out)
