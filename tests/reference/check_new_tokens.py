#!/usr/bin/env python3
"""Check new tokens against transformers, LLaMA-Factory and llama.cpp.

- tokenizers: transformers gets the same ids from the files that fthost saves as from adding the tokens itself.
- adapters: LLaMA-Factory and fthost get the same loss from each other's adapters for a grown vocabulary.
- teaching: a real model that is taught a special token says it after export, in transformers and in llama.cpp.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import yaml

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "templates"))

import make_new_tokens  # noqa: E402

Keys = dict[str, Any]
LOSS_TOLERANCE = 1e-5
TOKEN = "<|answer|>"
# These are enough to outgrow the embedding of every reference.
TINY_TOKENS = {"add_tokens": ",".join(f"<{index}>" for index in range(20)) + ",otters", "add_special_tokens": TOKEN}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
HELD_OUT_QUESTION = "What is the capital of Spain?"


def run_fthost(fthost: Path, command: str, keys: Keys) -> Any:
    Path("config.json").write_text(json.dumps(keys))
    done = subprocess.run([fthost, command, "config.json", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def in_scratch_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        yield


def check_tokenizers(arguments: argparse.Namespace) -> None:
    tokens = {"add_tokens": make_new_tokens.TOKENS, "add_special_tokens": make_new_tokens.SPECIAL_TOKENS}
    count = 0
    with contextlib.chdir(HERE.parent / "templates"):
        for name, folder in make_new_tokens.tokenizer_folders():
            expected = make_new_tokens.with_new_tokens(folder)
            model_type = json.loads((folder / "config.json").read_text())["model_type"]
            for file in ("config.json", "model.safetensors"):
                shutil.copy(HERE / model_type / "model" / file, folder)
            with in_scratch_folder():
                keys = {"model_name_or_path": str(folder), "export_dir": "merged", "template": "empty"}
                run_fthost(arguments.fthost, "export", keys | tokens)
                saved = hf.AutoTokenizer.from_pretrained("merged")
            assert saved.encode(make_new_tokens.TEXT) == expected.encode(make_new_tokens.TEXT), name
            assert saved.get_vocab() == expected.get_vocab(), name
            # Loading makes every token with a role special, even one that was added again as an ordinary token.
            for token_id in expected.added_tokens_decoder.keys() - set(expected.all_special_ids):
                assert saved.added_tokens_decoder[token_id] == expected.added_tokens_decoder[token_id], name
            assert saved.special_tokens_map == expected.special_tokens_map, name
            count += 1
    print(f"tokenizers: transformers reads the same tokens from all {count} saved tokenizers", flush=True)


def run_llamafactory(keys: Keys) -> float:
    """Returns the evaluation's loss."""
    from llamafactory.train.tuner import run_exp

    quiet = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "log_level": "error"}
    with contextlib.redirect_stdout(None):
        run_exp(keys | quiet)
    return float(json.loads(Path(keys["output_dir"], "eval_results.json").read_text())["eval_loss"])


def check_adapters_of(fthost: Path, family: str) -> None:
    shutil.copytree(HERE / family / "model", "model")
    rows = [{"instruction": "Who swims?", "input": text, "output": f"otters{TOKEN}"} for text in ("", "In rivers.")]
    Path("data").mkdir()
    Path("data/tiny.json").write_text(json.dumps(rows))
    shutil.copy(HERE / "llama/data/dataset_info.json", "data")
    training = yaml.safe_load((HERE / "llama/train.yaml").read_text()) | TINY_TOKENS
    training |= {"adapter_name_or_path": None, "max_steps": 3, "overwrite_output_dir": True, "save_strategy": "no"}
    training |= {"do_eval": True, "eval_dataset": "tiny", "per_device_eval_batch_size": 2}
    scoring = training | {"do_train": False, "adapter_name_or_path": "output", "output_dir": "scores"}

    def compare(what: str, trained: float, loaded: float) -> None:
        print(f"adapters: {family}, {what}: trained {trained:.6f}, loaded {loaded:.6f}", flush=True)
        assert abs(trained - loaded) < LOSS_TOLERANCE
        shutil.rmtree("output")

    for keys in ({}, {"additional_target": "embed_tokens"}, {"additional_target": "lm_head"}):
        trained = run_llamafactory(training | keys)
        without_tokens = scoring | dict.fromkeys(TINY_TOKENS)
        compare(f"LLaMA-Factory's with {keys}", trained, run_fthost(fthost, "train", without_tokens)["eval_loss"])
    for keys in ({}, {"trainable_tokens": "new"}):
        trained = run_fthost(fthost, "train", training | keys)["eval_loss"]
        compare(f"fthost's with {keys}", trained, run_llamafactory(scoring))


def check_adapters(arguments: argparse.Namespace) -> None:
    for family in ("llama", "llama3", "gemma4_text"):
        with in_scratch_folder():
            check_adapters_of(arguments.fthost, family)


def reply_of_transformers(folder: str) -> str:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = [{"role": "user", "content": HELD_OUT_QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :].tolist()
    assert tokenizer.convert_tokens_to_ids(TOKEN) in ids, tokenizer.decode(ids)
    return str(tokenizer.decode(ids))


def reply_of_llama_cpp(programs: Path, file: str) -> str:
    options = "--jinja --single-turn --special --no-display-prompt --temp 0 --predict 8 --ctx-size 128 --threads 1"
    command = [programs / "llama-completion", "--model", file, "--prompt", HELD_OUT_QUESTION, "--offline"]
    done = subprocess.run(command + options.split(), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 and TOKEN in done.stdout, done.stdout + done.stderr[-3000:]
    return done.stdout.strip()


def check_teaching(arguments: argparse.Namespace) -> None:
    rows = [
        {"instruction": f"What is the capital of {country}?", "output": f"{TOKEN}{capital}"}
        for country, capital in CAPITALS.items()
    ]
    model = {"model_name_or_path": arguments.model}
    training = {"do_train": True, "dataset": "rows.json", "add_special_tokens": TOKEN, "output_dir": "taught"}
    training |= {"cutoff_len": 64, "per_device_train_batch_size": 2, "max_steps": 12, "logging_steps": 1}
    training |= {"learning_rate": 2e-3, "lr_scheduler_type": "constant"}
    export = {"adapter_name_or_path": "taught", "export_dir": "merged"}
    for keys in ({}, {"trainable_tokens": "new"}):
        with in_scratch_folder():
            Path("rows.json").write_text(json.dumps(rows))
            report = run_fthost(arguments.fthost, "train", model | training | keys)
            first, *_, last = (entry["loss"] for entry in report["log_history"])
            print(f"teaching with {keys}: loss {first:.3f} to {last:.3f} in {report['planned_bytes'] >> 20} MiB")
            run_fthost(arguments.fthost, "export", model | export)
            print(f"  transformers: {reply_of_transformers('merged')!r}", flush=True)
            shutil.rmtree("merged")
            run_fthost(arguments.fthost, "export", model | export | {"export_gguf": "q8_0"})
            print(f"  llama.cpp: {reply_of_llama_cpp(arguments.llama_cpp, 'merged/model-q8_0.gguf')!r}", flush=True)


def main() -> None:
    checks = {"tokenizers": check_tokenizers, "adapters": check_adapters, "teaching": check_teaching}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fthost", type=lambda path: Path(path).resolve(), help="the binary")
    parser.add_argument("llama_cpp", type=lambda path: Path(path).resolve(), help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or an absolute path")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in arguments.only:
        checks[name](arguments)


if __name__ == "__main__":
    main()
