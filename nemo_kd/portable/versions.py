"""The releases whose internals this package relies on."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from nemo_kd.errors import UserError

SUPPORTED = {"nemo-toolkit": ">=2.7.0.dev0,<2.8", "megatron-core": ">=0.15.0.dev0,<0.16"}


def check_versions() -> None:
    """Say so in one message if NeMo or Megatron-Core is missing or of another release. Imports neither."""
    found: dict[str, str] = {}
    for name in SUPPORTED:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = ""
    if all(found[name] and SpecifierSet(wanted).contains(found[name], True) for name, wanted in SUPPORTED.items()):
        return
    have = " and ".join(f"{name} {version}" if version else f"no {name}" for name, version in found.items())
    need = " and ".join(name + wanted.replace(".0.dev0", "") for name, wanted in SUPPORTED.items())
    raise UserError(f"Found {have}, but nemo_kd supports {need}. Install those releases.")
