"""From bytes to text, and from text to the values of a JSON or YAML file."""

import io
import json
import os
from pathlib import Path
from typing import Any, TextIO

import yaml
from omegaconf._utils import get_yaml_loader

from nemo_kd.errors import UserError

_LARGEST_YAML = 2**20


def as_text(stream: io.BufferedReader, errors: str = "strict") -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def read_text(path: str | os.PathLike[str], errors: str = "strict", most: int = -1) -> str:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return as_text(stream, errors).read(most)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_object(file: Path) -> dict | None:
    """A JSON object, or `None` if the file is missing or holds none."""
    try:
        values = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return values if isinstance(values, dict) else None


def read_yaml(path: str | os.PathLike[str], *, of_a_model: bool = False) -> dict[str, Any]:
    """As Hydra would read it: `1e-5` is a number, and a repeated key is an error.

    The file `of_a_model` holds much that is of no concern here. There, a value with a Python tag is read as the plain
    value that it is written as, and neither a stray byte nor a repeated key does harm.
    """
    text = read_text(path, "replace" if of_a_model else "strict", _LARGEST_YAML + 1)
    if len(text) > _LARGEST_YAML:
        raise UserError(f"{path} is over 1 MB, too large for a config. Check the path.")
    loader: Any = type("Loader", (yaml.SafeLoader,), {}) if of_a_model else get_yaml_loader()
    if of_a_model:
        loader.add_multi_constructor("tag:yaml.org,2002:python/", _without_tag)
    try:
        values = loader(text).get_single_data()
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no keys. It should have lines like `key: value`.")
    return values


def _without_tag(loader: yaml.SafeLoader, _: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else node.value
