"""What travels with a job: this package as it is on disk, the config, and the scripts that start its commands."""

import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path

import nemo_kd
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.compose import CONF
from nemo_kd.config.schema import RunConfig
from nemo_kd.files.atomic import write_text
from nemo_kd.files.privacy import OWNER
from nemo_kd.launching.checks import Launch
from nemo_kd.processes.placement import END_CHAIN

END_CHAIN_FILE, _PRIVATE = "end_chain", "variables.sh"
_NOT_CODE = shutil.ignore_patterns("__pycache__", ".*")


def write_bundle(folder: Path, config: RunConfig, launch: Launch) -> None:
    """Not from a git archive, which would drop uncommitted edits."""
    _copy(Path(nemo_kd.__file__).parent, folder)
    _copy(CONF, folder / "nemo_kd")
    if config.loss.target and (module := _users_module(config.loss.target)):
        _copy(module, folder)
    write_text(folder / "config.yaml", to_yaml(config), OWNER)
    write_text(folder / _PRIVATE, "".join(f"{line}\n" for line in _exports(launch.private)), OWNER)
    for command in ("prepare", "train"):
        (folder / f"{command}.sh").write_text(script(command, launch), encoding="utf-8")


def script(command: str, launch: Launch) -> str:
    """It runs inside the container, so its variables beat the image's."""
    executor, variables = launch.executor, launch.variables
    python = executor.python or ("python" if executor.container_image or executor.ssh_host else sys.executable)
    may_lack_home = "HF_HOME" in variables and not executor.container_image
    lines = [
        'cd "$(dirname "$0")" || exit',
        *_exports(variables),
        f". ./{_PRIVATE} || exit",
        *['[ -d "$HF_HOME" ] || export HF_HOME="$NEMO_KD_CACHE/huggingface"'] * may_lack_home,
        *[f'export {END_CHAIN}="$PWD/{END_CHAIN_FILE}"'] * (executor.name == "slurm"),
        'export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"',
        f"exec {shlex.quote(python)} -m nemo_kd.{command} --config-name config.yaml",
    ]
    return "\n".join(lines) + "\n"


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _users_module(target: str) -> Path | None:
    spec = importlib.util.find_spec(re.split("[.:]", target)[0])
    if spec is None or spec.name == "nemo_kd":
        return None
    path = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    return None if {"site-packages", "dist-packages"} & set(path.parts) else path


def _copy(source: Path, folder: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, folder / source.name, ignore=_NOT_CODE, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)
