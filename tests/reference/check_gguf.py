#!/usr/bin/env python3
"""Check that llama.cpp computes from fthost's GGUF files what transformers computes from the same models.

The models are the references with their adapters merged, and those of gguf_models.py. For each, llama.cpp must give
transformers' tokens and logits from the f16 file. The q4_k_m file must have the types that llama-quantize picks, and
weights that are as close to the true ones.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import gguf_models
import numpy as np
import torch
import transformers as hf
from gguf_models import REFERENCES, TEXT
from make_reference import Json

Array = Any
MXFP4 = gguf.GGMLQuantizationType.MXFP4
# The limits of the logits' relative error at a position. llama.cpp rounds the input of a product to f16, or to 8 bits
# if the matrix is MXFP4.
F16_TOLERANCE = 1e-2
MXFP4_TOLERANCE = 3e-2
# Rounding makes a router choose another expert now and then, so this share of the positions may miss the limit.
REROUTED_SHARE = 0.05
# The error of q4_k_m's weights may be this many times that of llama-quantize.
QUANTIZATION_TOLERANCE = 1.03


class Refused(Exception):
    """fthost has refused to export a model."""


@dataclass(frozen=True)
class Tools:
    fthost: Path
    llama_cpp: Path
    scratch: Path

    def export(self, model: Path, *keys: str) -> str:
        """Exports to the scratch folder, and returns the notices."""
        command = [self.fthost, "export", model, f"export_dir={self.scratch}/export", *keys, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 2 and "export_gguf" in done.stdout:
            raise Refused(json.loads(done.stdout)["error"]["message"])
        assert done.returncode == 0, done.stdout + done.stderr
        return " ".join(json.loads(done.stdout)["notices"])

    def exported(self, gguf_format: str) -> Path:
        return self.scratch / f"export/model-{gguf_format}.gguf"

    def run_llama(self, program: str, *arguments: str | Path) -> str:
        done = subprocess.run([self.llama_cpp / program, *arguments], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def tokenize(self, file: Path, text: str, *options: str) -> list[int]:
        return json.loads(self.run_llama("llama-tokenize", "--model", file, "--prompt", text, "--ids", *options))

    def predict(self, file: Path) -> tuple[list[int], Array]:
        """Returns llama.cpp's tokens of the text, and its logits at each."""
        # llama-results allocates too little unless its arrays are multiples of 16 bytes.
        text = TEXT
        while len(self.tokenize(file, text)) % 4:
            text = text[:-1]
        results = self.scratch / "results.gguf"
        options = "--ctx-size 256 --threads 1 --flash-attn off --fit off --offline".split()
        self.run_llama("llama-results", "--model", file, "--prompt", text, "--output", results, *options)
        found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
        return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


@contextmanager
def fresh_tools(arguments: argparse.Namespace) -> Iterator[Tools]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Tools(arguments.fthost.resolve(), arguments.llama_cpp.resolve(), Path(scratch))


def transformers_logits(folder: Path, ids: list[int], notices: str) -> Array:
    """The logits, as far as the export's notices promise that llama.cpp has the same."""
    config = hf.AutoConfig.from_pretrained(folder)
    if "rounds the bounds of YaRN" in notices:
        config.rope_parameters["truncate"] = True
    loader = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    model = loader.from_pretrained(folder, config=config, dtype=torch.float32, **eager).float()
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()
    window = re.search(r"differs past (\d+) tokens", notices)
    return logits[: int(window[1])] if window else logits


def relative_errors(logits: Array, expected: Array) -> Array:
    return np.linalg.norm(logits[: len(expected)] - expected, axis=1) / np.linalg.norm(expected, axis=1)


def tensors_of(file: Path) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def check_quantization(tools: Tools, exact: dict[str, Any]) -> tuple[float, Path]:
    """Returns the error of the weights over that of llama-quantize, and the file that llama-quantize wrote."""
    peer_file = tools.scratch / "peer.gguf"
    packed = [name for name, tensor in exact.items() if tensor.tensor_type == MXFP4]
    keep_packed = [word for name in packed for word in ("--tensor-type", f"{name}=mxfp4")]
    tools.run_llama("llama-quantize", *keep_packed, tools.exported("f16"), peer_file, "q4_k_m", "1")
    ours = tensors_of(tools.exported("q4_k_m"))
    peers = tensors_of(peer_file)
    differing = [name for name in peers if ours[name].tensor_type != peers[name].tensor_type]
    assert not differing, f"llama-quantize picks other types for {differing}"

    def error(tensors: dict[str, Any]) -> float:
        def values(tensor: Any) -> Array:
            return gguf.dequantize(tensor.data, tensor.tensor_type)

        return sum(float(np.square(values(tensors[name]) - values(exact[name])).sum()) for name in exact) ** 0.5

    ratio = error(ours) / error(peers)
    assert ratio < QUANTIZATION_TOLERANCE, f"the weights' error is {ratio} times that of llama-quantize"
    return ratio, peer_file


