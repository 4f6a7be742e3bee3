"""Reads config files as the host would."""

import json
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from .errors import invalid

Config: TypeAlias = Mapping[str, Any]
"""LLaMA-Factory's keys and their values. The host judges them when a run starts. None restores a default."""


class _Loader(yaml.SafeLoader):
    """Follows YAML 1.2. PyYAML's own rules read `1e-4` as text, `no` as false and `2025-01-01` as a date."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)|0x[0-9a-fA-F]+",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_Loader.yaml_implicit_resolvers[None] = [
    (f"tag:yaml.org,2002:{kind}", re.compile(rf"({pattern})\Z")) for kind, pattern in _SCALARS.items()
]


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML or JSON file. To override keys: `load_config(path) | {"lora_rank": 4}`."""
    try:
        with open(path, "rb") as file:
            config = json.load(file) if Path(path).suffix == ".json" else yaml.load(file, _Loader)
    except OSError as cause:
        message = f"{path}: {cause.strerror}; a folder outside the current one needs `--dir`"
        raise invalid(message, reason="bad-file") from None
    except (ValueError, yaml.YAMLError) as cause:
        raise invalid(f"{path}: not valid YAML or JSON: {cause}", reason="bad-config") from None
    if not isinstance(config, dict):
        raise invalid(f"{path}: not a mapping; expected lines of `key: value`", reason="bad-config")
    return config


def from_command_line(words: Sequence[str]) -> dict[str, Any]:
    """Reads `CONFIG [key=value ...]`."""
    if not words or not all("=" in word for word in words[1:]):
        raise invalid("run_exp has no `args`, so it expected the arguments `-- CONFIG [key=value ...]`")
    assignments = (word.partition("=") for word in words[1:])
    return load_config(words[0]) | {key: _value(text) for key, _, text in assignments}


def _value(text: str) -> object:
    """The host reads numbers and flags from text, and `1.10` may be a name, so only these need parsing."""
    try:
        return yaml.load(text, _Loader) if text in ("", "~", "null") or text[0] in "[{\"'" else text
    except yaml.YAMLError:
        return text
