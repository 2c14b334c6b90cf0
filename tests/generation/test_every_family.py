"""A model that `transformers` runs answers each prompt of a batch as it answers that prompt alone."""

import pytest
import torch
import transformers

from nemo_kd.backends.transformers import TransformersBackend
from nemo_kd.backends.transformers.running import Tap, TransformersModel
from nemo_kd.errors import UserError
from tests.every_family import SPAN, TOKENS, save_all, save_tiny, show, tiny_config
from tests.ranks import run_ranks

pytestmark = pytest.mark.stack

# Some share a length, some cross SPAN as they are answered, and some begin beyond it.
LENGTHS = [1, 9, 2, SPAN - 4, 2, SPAN + 6, SPAN + 6, SPAN + 16, SPAN - 7, 1, SPAN - 4]
PROMPTS = [[3 + (11 * row + 5 * at) % 59 for at in range(size)] for row, size in enumerate(LENGTHS)]
LIMIT, STOPS = 8, [2, 10, 20, 30, 40]  # with so many, rows end at different steps


def _fresh(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def _alone(folder, prompt):
    """From a model that has seen nothing else. The answer, and the logits at the prompt's end."""
    ids, model = torch.tensor([prompt]), _fresh(folder)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    logits, model.generation_config = model(**inputs, use_cache=False).logits[0, -1], transformers.GenerationConfig()
    # Their own caches fail at one token, and with eager attention where LongRoPE switches.
    has_cache = (model.config.model_type, len(prompt)) != ("recurrent_gemma", 1) and "longrope" not in str(model.config)
    written = model.generate(**inputs, max_new_tokens=LIMIT, eos_token_id=STOPS, pad_token_id=0, use_cache=has_cache)
    return written[0, len(prompt) :].tolist(), logits


def on_the_device(folder):
    return TransformersModel.load(TransformersBackend().open(str(folder)).architecture, folder, torch.float32)


@torch.no_grad()
def logits_together(model, examples):
    """Each one's, when they are given as one batch."""
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, examples)), batch_first=True)
    places = [(row, slice(0, len(each))) for row, each in enumerate(examples)]
    (final,) = model.states(tokens, places, {"final": Tap(model.output_layer, True)}).values()
    return [model.head(final[span, row], model.weight()).logits().tolist() for row, span in places]


def _way(generator):
    """How its shortest rows are batched."""
    return (
        "paged"
        if generator.longest_paged_row
        else generator.padded.batching + ", whole" * (not generator.padded.drops_rows)
    )


def _together(folders):
    from megatron.core import parallel_state

    from nemo_kd.backends.sampling import Request, Sampling
    from nemo_kd.backends.transformers.generator import TransformersGenerator

    parallel_state.initialize_model_parallel()
    results = {}
    for name, folder in folders.items():
        try:
            model = on_the_device(folder)
            generator = TransformersGenerator(model, TOKENS, STOPS, 8)
            answers = generator.answer([Request(prompt, LIMIT) for prompt in PROMPTS], Sampling(temperature=0))
        except UserError as error:
            results[name] = str(error)
            continue
        logits = [each[-1] for each in logits_together(model, PROMPTS)]
        results[name] = _way(generator), [answer.tokens for answer in answers], logits
    return results


def outcomes(folders):
    """For each model, how it was batched, whether that differed from alone, or why it was refused."""
    found = {}
    for name, folder in folders.items():
        try:
            TransformersBackend().open(str(folder))
        except UserError as error:
            found[name] = f"refused: {error}"
    opened = {name: folder for name, folder in folders.items() if name not in found}
    for name, result in run_ranks(_together, 1, opened, on_gpu=False)[0].items():
        if isinstance(result, str):
            found[name] = f"refused: {result}"
            continue
        answers, logits = zip(*(_alone(folders[name], prompt) for prompt in PROMPTS), strict=True)
        is_close = torch.allclose(torch.tensor(result[2]), torch.stack(logits), atol=1e-3)
        found[name] = "other answers" if result[1] != list(answers) else result[0] if is_close else "other logits"
    return found


def test_each_trait_that_ties_a_row_to_its_batch(tmp_path):
    long_rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 8.0}, "max_position_embeddings": SPAN}
    traits = {
        "attention sinks": ("padded", "gpt_oss", {}),
        "a window that misplaces the mask": ("paged", "phimoe", {}),
        "dynamic RoPE": ("paged", "olmo2", dynamic),
        "LongRoPE": ("paged", "phi3", {"rope_scaling": long_rope, "original_max_position_embeddings": SPAN}),
        "attention that sharpens": ("paged", "llama4", {}),
        "a recurrence that masks": ("padded", "bamba", {}),
        "a recurrence with biases": ("by length", "mamba2", {"use_bias": True}),
        "positions that count padding": ("by length", "trocr", {}),
        "a state that layers keep": ("by length, whole", "recurrent_gemma", {}),
        "rows that mix": ("alone, whole", "rwkv", {}),
    }
    for name, (_, family, changes) in traits.items():
        save_tiny(tmp_path / name, tiny_config(family, **changes))
    assert outcomes({name: tmp_path / name for name in traits}) == {name: each[0] for name, each in traits.items()}


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_every_causal_family_answers_as_alone_or_is_refused(tmp_path):
    """`pytest -s` shows the families of each outcome."""
    families = show(outcomes(save_all(tmp_path)), tmp_path)
    assert not families["other answers"] and not families["other logits"]
    assert len(families["paged"]) >= 100 and len(families["paged"] + families["padded"]) >= 150
