#!/usr/bin/env python3
"""Write the predictions and the scores that evaluation by generation must reproduce.

similarity.jsonl has pairs of texts, with jieba's words and LLaMA-Factory's ROUGE and BLEU for each.
prediction.json has runs of LLaMA-Factory on the tiny Llama, with their files and their evaluations.
Both need jieba, nltk and rouge_chinese beside LLaMA-Factory.
"""

import argparse
import contextlib
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jieba
import numpy as np
import yaml
from llamafactory.train.sft import workflow
from llamafactory.train.sft.metric import ComputeSimilarity
from llamafactory.train.tuner import run_exp
from make_reference import ROWS, Json

HERE = Path(__file__).resolve().parent

TEXTS = [
    "",
    " \n",
    "a",
    "The sum is 42.",
    "The sum of 17 and 25 is 42.\n",
    "A well-known e-mail address: first.last_name@example.org, v1.2.3 and 3.5% of 1,000.50.",
    "Is it C++, C# or c++? AT&T said a+b&c#d... and then.......nothing!",
    "First line.\n\nSecond line?\n\n- one\r\n- two\x1c\tthree",
    "the the the cat the cat",
    "Le café est chaud, très chaud. Ça va? Привет, мир! 😀",
    "你好",
    "水獭在哪里睡觉？有些睡在水里，有些睡在岸边的洞穴里。",
    "有些水獭睡在水里。“真的吗？”他问……她点了点头！",
    "小明硕士毕业于中国科学院计算所，后在杭研大厦研究大语言模型。",
    "我用Python3.11和C++写了2个well-known的程序，准确率是98.5%，阿Q也说好。",
    "日本語のテキストと㐀𠮷鿖，ＡＢＣ１２３　全角。",
]
PIECES = (
    "the cat sat a-b 3.14 x.y 50% C++ & _ -- ...... ? ! 。 ？ ” ， 我们 模型 训练 的 了 数据 北京 大学 é 㐀"
).split()


def peer_scores(prediction: str, label: str) -> list[float]:
    """Score one pair with LLaMA-Factory's own class, whose tokenizer here hands out the two texts."""
    texts = iter([[prediction], [label]])
    tokenizer = SimpleNamespace(pad_token_id=0, batch_decode=lambda *_, **__: next(texts))
    ids = np.zeros((1, 1), dtype=int)
    scores = ComputeSimilarity(tokenizer)(SimpleNamespace(predictions=ids, label_ids=ids))
    return [scores[name] for name in ("rouge-1", "rouge-2", "rouge-l", "bleu-4")]


def random_pairs(count: int) -> Iterator[tuple[str, str]]:
    """Pairs that share some of their pieces. Characters from the dictionary's words also form unknown words."""
    rng = random.Random(0)
    jieba.initialize()
    words = [word for word, frequency in jieba.dt.FREQ.items() if frequency > 200]

    def piece() -> str:
        text = rng.choice([rng.choice(PIECES), rng.choice(words), rng.choice(rng.choice(words))])
        return text + rng.choice(["", "", "", "", " ", " ", "\n"])

    for _ in range(count):
        label = [piece() for _ in range(rng.randrange(1, 20))]
        prediction = [kept if rng.random() < 0.7 else piece() for kept in label if rng.random() < 0.9]
        yield "".join(prediction), "".join(label)


def write_similarity(path: Path, random_count: int) -> None:
    # Each text meets itself, the empty text and its two neighbours.
    pairs = [(text, other) for n, text in enumerate(TEXTS) for other in (text, "", TEXTS[n - 1], (TEXTS * 2)[n + 1])]
    with path.open("w", encoding="utf-8") as out:
        for prediction, label in [*pairs, *random_pairs(random_count)]:
            case = dict(prediction=prediction, label=label, words=jieba.lcut(prediction))
            print(json.dumps(case | {"scores": peer_scores(prediction, label)}, ensure_ascii=False), file=out)


def chat(*texts: str, system: str = "") -> Json:
    messages = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
    return {"conversations": messages, "system": system}


