"""The tokens that the ranks write, against `transformers`."""

import functools
import math

import pytest
import torch
import transformers

from nemo_kd.verification import reference as reference_model
from tests.generation.helpers import alone, answers_in, greedy, load, run_generate, write_rows
from tests.tiny import FAMILIES, tiny_hf
from tests.training_runs import also_on_gpus

pytestmark = [pytest.mark.stack, pytest.mark.gpu]

# Mistral's window has 5 tokens, so some prompts end before it does and some after.
PROMPTS = [[3 + (11 * row + 5 * at) % 47 for at in range(size)] for row, size in enumerate([1, 9, 2, 14, 5, 3, 7])]
LIMIT = 12
# A tiny GPT-2 with a tied head only repeats a token, and tensor parallelism splits Mamba by its groups.
SETTINGS = {"gpt2": {"tie_word_embeddings": False}, "mamba2": {"n_groups": 2}}
SETTINGS |= dict.fromkeys(("gemma2", "gemma3_text"), SETTINGS["gpt2"])
LAYOUTS = {"one rank": {}, "TP=2": {"parallel.tp": 2}, "PP=2": {"parallel.pp": 2}}
MORE = [
    ("gpt2", {"parallel.tp": 2, "parallel.sp": True, "parallel.cp": 2}),
    ("mistral", {"parallel.pp": 2, "parallel.vpp": 2, "trainer.devices": 4}),
    ("qwen3_moe", {"parallel.ep": 2, "trainer.devices": 2}),
    ("mamba2", {"trainer.devices": 2}),
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.cache
    def of(family):
        folder = tiny_hf(tmp_path_factory.mktemp(family), family, seed=3, **SETTINGS.get(family, {}))
        model = reference_model.load(folder, torch.float32)
        stops = (2, greedy(model, PROMPTS[1], 4)[-1])  # so that rows end at different times
        transformers.GenerationConfig(eos_token_id=list(stops)).save_pretrained(folder)
        return folder, [greedy(model, prompt, LIMIT, stops) for prompt in PROMPTS], stops

    return of


@pytest.mark.parametrize(
    ("family", "layout"),
    [pytest.param(family, keys, id=f"{family}, {name}") for family in FAMILIES for name, keys in LAYOUTS.items()]
    + [pytest.param(family, keys, id=f"{family}, {keys}") for family, keys in MORE],
)
@also_on_gpus(4, pytest.mark.exhaustive)
def test_greedy_answers_are_those_of_transformers(reference, tmp_path, family, layout):
    model, expected, stops = reference(family)
    data = write_rows(tmp_path / "prompts.jsonl", alone(PROMPTS))
    flags = ["--temperature", 0, "--max-new-tokens", LIMIT, "--batch-size", 3]
    rows = run_generate(model, data, tmp_path / "answers.jsonl", *flags, keys=layout)
    assert [row["input_ids"] for row in rows] == [a + b for a, b in zip(PROMPTS, expected, strict=True)]
    assert answers_in(rows) == expected
    assert [row["truncated"] for row in rows] == [answer[-1] not in stops for answer in expected]
    assert min(map(len, expected)) < LIMIT == max(map(len, expected))


@pytest.mark.parametrize(
    ("temperature", "top_p", "layout"),
    [(1, 1, {}), (0.7, 1, {"parallel.tp": 2}), (1.3, 0.6, {"parallel.tp": 2})],
    ids=["plain", "TP=2", "TP=2 with top_p"],
)
def test_sampled_pairs_of_tokens_follow_the_models_distribution(tmp_path, temperature, top_p, layout):
    """Pairs, so that a token's random numbers must also be independent of those of the token before it."""
    tokens, draws, prompt = 13, 6000, [5, 9, 4]
    model = tiny_hf(tmp_path / "model", tokens=tokens, num_hidden_layers=1)
    data = write_rows(tmp_path / "prompts.jsonl", alone([prompt] * draws))
    flags = ["--temperature", temperature, "--top-p", top_p, "--max-new-tokens", 2, "--batch-size", 1000]
    answers = answers_in(run_generate(model, data, tmp_path / "answers.jsonl", *flags, keys=layout))
    counts = torch.bincount(torch.tensor([each[0] * tokens + each[-1] for each in answers]), minlength=tokens**2)

    def p_value(temperature):
        logits = load(model)(torch.tensor([[*prompt, first] for first in range(tokens)])).logits.double() / temperature
        first, second = (transformers.TopPLogitsWarper(top_p)(None, logits[:, at]).softmax(-1) for at in (-2, -1))
        second[2] = torch.arange(tokens) == 2  # an answer that stops at once is counted as two stop tokens
        expected = draws * (first[0, :, None] * second).flatten()
        return _chi_squared(counts, expected) if not counts[expected == 0].any() else 0

    assert p_value(temperature) > 0.01
    assert p_value(temperature * 1.2) < 1e-4  # the test has the power to see a small error


def _chi_squared(counts, expected):
    """Pearson's p-value. Cells that expect fewer than five draws are pooled."""
    rare = expected < 5
    cells = [*zip(counts[~rare], expected[~rare], strict=True), (counts[rare].sum(), expected[rare].sum())]
    terms = [(seen - wanted) ** 2 / wanted for seen, wanted in cells if wanted]
    return torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), torch.tensor(math.fsum(terms) / 2)).item()
