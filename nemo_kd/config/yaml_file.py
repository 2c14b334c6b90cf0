"""Reading a YAML file that a user wrote."""

import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_kd.errors import UserError

_LARGEST = 2**20


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """As Hydra would read it: `1e-5` is a number, and a repeated key is an error."""
    values: Any = OmegaConf.to_container(OmegaConf.create(read_yaml_text(path)))
    return values


def read_yaml_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8 or UTF-16, which is known to hold a valid mapping."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise UserError(f"{path} is over 1 MB, too large for a config. Check the path.")
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{path} holds no keys. It should have lines like `key: value`.")
        OmegaConf.create(text)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from error
    return text
