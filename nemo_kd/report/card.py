"""`README.md` in an export: a model card, fit to publish."""

import re
from pathlib import Path
from typing import Any

import jinja2
import yaml

from nemo_kd.config.keys import values_of
from nemo_kd.config.objective import ObjectiveConfig
from nemo_kd.config.prune import PruneConfig
from nemo_kd.files.atomic import write_text
from nemo_kd.files.hub import CARD
from nemo_kd.report.summary import on_policy_notes, summary_notes, summary_rows
from nemo_kd.report.verdict import verdict_of
from nemo_kd.runs.reading import Run, read_run

_LONGEST_TEXT = 200
_ON_POLICY_KEYS = ("fraction", "start_step", "max_new_tokens", "ramp_steps", "temperature", "top_p")
_UNSAFE = re.compile(r"[^\w .,:+=@/*'()\[\]-]|(?<=\])\(")


def write_card(out_dir: Path, folder: Path, origins: dict[str, list[dict[str, Any]]], **weights: Any) -> None:
    """`weights` describes them: `dtype`, `is_quantized`, `rounds_inputs`, `packed`, `adapter` and `token_rows`."""
    run = read_run(out_dir)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nemo_kd.report"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["code"] = _code
    consumed = run.train.get("consumed_tokens", {})
    tokens = {step: count for step, count in consumed.items() if step <= (run.best_step or step)}
    card = environment.get_template("card.md").render(
        front_matter=_front_matter(origins, "peft" if weights.get("adapter") else "transformers"),
        run=run,
        objective=_objective(run),
        pruning=_changed(run, values_of(PruneConfig()), "student.prune."),
        steps=max(tokens, default=0),
        tokens=max(tokens.values(), default=0),
        verdict=verdict_of(run, out_dir).sentences,
        summary=summary_rows(run),
        notes=summary_notes(run),
        on_policy_notes=on_policy_notes(run),
        on_policy=_changed(run, dict.fromkeys(f"on_policy.{key}" for key in _ON_POLICY_KEYS)),
        **origins,
        **weights,
    )
    write_text(folder / CARD, card)


def _front_matter(origins: dict[str, list[dict[str, Any]]], library: str) -> str:
    """The Hub takes only its own ids here. The student's licence is for its publisher to choose."""
    base, data = ([each["name"] for each in origins[role] if each["on_hub"]] for role in ("base", "data"))
    values = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["nemo-kd"]}
    named = {"base_model": next(iter(base), None), "datasets": data}
    return yaml.safe_dump(values | {key: value for key, value in named.items() if value}, sort_keys=False)


def _objective(run: Run) -> list[str]:
    usual = values_of(ObjectiveConfig()) | {"loss.temperature": None, "balancer.name": None}
    del usual["loss.arguments"]  # they may hold anything, a path or a token too
    return _changed(run, usual if run.setting("loss._target_") else usual | {"loss.name": None})


def _changed(run: Run, usual: dict[str, Any], section: str = "") -> list[str]:
    """The keys that differ from `usual`, as a command line would set them."""
    given = {key: run.setting(section + key) for key in usual}
    return [f"{key.removesuffix('.name')}={value}" for key, value in given.items() if value not in (None, usual[key])]


def _code(value: object) -> str:
    """Nothing in a code span is markup. What could end the span, or pass for a tag or a link, is spelled out."""
    text = str(value).strip()[:_LONGEST_TEXT] or "?"
    return "`" + _UNSAFE.sub(lambda match: _spelled_out(match[0]), text) + "`"


def _spelled_out(character: str) -> str:
    return f"\\x{ord(character):02x}" if character.isascii() else character.encode("unicode_escape").decode()
