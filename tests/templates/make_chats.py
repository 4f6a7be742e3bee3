"""Write the tokens that LLaMA-Factory 0.9.5 gives a chat with tools, and a ranked pair, under each template.

Run it in this folder after make_fixtures.py, in an environment that has LLaMA-Factory. The chat is model-written.
"""

import copy
import json
from datetime import datetime
from unittest import mock

from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.data.processor import PairwiseDatasetProcessor, SupervisedDatasetProcessor
from llamafactory.data.template import TEMPLATES as REGISTERED
from llamafactory.hparams import DataArguments
from make_fixtures import TEMPLATES
from transformers import AutoTokenizer

PROPERTIES = {
    "port": {"type": "string", "description": "Its name, as in \"Le Havre\""},
    "days": {"type": "array", "items": {"type": "integer"}},
    "unit": {"type": "string", "enum": ["m", "ft"]},
}
TIDE = {"name": "tide", "description": "Marée", "parameters": {"properties": PROPERTIES, "required": ["port"]}}
TOOLS = [{"type": "function", "function": TIDE}, {"name": "time", "parameters": {"type": "object", "properties": {}}}]
CALL = {"name": "tide", "arguments": {"port": "Brest", "days": [1, 2]}}
SAID = [("user", "When is high tide?"), ("function", json.dumps(CALL)), ("observation", "6:10"), ("assistant", "Soon.")]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": SAID[0][1]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "a", "content": SAID[2][1]},
    {"role": "assistant", "content": SAID[3][1]},
]
PAIR = {"instruction": "Is the coffee hot?", "chosen": "Yes.", "rejected": "The coffee is not hot, and it never was."}


def processed(kind, template_name, cutoff_len, prompt, response, system="", tools=""):
    tokenizer = AutoTokenizer.from_pretrained("bytelevel")
    arguments = DataArguments(template=template_name, cutoff_len=cutoff_len)
    with mock.patch.dict(REGISTERED, copy.deepcopy({template_name: REGISTERED[template_name]})):
        template = get_template_and_fix_tokenizer(tokenizer, arguments)
    prompt, response = ([{"role": role, "content": text} for role, text in said] for said in (prompt, response))
    row = dict(_prompt=prompt, _response=response, _system=system, _tools=tools, _images=[], _videos=[], _audios=[])
    with mock.patch("llamafactory.data.tool_utils.datetime", now=lambda: datetime(2024, 7, 26)):
        found = kind(template, tokenizer, None, arguments).preprocess_dataset({k: [v] for k, v in row.items()})
    return {key: values[0] for key, values in found.items()}


def shown(found, prefix=""):
    return {"tokens": found[prefix + "input_ids"], "trained": sum(x != -100 for x in found[prefix + "labels"][1:])}


with open("chats.jsonl", "w") as out:
    print(json.dumps({"messages": MESSAGES, "tools": TOOLS}), json.dumps(PAIR), sep="\n", file=out)
    for name in TEMPLATES:
        chat = processed(SupervisedDatasetProcessor, name, 4096, SAID[:-1], SAID[-1:], "Be brief.", json.dumps(TOOLS))
        replies = [("assistant", PAIR[side]) for side in ("chosen", "rejected")]
        pair = processed(PairwiseDatasetProcessor, name, 40, [("user", PAIR["instruction"])], replies)
        case = {"template": name, "chat": shown(chat), "pair": [shown(pair, "chosen_"), shown(pair, "rejected_")]}
        print(json.dumps(case, separators=(",", ":")), file=out)
