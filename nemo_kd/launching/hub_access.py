"""How jobs reach Hugging Face's Hub from nodes that may see no home folder: one cache, a token, and fixed revisions."""

import os
from pathlib import Path

from nemo_kd.config.data import weighted_paths
from nemo_kd.config.executor import ExecutorConfig
from nemo_kd.config.schema import ROLES, RunConfig
from nemo_kd.config.traits import Trait, has_trait
from nemo_kd.data.sources.finding import HubDataset, find_sources
from nemo_kd.files import hub

_CACHES = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


def hub_variables(config: RunConfig, executor: ExecutorConfig) -> dict[str, str]:
    """Where a Slurm job keeps its downloads, as it sees them. Empty if it needs no more than it inherits."""
    given, ours = executor.variables(secret=False), {} if executor.ssh_host else os.environ
    usual = "" if executor.ssh_host else str(Path(ours.get("XDG_CACHE_HOME") or "~/.cache", "huggingface").expanduser())
    if executor.name != "slurm":
        return {}
    if not executor.container_image:  # the job's script turns to `cache_dir` if its node doesn't see this
        return {"HF_HOME": usual} if usual and not {"HF_HOME", *_CACHES} & {*ours, *executor.env} else {}

    def chosen(name: str, default: str) -> str:
        return given.get(name) or executor.in_container(ours.get(name, "")) or default

    home = chosen("HF_HOME", executor.in_container(usual) or str(config.cache / "huggingface"))
    return {"HF_HOME": home} | {name: chosen(name, f"{home}/{folder}") for name, folder in _CACHES.items()}


def hub_token(executor: ExecutorConfig) -> dict[str, str]:
    """The token of `hf auth login`, which lies in the home folder."""
    from huggingface_hub import get_token

    token = get_token() if executor.name == "slurm" and not executor.ssh_host else None
    return {"HF_TOKEN": token} if token else {}


def with_fixed_revisions(config: RunConfig) -> RunConfig:
    """Each Hub id with its commit of today, so that all of a chain's jobs get the same files."""

    datasets = {
        source.name
        for key, paths in config.data.named_paths().items()
        for _, name in weighted_paths(key, paths)
        if hub.hub_id(name)
        for source in find_sources(key, name)
        if isinstance(source, HubDataset)
    }

    def fixed(key: str, name: str) -> str:
        if key in config.data.named_paths():
            return _fixed_dataset(name) if name in datasets else name
        is_role = has_trait(RunConfig, key, Trait.OR_ROLE) and name.lower() in ROLES
        if is_role or not has_trait(RunConfig, key, Trait.HUB_INPUT) or not hub.hub_id(name.removeprefix("hf://")):
            return name
        return hub.at_revision_of(name, hub.download(name, ["config.json", "tokenizer_config.json"], key))

    return config.with_paths(fixed)


def _fixed_dataset(name: str) -> str:
    try:
        return hub.with_dataset_commit(name)
    except OSError:  # with no Hub to ask, the jobs read the cache, which stays as it is
        return name
