"""JSON and YAML files, as editors on any system save them."""

import json
from pathlib import Path
from typing import Any

import yaml

from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.errors import UserError


def _text(span: Span) -> str:
    data = span.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("latin-1")


def read_json(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    try:
        return Settings(json.loads(_text(span)), span)
    except json.JSONDecodeError as error:
        raise UserError(f"{span} is not valid JSON: {error}. Correct it, or copy it again.") from error


def read_yaml(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    try:
        return Settings(_DataLoader(_text(span)).get_single_data(), span)
    except yaml.YAMLError as error:
        raise UserError(f"{span} is not valid YAML: {error}\nCorrect it, or copy it again.") from error


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class _DataLoader(yaml.SafeLoader):
    """Reads a value with a Python tag as the plain value that it is written as."""

    def construct_plain(self, _: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return self.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else node.value


_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/", _DataLoader.construct_plain)
