"""From a command line to plain values.

Each layer overrides those before it: the defaults, the recipe, the user's config file, the `distill_file`, groups
chosen on the command line, and keys given there.
"""

import contextlib
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_kd.config.distill_file import read_distill_file
from nemo_kd.config.objective import DIVERGENCES
from nemo_kd.config.prune import AXES
from nemo_kd.config.section import Section
from nemo_kd.errors import Problem, UserError, collecting, did_you_mean, invalid, refuse
from nemo_kd.files.text import read_text, read_yaml
from nemo_kd.time_limit import OutOfTime, time_limit

_CONF = Path(__file__).parents[1] / "conf"
_MODEL_KEYS = ("teacher.path", "teacher.logits", "student.path", "student.architecture", "student.architecture_file")
_USERS_FILE = "nemo_kd_users_file"
_SECONDS_TO_RESOLVE = 3


def group_options(config_dir: Path | None) -> dict[str, list[str]]:
    """Each config group with its options, ours and the user's."""
    groups = {"loss": set(DIVERGENCES)}
    for root in filter(None, (_CONF, config_dir)):
        for file in root.glob("[!.]*/*.yaml"):
            groups.setdefault(file.parent.name, set()).add(file.stem)
    return {group: sorted(options) for group, options in groups.items()}


def compose(
    schema: type[Section],
    overrides: Mapping[str, Any],
    *,
    deleted: Sequence[str] = (),
    config_dir: Path | None = None,
    config_file: Path | None = None,
) -> tuple[dict[str, Any], list[Problem]]:
    """The values, with interpolations resolved, and the mistakes found on the way."""
    options = group_options(config_dir)
    is_group = {key: key in options and isinstance(value, str | None) for key, value in overrides.items()}
    chosen = {key: value for key, value in overrides.items() if is_group[key] and value is not None}
    keys = {key: value for key, value in overrides.items() if not is_group[key]}
    problems = [
        invalid(group, name, f"doesn't exist.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
        for group, name in chosen.items()
        if name not in (known := options[group])
    ]
    refuse(problems if chosen.get("recipe") not in (None, *options["recipe"]) else [])  # too much would seem missing
    chosen = {group: option for group, option in chosen.items() if option in options[group]}
    defaults = schema().model_dump(mode="json", by_alias=True)

    try:
        with _search_path(config_dir, config_file, chosen) as search_path:
            layers = (
                _with_hydra(chosen, search_path, bool(config_file)) if chosen or config_file else OmegaConf.create()
            )
            named = (OmegaConf.select(layers, key) or any(k.startswith(key) for k in keys) for key in _MODEL_KEYS)
            if not any(named) and "recipe" not in overrides and not config_file:
                chosen |= {"recipe": "demo"}
                layers = _with_hydra(chosen, search_path, has_file=False)
        config = OmegaConf.create(defaults)
        config.merge_with(layers)
        if distill_file := keys.pop("distill_file", config.get("distill_file")):
            config.distill_file = None  # it lives on in the groups
            with collecting(problems):
                groups = read_distill_file(distill_file)
                config.merge_with({name: groups[name] for name in groups if name == "loss" or name not in chosen})
        for key, value in keys.items():
            OmegaConf.update(config, key, value, merge=isinstance(value, dict))
        for key in deleted:
            OmegaConf.update(config, key, OmegaConf.select(OmegaConf.create(defaults), key), merge=False)
        with time_limit(_SECONDS_TO_RESOLVE):
            values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (OutOfTime, MemoryError):
        cause = f"its interpolations take over {_SECONDS_TO_RESOLVE} seconds, or all memory"
        raise UserError(*problems, f"The config can't be composed: {cause}. Nest fewer of them.") from None
    except RecursionError:
        raise UserError(
            *problems, "The config can't be composed: it is nested too deeply, or includes itself."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = " ".join(str(error).partition("\n\n")[0].splitlines()[:2])  # the rest describes Hydra's own state
        raise UserError(*problems, f"The config can't be composed: {cause}") from error
    if chosen.get("recipe") == "demo" and not config_file and not keys.get("student.prune.refit_tokens"):
        _drop_idle_refit_tokens(values)
    return values, problems


def _drop_idle_refit_tokens(values: dict[str, Any]) -> None:
    """The demo shortens the refit. Whoever turns off its cut or its refit is not to be refused for that key."""
    prune = values["student"].get("prune") if isinstance(values["student"], dict) else None
    if isinstance(prune, dict) and not (prune.get("refit") and any(map(prune.get, (*AXES, "parameters")))):
        prune["refit_tokens"] = None


def _with_hydra(chosen: dict[str, str], search_path: Path, has_file: bool) -> DictConfig:
    """Groups from the command line are composed apart and laid on top: else a recipe's own keys would beat them."""
    groups = [{group: option} for group, option in chosen.items() if group != "recipe"]
    preset = [{"recipe": chosen["recipe"]}] if "recipe" in chosen else []
    # An `override /loss: ...` in the user's files needs something to override, and a plain `loss: ...` forbids that.
    texts = "".join(file.read_text(encoding="utf-8") for file in search_path.rglob("*.yaml"))
    empty = [{group: None} for group in group_options(None) if re.search(rf"override /?{group}\b", texts)]
    recipe = [*(entry for entry in empty if "recipe" not in entry or not preset), *preset, *[_USERS_FILE] * has_file]
    config = OmegaConf.create()
    # NVIDIA's container holds a Hydra plugin for object stores, which complains whenever none is set up.
    logging.getLogger("multistorageclient.contrib.hydra").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "provider=msc-universal")
    with hydra.initialize_config_dir(str(_CONF), version_base="1.3"):
        for defaults in [recipe] * ("recipe" in chosen or has_file) + [groups] * bool(groups):
            root = {"defaults": [*defaults, "_self_"], "hydra": {"searchpath": [f"file://{search_path}"]}}
            ConfigStore.instance().store("nemo_kd_run", root)
            config.merge_with(OmegaConf.to_container(hydra.compose("nemo_kd_run")))
    return config


@contextlib.contextmanager
def _search_path(config_dir: Path | None, config_file: Path | None, chosen: Mapping[str, str]) -> Iterator[Path]:
    """An option for each divergence, and the user's files in UTF-8, with no byte-order mark to hide `# @package`."""
    files = {f"{_USERS_FILE}.yaml": config_file} if config_file else {}
    if config_dir is not None:
        found = [*config_dir.glob("*.yaml"), *config_dir.glob("[!.]*/*.yaml")]
        files |= {str(file.relative_to(config_dir)): file for file in found}
    used = {f"{_USERS_FILE}.yaml", *(f"{group}/{option}.yaml" for group, option in chosen.items())}
    texts = {f"loss/{name}.yaml": f"{{name: {name}, beta: null, _target_: null}}" for name in DIVERGENCES}
    for name, file in files.items():
        with contextlib.nullcontext() if name in used else contextlib.suppress(UserError):
            read_yaml(file)  # for its errors, which name the file
            texts.setdefault(name, read_text(file))
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in texts.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_text(text, encoding="utf-8")
        yield Path(scratch)
