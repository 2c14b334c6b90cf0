"""From a command line to plain values. Hydra composes the files.

Each layer overrides those before it: the defaults, the recipe, the user's config file, the `distill_file`, groups
chosen on the command line, and keys given there.
"""

import contextlib
import functools
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from hydra.errors import ConfigCompositionException, HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from nemo_kd.config.distill_file import read_distill_file
from nemo_kd.config.keys import Section, Trait, flattened, keys_of, keys_with, unknown
from nemo_kd.config.objective import DIVERGENCES
from nemo_kd.config.overrides import Override
from nemo_kd.errors import Problem, UserError, collecting, did_you_mean, invalid, refuse, unused
from nemo_kd.files.text import read_text, read_yaml
from nemo_kd.time_limit import OutOfTime, time_limit

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Our config groups: inside the package once it is installed or bundled, and beside it in a checkout."""
_ROOT, _USERS_FILE = "nemo_kd_command_line", "nemo_kd_users_file"
_OPTIONS = ("[!.]*/*.yaml", "[!.]*/[!.]*/*.yaml")
_DESCRIBES_THE_JOB = ("hydra.runtime.", "hydra.searchpath", "hydra.job.config_name", "hydra.job.name")
_TRUE_HERE = (("hydra.job.chdir", False), ("hydra.output_subdir", None))
_OUTPUT_DIR = "${hydra.runtime.cwd}/${hydra.run.dir}"
_IN_PLACE_OF = {"trainer.max_epochs": "trainer.max_steps", "trainer.max_steps": "trainer.max_epochs"}
_SECONDS_TO_RESOLVE = 3
_ABSENT = object()

Choices = dict[str, str | None]
"""An option for each group. `None` takes the group out of the defaults lists."""


def group_options(config_dir: Path | None) -> dict[str, list[str]]:
    """Each config group with its options, ours and the user's."""
    groups = {"loss": set(DIVERGENCES)}
    for root in filter(None, (CONF, config_dir)):
        for file in (file for pattern in _OPTIONS for file in root.glob(pattern)):
            groups.setdefault(file.parent.relative_to(root).as_posix(), set()).add(file.stem)
    return {group: sorted(options) for group, options in groups.items()}