def check(tools: Tools, model: Path, adapter: Path | None = None) -> str:
    """Checks the GGUF files of a model, and returns a line of figures."""
    keys = [f"adapter_name_or_path={adapter}"] if adapter else []
    notices = tools.export(model, *keys, "export_gguf=f16")
    if adapter:
        tools.export(model, *keys, "infer_dtype=float32")
    merged = tools.scratch / "export" if adapter else model

    tokenizer = hf.AutoTokenizer.from_pretrained(merged)
    chat = f"{TEXT}{tokenizer.eos_token}\nA reply.{tokenizer.eos_token}"
    if "combining marks" in notices:
        chat = "".join(letter for letter in chat if not unicodedata.category(letter).startswith("M"))
    chat_ids = tools.tokenize(tools.exported("f16"), chat, "--no-bos")
    assert chat_ids == tokenizer.encode(chat, add_special_tokens=False), f"llama.cpp has the tokens {chat_ids}"

    ids, logits = tools.predict(tools.exported("f16"))
    exact = tensors_of(tools.exported("f16"))
    expected = transformers_logits(merged, ids, notices)
    has_experts = any("_exps." in name for name in exact)
    error = np.quantile(relative_errors(logits, expected), 1 - REROUTED_SHARE if has_experts else 1)
    is_packed = any(tensor.tensor_type == MXFP4 for tensor in exact.values())
    assert error < (MXFP4_TOLERANCE if is_packed else F16_TOLERANCE), f"the logits are off by {error}"

    def median_error(file: Path) -> str:
        return f"{np.median(relative_errors(tools.predict(file)[1], expected)):.3f}"

    figures = [f"{len(chat_ids)} tokens agree", f"logits off by {error:.4f} in f16"]
    for gguf_format in ("q8_0", "q4_k_m"):
        tools.export(model, *keys, f"export_gguf={gguf_format}")
        figures.append(f"{median_error(tools.exported(gguf_format))} in {gguf_format}")
    # llama-quantize fails on a model whose width is no multiple of 32.
    if exact["token_embd.weight"].shape[0] % 32 == 0:
        ratio, peer_file = check_quantization(tools, exact)
        figures += [f"{median_error(peer_file)} after llama-quantize", f"weights' error {ratio:.3f} of its"]
    return ", ".join(figures)


def describe(tools: Tools) -> Json:
    """What the Rust tests expect of the files that have just been checked."""
    reader = gguf.GGUFReader(tools.exported("f16"))
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF.", "tok"))}
    quantized = tensors_of(tools.exported("q4_k_m"))
    tensors = {}
    for tensor in reader.tensors:
        values = tensor.data.astype(np.float64).ravel()
        checksum = round(float(values @ gguf_models.noise(len(values), 0) / np.linalg.norm(values)), 5)
        types = [int(tensor.tensor_type), int(quantized[tensor.name].tensor_type)]
        tensors[tensor.name] = [tensor.shape.tolist()[::-1], *types, checksum]
    return dict(metadata=metadata, tensors=tensors)


def check_all(arguments: argparse.Namespace) -> None:
    def is_wanted(name: str) -> bool:
        return not arguments.only or any(re.search(pattern, name) for pattern in arguments.only)

    records = []
    for name, config in gguf_models.configs().items():
        if is_wanted(f"made/{name}"):
            with fresh_tools(arguments) as tools:
                weights = gguf_models.write_model(tools.scratch / "model", config)
                print(f"made/{name}: {check(tools, tools.scratch / 'model')}", flush=True)
                if not gguf_models.is_deep(config):
                    records.append(dict(name=name, config=config, weights=weights) | describe(tools))

    for name, tokenizer in gguf_models.tokenizers().items():
        if is_wanted(f"tokenizer/{name}"):
            with fresh_tools(arguments) as tools:
                model = tools.scratch / "model"
                gguf_models.write_model(model, gguf_models.configs()["qwen2"] | dict(vocab_size=600))
                tokenizer.save(str(model / "tokenizer.json"))
                print(f"tokenizer/{name}: {check(tools, model)}", flush=True)

    for config_file in sorted(REFERENCES.glob("*/model/config.json")):
        folder = config_file.parent.parent
        if is_wanted(f"reference/{folder.name}"):
            with fresh_tools(arguments) as tools:
                model = shutil.copytree(folder / "model", tools.scratch / "model")
                try:
                    outcome = check(tools, model, folder / "adapter")
                except Refused as refusal:
                    outcome = f"refused: {refusal}"
                print(f"reference/{folder.name}: {outcome}", flush=True)

    if arguments.record:
        lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
        (REFERENCES / "gguf.jsonl").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fthost", type=Path, help="the binary")
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama.cpp's programs")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", type=Path, help="check the model in this folder instead")
    choice.add_argument("--only", nargs="+", metavar="REGEX", help="check only the models whose names match")
    choice.add_argument("--record", action="store_true", help="write gguf.jsonl if every check passes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if arguments.model:
        with fresh_tools(arguments) as tools:
            print(check(tools, arguments.model.resolve()))
    else:
        check_all(arguments)


if __name__ == "__main__":
    main()