FILES = {
    "chats.json": [
        chat("Name a colour.", "Green.", "Say hello in Chinese.", "你好"),
        chat("Add the numbers.\n17 and 25", "The sum is 42.", system="Be brief."),
        chat(ROWS[3][0], ROWS[3][2], "Name a colour.", "Some otters are brown, and some are grey."),
    ],
    "dataset_info.json": {
        "tiny": {"file_name": "tiny.json"},
        "chats": {
            "file_name": "chats.json",
            "formatting": "sharegpt",
            "columns": {"messages": "conversations", "system": "system"},
        },
    },
}
GREEDY = dict(predict_with_generate=True, do_sample=False, max_new_tokens=12)
PREDICT_ONLY = GREEDY | dict(do_train=False, do_predict=True, eval_dataset="tiny,chats", cutoff_len=256)
# In a longer run at this rate, differences in rounding would grow past the tolerance for losses.
LEARNS = dict(max_steps=12, warmup_steps=0, learning_rate=0.02, lr_scheduler_type="constant")
EVALUATES = dict(eval_dataset="tiny,chats", eval_strategy="steps", eval_steps=6, cutoff_len=256)
# During training LLaMA-Factory ignores max_new_tokens, so in these runs every reply must end by itself.
GENERATES = GREEDY | LEARNS | EVALUATES | dict(max_new_tokens=200)
RUNS = {
    "predict": PREDICT_ONLY,
    "truncated": PREDICT_ONLY | dict(cutoff_len=32),
    "default template": PREDICT_ONLY | dict(template="default"),
    "held out": GREEDY | dict(do_train=False, do_predict=True, val_size=3),
    "after training": GENERATES | dict(do_predict=True),
    "generation for each dataset": GENERATES | dict(eval_on_each_dataset=True),
    "accuracy": LEARNS | EVALUATES | dict(compute_accuracy=True),
    "accuracy for each dataset": LEARNS | EVALUATES | dict(compute_accuracy=True, eval_on_each_dataset=True),
}


def without_timings(metrics: Json) -> Json:
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "_per_second", "epoch"))}


def run_peer(keys: Json) -> Json:
    """Run the tiny Llama's train.yaml with these keys, in the current directory."""
    collator = workflow.SFTDataCollatorWith4DAttentionMask

    # While LLaMA-Factory trains, it pads prompts on the right, and so generates after the padding. Here no prompt is
    # padded, neither to a multiple of 8 nor to the longest in a batch.
    def without_padding(**arguments: Any) -> Any:
        return collator(**arguments | {"pad_to_multiple_of": None})

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(workflow, collator.__name__, without_padding):
        output = Path(scratch, "output")
        # LLaMA-Factory's eval_loss is a mean over batches, which is the mean over tokens only if there is one batch.
        batch_size = 1 if keys.get("predict_with_generate") else 16
        local = dict(output_dir=str(output), cache_dir=scratch, per_device_eval_batch_size=batch_size)
        run_exp(yaml.safe_load(Path("train.yaml").read_text()) | keys | local | dict(use_cpu=True, report_to="none"))
        run: Json = {"keys": keys, "evaluations": {}}
        if keys.get("do_predict"):
            lines = (output / "generated_predictions.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
            run["predictions"] = [json.loads(line) for line in lines]
            run["predict_results"] = without_timings(json.loads((output / "predict_results.json").read_text()))
        if "eval_strategy" in keys:
            # Each dataset has an entry of its own, and those of one step are merged here.
            for entry in json.loads((output / "trainer_state.json").read_text())["log_history"]:
                metrics = {name: value for name, value in without_timings(entry).items() if name.startswith("eval_")}
                if metrics:
                    run["evaluations"].setdefault(entry["step"], {}).update(metrics)
        return run


def write_predictions(path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = shutil.copytree(HERE / "llama", Path(scratch, "llama"))
        with contextlib.chdir(work):
            for name, contents in FILES.items():
                Path("data", name).write_text(json.dumps(contents))
            runs = {name: run_peer(keys) for name, keys in RUNS.items()}
    path.write_text(json.dumps({"files": FILES, "runs": runs}, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE, help="the folder to write to")
    parser.add_argument("--random-pairs", type=int, default=80, help="how many random pairs of texts to add")
    parser.add_argument("--only-similarity", action="store_true", help="do not write prediction.json")
    arguments = parser.parse_args()
    write_similarity(arguments.out / "similarity.jsonl", arguments.random_pairs)
    if not arguments.only_similarity:
        write_predictions(arguments.out.resolve() / "prediction.json")


if __name__ == "__main__":
    main()
