"""Config groups and the user's files, which Hydra composes."""

import contextlib
import functools
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import ConfigCompositionException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, read_write

from nemo_kd.config.objective import DIVERGENCES
from nemo_kd.config.validation import flattened
from nemo_kd.errors import Problem, UserError, unused
from nemo_kd.files.text import read_text, read_yaml

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Our config groups: inside the package once it is installed or bundled, and beside it in a checkout."""
_ROOT, _USERS_FILE = "nemo_kd_command_line", "nemo_kd_users_file"
_OPTIONS = ("[!.]*/*.yaml", "[!.]*/[!.]*/*.yaml")
_DESCRIBES_THE_JOB = ("hydra.runtime.", "hydra.searchpath", "hydra.job.config_name", "hydra.job.name")
_TRUE_HERE = (("hydra.job.chdir", False), ("hydra.output_subdir", None))
INFO = ("plugins", "searchpath", "defaults-tree", "defaults")


def group_options(config_dir: Path | None) -> dict[str, list[str]]:
    """Each config group with its options, ours and the user's."""
    groups = {"loss": set(DIVERGENCES)}
    for root in filter(None, (CONF, config_dir)):
        for file in (file for pattern in _OPTIONS for file in root.glob(pattern)):
            groups.setdefault(file.parent.relative_to(root).as_posix(), set()).add(file.stem)
    return {group: sorted(options) for group, options in groups.items()}


def hydras_own(key: str) -> Problem:
    """For a key under `hydra`."""
    if key.startswith(("hydra.run.", "hydra.sweep.")):
        return unused(key, "here. Set out_dir instead, under which a sweep numbers its jobs.")
    return unused(key, "here, as Hydra only composes the config. Sweep with --multirun, and submit with `launch`.")


@dataclass(frozen=True)
class Files:
    """The user's own, from `--config-dir` and `--config-name`."""

    folder: Path | None = None
    config: Path | None = None

    def compose(self, chosen: Mapping[str, str | None]) -> tuple[DictConfig, list[Problem]]:
        """The config, with Hydra's own node. A group that is chosen as `None` is taken out of the defaults lists."""
        with self._initialized(chosen) as config:
            own, usual = flattened(OmegaConf.to_container(config.hydra), "hydra."), _usual_settings()
        changed = [key for key, value in own.items() if value != usual.get(key) and (key, value) not in _TRUE_HERE]
        config.hydra.runtime.choices.merge_with(dict(chosen))
        return config, [hydras_own(key) for key in changed if not key.startswith(_DESCRIBES_THE_JOB)]

    def show(self, info: str, chosen: Mapping[str, str | None]) -> None:
        """Hydra's `--info`. It prints through the root logger, which it takes over."""
        root = logging.getLogger()
        handlers, level, root.handlers = root.handlers, root.level, []
        try:
            with self._initialized(chosen):
                GlobalHydra.instance().hydra.show_info(info, _ROOT, [])  # type: ignore[union-attr]
        finally:
            root.handlers = handlers
            root.setLevel(level)

    @contextlib.contextmanager
    def _initialized(self, chosen: Mapping[str, str | None]) -> Iterator[DictConfig]:
        """A group from the command line replaces any file's choice, and comes last, to beat a file's keys too."""
        recipe = [f"recipe/{chosen['recipe']}"] if chosen.get("recipe") else []
        options = [f"{group}/{option}" for group, option in chosen.items() if option and group != "recipe"]
        entries = [*recipe, *[_USERS_FILE] * bool(self.config), *options, "_self_"]
        replaced = [{f"override {group}": None} for group in chosen]
        with tempfile.TemporaryDirectory() as scratch, _own_hydra():
            self._copy_to(Path(scratch), used={_USERS_FILE, *recipe, *options})
            slots: list[str] = []
            while True:
                defaults = [*({group: None} for group in slots), *entries, *replaced]
                root = {"defaults": defaults, "hydra": {"searchpath": [f"file://{scratch}"]}}
                ConfigStore.instance().store(_ROOT, root)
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

    def _copy_to(self, scratch: Path, used: set[str]) -> None:
        """An option for each divergence, and the files in UTF-8, with no byte-order mark to hide `# @package`."""
        files = {_USERS_FILE: self.config} if self.config else {}
        if folder := self.folder:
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


def _with_header_first(text: str) -> str:
    """Hydra misses `# @package` below another comment or `---`."""
    late = re.match(r"(?:(?:#(?! *@package).*|---[ \t]*|[ \t]*)\n)+(# *@package.*\n)", text)
    return late[1] + text if late else text


@contextlib.contextmanager
def hydra_resolver(config: DictConfig, job: Mapping[str, Any]) -> Iterator[None]:
    """Lets `${hydra:...}` read this config's node. Inside the user's own Hydra app, it goes on reading that app's."""
    if HydraConfig.initialized():
        yield
        return
    with read_write(config.hydra):
        config.hydra.job.merge_with(job)
        config.hydra.runtime.output_dir = "${hydra.runtime.cwd}/${hydra.run.dir}"
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = None


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is a set of singletons. Those of an app that has called us are put aside meanwhile."""
    # NVIDIA's container holds a Hydra plugin for object stores, which complains whenever none is set up.
    logging.getLogger("multistorageclient.contrib.hydra").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "provider=msc-universal")
    kinds: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
    theirs = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    try:
        with hydra.initialize_config_dir(str(CONF), job_name="nemo_kd", version_base="1.3"):
            yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(theirs)


@functools.cache
def _usual_settings() -> dict[str, Any]:
    return flattened(OmegaConf.to_container(hydra.compose(return_hydra_config=True).hydra), "hydra.")
