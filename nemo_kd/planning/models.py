"""Opening a job's models, each for the backend that will run it."""

import logging
from pathlib import Path

from nemo_kd.checkpoints import Model, NotNativeError, open_foreign, open_model
from nemo_kd.checkpoints.foreign import may_stand_in
from nemo_kd.errors import UserError

log = logging.getLogger(__name__)


def open_language_model(name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
    model = open_model(name, tokenizer=tokenizer, cache_dir=cache_dir)
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
    return model


def open_frozen(name: str, backend: str, tokenizer: str | None, cache_dir: Path) -> Model:
    """A model that is not trained, and so may be any that `transformers` runs."""
    if backend == "transformers":
        return open_foreign(name, tokenizer=tokenizer, cache_dir=cache_dir)
    try:
        return open_language_model(name, tokenizer, cache_dir)
    except NotNativeError as refusal:
        if backend == "megatron":
            raise
        try:
            model = open_foreign(name, tokenizer=tokenizer, cache_dir=cache_dir)
        except UserError as error:
            raise UserError(*refusal.problems, *error.problems) from error
        if not (model.path and may_stand_in(model.path)):
            raise
        log.info("transformers will run %s, as Megatron-Core can't: %s", name, refusal.problems[0].text)
        return model
