"""The releases whose internals this package relies on."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nemo_kd.errors import UserError

CONTAINER = "nvcr.io/nvidia/nemo:25.11"
SUPPORTED = {
    "torch": ">=2.8,<2.14",
    "nemo-toolkit": ">=2.6,<2.8",
    "megatron-core": ">=0.15,<0.16",
    "nvidia-modelopt": ">=0.37,<0.38",
    "lightning": ">=2.4,<2.5",
    "transformers": ">=4.57,<6",
    "hydra-core": ">=1.3,<1.4",
}
FOR_LAUNCHING = {"nemo-run": ">=0.7,<0.12"}
FOR_DATASETS = {"datasets": ">=2.16,<6"}  # earlier releases can't be told not to run a dataset's script
_LATER_CONTAINERS = {(0, 16): "26.02", (0, 17): "26.04"}  # by their Megatron-Core


def installed(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def check_versions(wanted: dict[str, str] = SUPPORTED) -> None:
    """Say in one message which packages are missing or of another release. Imports none of them."""
    found = {name: installed(name) for name in wanted}
    # NVIDIA's builds are pre-releases, such as 2.9.0a0+50eac81, and count as the release that they lead to.
    wrong = [name for name, have in found.items() if not have or have.base_version not in SpecifierSet(wanted[name])]
    if not wrong:
        return
    have = ", ".join(f"{name} {found[name]}" if found[name] else f"no {name}" for name in wrong)
    need = ", ".join(name + wanted[name] for name in wrong)
    way_out = f"Install those releases, or use the container {CONTAINER}."
    if (megatron := found.get("megatron-core")) and (tag := _LATER_CONTAINERS.get((megatron.major, megatron.minor))):
        way_out = (
            f"This is the Megatron-Core of NVIDIA's container nemo:{tag}, which can neither save nor load the "
            f"optimizer's state as runs store it. Use {CONTAINER}."
        )
    raise UserError(f"Found {have}, but nemo_kd supports {need}. {way_out}")