@dataclass(frozen=True)
class Composer:
    """Composes the jobs of one command line."""

    schema: type[Section]
    config_dir: Path | None = None
    config_file: Path | None = None
    deletions: Sequence[Override] = ()
    _times: dict[Any, str] = field(default_factory=dict)  # the cache of `${now:...}`, which a sweep's jobs share

    def compose(self, overrides: Mapping[str, Any], **job: Any) -> tuple[dict[str, Any], list[Problem]]:
        """The values, with interpolations resolved, and the mistakes found on the way. `job` goes to `hydra.job`."""
        chosen, keys, problems = self._sorted_out(overrides)
        with _as_user_errors(problems), self._composed(chosen) as files:
            problems += map(_hydras_own, _changed_settings(files))
            config = OmegaConf.create(self._defaults)
            config.merge_with(_without_hydra(files))
            if distill_file := keys.pop("distill_file", config.get("distill_file")):
                config.distill_file = None  # it lives on in the groups
                with collecting(problems):
                    groups = read_distill_file(distill_file)
                    config.merge_with({name: groups[name] for name in groups if name == "loss" or not chosen.get(name)})
            outdone = {other: None for key, other in _IN_PLACE_OF.items() if keys.get(key)}
            for key, value in (outdone | keys).items():
                OmegaConf.update(config, key, value, merge=isinstance(value, dict))
            problems += [problem for each in self.deletions for problem in self._delete(config, each)]
            for root in (config, files):
                OmegaConf.get_cache(root)["now"] = self._times
            files.hydra.merge_with({"job": job, "runtime": {"choices": chosen, "output_dir": _OUTPUT_DIR}})
            with time_limit(_SECONDS_TO_RESOLVE), _as_current_job(files):
                values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return values, problems

    def show(self, info: str, overrides: Mapping[str, Any]) -> None:
        """Hydra's `--info`. It prints through the root logger, which it takes over."""
        root = logging.getLogger()
        with self._composed(self._sorted_out(overrides)[0]):
            handlers, level, root.handlers = root.handlers, root.level, []
            try:
                GlobalHydra.instance().hydra.show_info(info, _ROOT, [])  # type: ignore[union-attr]
            finally:
                root.handlers = handlers
                root.setLevel(level)

    @property
    def _defaults(self) -> dict[str, Any]:
        return self.schema().model_dump(mode="json", by_alias=True)

    def _sorted_out(self, overrides: Mapping[str, Any]) -> tuple[Choices, dict[str, Any], list[Problem]]:
        """The groups, the keys, and the mistakes among them."""
        options = group_options(self.config_dir)
        chosen = {key: value for key, value in overrides.items() if key in options and isinstance(value, str | None)}
        of_hydra = [key for key in overrides if key.startswith(("hydra.", "hydra/"))]
        keys = {key: value for key, value in overrides.items() if key not in (*chosen, *of_hydra)}
        wrong = {
            group: invalid(group, name, f"doesn't exist.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
            for group, name in chosen.items()
            if name is not None and name not in (known := options[group])
        }
        problems = [*map(_hydras_own, of_hydra), *wrong.values()]
        refuse(problems if "recipe" in wrong else [])  # too much would seem missing
        chosen |= {each.key: None for each in self.deletions if each.key in options}
        chosen = {group: name for group, name in chosen.items() if group not in wrong}
        with _as_user_errors(problems):
            if "recipe" not in chosen and not self.config_file and not self._names_a_model(chosen, keys):
                chosen["recipe"] = "demo"
        return chosen, keys, problems

    def _names_a_model(self, chosen: Choices, keys: Mapping[str, Any]) -> bool:
        models = tuple(keys_with(self.schema, Trait.MODEL))
        if any(key.startswith(models) for key in keys):
            return True
        with self._composed(chosen) as files:
            return any(key.startswith(models) and value for key, value in flattened(_without_hydra(files)).items())

    @contextlib.contextmanager
    def _composed(self, chosen: Choices) -> Iterator[DictConfig]:
        """What the files give. A chosen group replaces any file's choice, and comes last, to beat a file's keys too."""
        recipe = [f"recipe/{chosen['recipe']}"] if chosen.get("recipe") else []
        options = [f"{group}/{option}" for group, option in chosen.items() if option and group != "recipe"]
        entries = [*recipe, *[_USERS_FILE] * bool(self.config_file), *options]
        replaced = [{f"override {group}": None} for group in chosen]
        with tempfile.TemporaryDirectory() as scratch, _own_hydra():
            self._copy_files(Path(scratch), used=entries)
            slots, settings = list(chosen), {"searchpath": [f"file://{scratch}"], "job": {"name": "nemo_kd"}}
            while True:
                defaults = ["_self_", *({group: None} for group in slots), *entries, *replaced]
                ConfigStore.instance().store(_ROOT, {"defaults": defaults, "hydra": settings})
                try:
                    config = hydra.compose(_ROOT, return_hydra_config=True)
                    break
                except ConfigCompositionException as error:
                    # `override /loss: ...` needs an entry to override, while a plain `loss: ...` forbids another.
                    lacking = re.search(r"Could not override '([^'@]+)'", str(error))
                    if not lacking or lacking[1] in slots:
                        raise
                    slots.append(lacking[1])
            yield config

    def _copy_files(self, scratch: Path, used: list[str]) -> None:
        """An option for each divergence, and the files in UTF-8, with no byte-order mark to hide `# @package`."""
        files = {_USERS_FILE: self.config_file} if self.config_file else {}
        if folder := self.config_dir:
            found = (file for pattern in ("*.yaml", *_OPTIONS) for file in folder.glob(pattern))
            files |= {file.relative_to(folder).with_suffix("").as_posix(): file for file in found}
        texts = {f"loss/{name}": json.dumps({"name": name, "beta": None, "_target_": None}) for name in DIVERGENCES}
        for name, file in files.items():
            with contextlib.nullcontext() if name in used else contextlib.suppress(UserError):
                read_yaml(file)  # for its errors, which name the file
                texts.setdefault(name, _with_header_first(read_text(file)))
        for name, text in texts.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / f"{name}.yaml").write_text(text, encoding="utf-8")

    def _delete(self, config: DictConfig, deletion: Override) -> Iterator[Problem]:
        """`~KEY` takes an entry out of a mapping, and gives any other key its default again."""
        key, (parent, _, name) = deletion.key, deletion.key.rpartition(".")
        value, default = (_at(each, key) for each in (OmegaConf.to_container(config), self._defaults))
        if key in group_options(self.config_dir):
            if default is not _ABSENT:
                OmegaConf.update(config, key, default, merge=False)
        elif value is _ABSENT:
            is_entry = any(key.startswith(f"{known}.") for known in keys_of(self.schema))
            yield unused(f"~{key}", "here: it is not set.") if is_entry else unknown(key, None, keys_of(self.schema))
        elif deletion.choices not in ([], [value]):
            yield invalid(f"~{key}", deletion.choices[0], f"doesn't match the key's value, which is {value}.")
        elif default is _ABSENT:
            del (OmegaConf.select(config, parent) if parent else config)[name]
        elif value == default and value and key in keys_of(self.schema):
            yield unused(f"~{key}", f"here: it restores the default, and the key is {value} already. Give it a value.")
        else:
            OmegaConf.update(config, key, default, merge=False)


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values


