"""From a command line to plain values.

Each layer overrides those before it: the defaults, the recipe, the user's config file, the `distill_file`, groups
chosen on the command line, and keys given there.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from nemo_kd.config.distill_file import read_distill_file
from nemo_kd.config.groups import Files, group_options, hydra_resolver, hydras_own
from nemo_kd.config.overrides import Override
from nemo_kd.config.section import Section
from nemo_kd.config.traits import Trait, keys_with
from nemo_kd.config.validation import flattened, keys_of, unknown
from nemo_kd.errors import Problem, UserError, collecting, did_you_mean, invalid, refuse, unused
from nemo_kd.time_limit import OutOfTime, time_limit

_IN_PLACE_OF = {"trainer.max_epochs": "trainer.max_steps", "trainer.max_steps": "trainer.max_epochs"}
_SECONDS_TO_RESOLVE = 3
_ABSENT = object()


@dataclass(frozen=True)
class Composer:
    """Composes the jobs of one command line."""

    schema: type[Section]
    files: Files = field(default_factory=Files)
    deletions: Sequence[Override] = ()
    _times: dict[Any, str] = field(default_factory=dict)  # the cache of `${now:...}`, which a sweep's jobs share

    def compose(self, overrides: Mapping[str, Any], **job: Any) -> tuple[dict[str, Any], list[Problem]]:
        """The values, with interpolations resolved, and the mistakes found on the way. `job` goes to `hydra.job`."""
        chosen, keys, problems = self._sorted_out(overrides)
        with _as_user_errors(problems):
            chosen, layers, found = self._layers(chosen, keys)
            problems += found
            config = OmegaConf.create(self._defaults)
            config.merge_with(_without_hydra(layers))
            if distill_file := keys.pop("distill_file", config.get("distill_file")):
                config.distill_file = None  # it lives on in the groups
                with collecting(problems):
                    groups = read_distill_file(distill_file)
                    config.merge_with({name: groups[name] for name in groups if name == "loss" or not chosen.get(name)})
            outdone = {other: None for key, other in _IN_PLACE_OF.items() if keys.get(key)}
            for key, value in (outdone | keys).items():
                OmegaConf.update(config, key, value, merge=isinstance(value, dict))
            problems += [problem for each in self.deletions for problem in self._delete(config, each)]
            for root in (config, layers):
                OmegaConf.get_cache(root)["now"] = self._times
            with time_limit(_SECONDS_TO_RESOLVE), hydra_resolver(layers, job):
                values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return values, problems

    def show(self, info: str, overrides: Mapping[str, Any]) -> None:
        chosen, keys, problems = self._sorted_out(overrides)
        refuse(problems)
        with _as_user_errors(problems):
            self.files.show(info, self._layers(chosen, keys)[0])

    @property
    def _defaults(self) -> dict[str, Any]:
        return self.schema().model_dump(mode="json", by_alias=True)

    def _sorted_out(self, overrides: Mapping[str, Any]) -> tuple[dict[str, str | None], dict[str, Any], list[Problem]]:
        """The groups, the keys, and the mistakes among them."""
        options = group_options(self.files.folder)
        chosen = {key: value for key, value in overrides.items() if key in options and isinstance(value, str | None)}
        of_hydra = [key for key in overrides if key.startswith(("hydra.", "hydra/"))]
        keys = {key: value for key, value in overrides.items() if key not in (*chosen, *of_hydra)}
        wrong = {
            group: invalid(group, name, f"doesn't exist.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
            for group, name in chosen.items()
            if name is not None and name not in (known := options[group])
        }
        problems = [*map(hydras_own, of_hydra), *wrong.values()]
        refuse(problems if "recipe" in wrong else [])  # too much would seem missing
        chosen |= {each.key: None for each in self.deletions if each.key in options}
        return {group: name for group, name in chosen.items() if group not in wrong}, keys, problems

    def _layers(
        self, chosen: dict[str, str | None], keys: Mapping[str, Any]
    ) -> tuple[dict[str, str | None], DictConfig, list[Problem]]:
        """The demo applies where nothing names a model."""
        layers, problems = self.files.compose(chosen)
        given = [*keys, *(key for key, value in flattened(_without_hydra(layers)).items() if value)]
        models = tuple(keys_with(self.schema, Trait.MODEL))
        if "recipe" in chosen or self.files.config or any(key.startswith(models) for key in given):
            return chosen, layers, problems
        return self._layers(chosen | {"recipe": "demo"}, keys)

    def _delete(self, config: DictConfig, deletion: Override) -> Iterator[Problem]:
        """`~KEY` takes an entry out of a mapping, and gives any other key its default again."""
        key, (parent, _, name) = deletion.key, deletion.key.rpartition(".")
        value, default = (_at(each, key) for each in (OmegaConf.to_container(config), self._defaults))
        if key in group_options(self.files.folder):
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


def _without_hydra(layers: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(layers)
    return {key: value for key, value in values.items() if key != "hydra"}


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