def _without_hydra(files: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(files)
    return {key: value for key, value in values.items() if key != "hydra"}


def _with_header_first(text: str) -> str:
    """Hydra misses `# @package` below another comment or `---`."""
    late = re.match(r"(?:(?:#(?! *@package).*|---[ \t]*|[ \t]*)\n)+(# *@package.*\n)", text)
    return late[1] + text if late else text


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is initialized once for a process. An app that has called us gets its own back afterwards."""
    # NVIDIA's container holds a Hydra plugin for object stores, which complains whenever none is set up.
    logging.getLogger("multistorageclient.contrib.hydra").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "provider=msc-universal")
    theirs, version_base = GlobalHydra.instance().hydra, VersionBase.instance().getbase()
    GlobalHydra.instance().clear()
    try:
        hydra.initialize_config_dir(str(CONF), job_name=JobRuntime().get("name"), version_base="1.3")
        yield
    finally:
        GlobalHydra.instance().hydra, VersionBase.instance().version_base = theirs, version_base


@contextlib.contextmanager
def _as_current_job(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` read this config's node. Inside the user's own Hydra app, it goes on reading that app's."""
    current = HydraConfig.instance()
    if (theirs := current.cfg) is None:
        current.set_config(config)
    try:
        yield
    finally:
        current.cfg = theirs


def _changed_settings(config: DictConfig) -> list[str]:
    """The keys under `hydra` that a file has set."""
    own, usual = flattened(OmegaConf.to_container(config.hydra), "hydra."), _usual_settings()
    changed = (key for key, value in own.items() if value != usual.get(key) and (key, value) not in _TRUE_HERE)
    return [key for key in changed if not key.startswith(_DESCRIBES_THE_JOB)]


@functools.cache
def _usual_settings() -> dict[str, Any]:
    return flattened(OmegaConf.to_container(hydra.compose(return_hydra_config=True).hydra), "hydra.")


def _hydras_own(key: str) -> Problem:
    """For a key under `hydra`."""
    if key.startswith(("hydra.run.", "hydra.sweep.")):
        return unused(key, "here. Set out_dir instead, under which a sweep numbers its jobs.")
    return unused(key, "here, as Hydra only composes the config. Sweep with --multirun, and submit with `launch`.")


@contextlib.contextmanager
def _as_user_errors(earlier: list[Problem]) -> Iterator[None]:
    try:
        yield
        return
    except (OutOfTime, MemoryError):
        cause = f"its interpolations take over {_SECONDS_TO_RESOLVE} seconds, or all memory. Nest fewer of them."
    except RecursionError:
        cause = "it is nested too deeply, or includes itself."
    except (HydraException, OmegaConfBaseException) as error:
        cause = " ".join(str(error).partition("\n\n")[0].splitlines()[:2])  # the rest describes Hydra's own state
        cause += " Does the file start with `# @package _global_`?" * bool(re.search(r"override '\w+@", cause))
        if isinstance(error, InterpolationResolutionError | GrammarParseError):
            cause += r" If `${` is meant as text, write `\${`."
    raise UserError(*earlier, f"The config can't be composed: {cause}")
