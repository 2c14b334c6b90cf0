from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_kd.backends import anatomy, backend_of, open_any
from nemo_kd.backends.sampling import seed_of
from nemo_kd.checkpoints import open_model, write_hf
from nemo_kd.config.prune import PruneConfig
from nemo_kd.pruning import generating, ridge, stack
from nemo_kd.pruning.ridge import Ridge
from tests.pruning.helpers import hf_logits, on_a_rank, prune, sample
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack
ROWS = torch.randint(50, (72, 24), generator=torch.Generator().manual_seed(1))
CORPUS, HELD_OUT = [sample(row) for row in ROWS[:64].tolist()], ROWS[64:]
CUTS = {"num_layers": 2, "hidden_size": 24, "ffn_hidden_size": 24, "num_attention_heads": 2, "num_query_groups": 1}


def held_out_kl(source, folder, **settings):
    backend_of(source.architecture).write_hf(prune(source, PruneConfig(**settings), CORPUS).model, folder)
    ours, theirs = (hf_logits(path, HELD_OUT).log_softmax(-1) for path in (folder, source.path))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@pytest.mark.parametrize("axis", CUTS)
@pytest.mark.parametrize(
    ("family", "tied"),
    [
        ("llama", True),
        ("qwen3", False),
        ("gemma2", True),
        pytest.param("nemotron", False, marks=pytest.mark.exhaustive),
    ],
)
def test_the_refit_lowers_the_kl_on_each_axis(family, tied, axis, tmp_path):
    source = open_model(tiny_hf(tmp_path / "source", family, tie_word_embeddings=tied))
    cut, fitted = (
        held_out_kl(source, tmp_path / str(flag), **{axis: CUTS[axis]}, refit=flag) for flag in (False, True)
    )
    assert fitted < 0.9 * cut


def test_a_neuron_takes_over_from_its_twin(tmp_path):
    """The cut loses half of each MLP's output, and a fit can bring all of it back."""
    source = open_model(tiny_hf(tmp_path / "random"))
    tensors, half = dict(source.tensors), source.architecture.ffn_hidden_size // 2
    for name, tensor in tensors.items():
        if "linear_fc1" in name:
            tensor.view(2, 2, half, -1)[:, 1] = tensor.view(2, 2, half, -1)[:, 0]
        elif "linear_fc2" in name:
            tensor[:, half:] = tensor[:, :half] * 0.01
    write_hf(replace(source, tensors=tensors), tmp_path / "twins")
    twins = open_model(tmp_path / "twins")
    cut, fitted = (held_out_kl(twins, tmp_path / str(flag), ffn_hidden_size=half, refit=flag) for flag in (False, True))
    assert fitted < cut / 10


@pytest.mark.parametrize("family", ["llama", "gpt2", "granite"])
def test_a_kept_layer_takes_the_neurons_of_a_dropped_one(family, tmp_path):
    """The second layer is a weak MLP alone, and half of the first one's neurons are idle. No fit alone mends that."""
    folder = tiny_hf(tmp_path / "source", family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 2})
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for place, layer in enumerate(anatomy.layers_of(model)):
        attention, mlp = (anatomy.matrix(layer.get_submodule(each.writer)) for each in anatomy.blocks(layer, 32))
        mlp[:, place::2] = 0
        mlp *= (0.1, 0.05)[place]
        attention *= 1 - place
    model.save_pretrained(folder)
    source = open_any(folder)
    cut, fitted = (held_out_kl(source, tmp_path / str(flag), num_layers=1, refit=flag) for flag in (False, True))
    assert fitted < cut / 20


def test_a_wide_gram_matrix_is_made_in_parts():
    inputs = torch.randn(9, 1100, generator=torch.Generator().manual_seed(0))
    assert_close(ridge._gram(inputs), inputs.T @ inputs)


def test_the_ridge_follows_the_noise():
    generator = torch.Generator().manual_seed(0)
    inputs, truth, noise = (torch.randn(size, generator=generator) for size in ((400, 100), (20, 100), (400, 20)))

    def solved(errors):
        ridge = Ridge()
        for part in zip(inputs.split(80), errors.split(80), strict=True):
            ridge.add(*part)
        return ridge.solve()

    squares = (inputs @ truth.T).square().sum(1).view(-1, 80)
    weights = 1 / (squares + 0.1 * squares.median(1, keepdim=True).values)
    gram = (inputs.T * weights.flatten() @ inputs).double()
    pull = 1e-3 * (gram.diagonal() + 1e-3 * gram.diagonal().mean())
    weakest = torch.linalg.solve(gram + pull.diag(), gram @ truth.double().T).T
    assert_close(solved(inputs @ truth.T).double(), weakest, atol=1e-4, rtol=0)
    assert solved(noise) is None
    wild = inputs @ truth.T + 1e4 * noise * (torch.arange(400)[:, None] % 50 == 0)
    assert (solved(wild) - truth).norm() < 0.1 * truth.norm()
    noisy = inputs @ truth.T + 20 * noise
    assert (solved(noisy) - truth).norm() < 0.8 * (torch.linalg.lstsq(inputs, noisy).solution.T - truth).norm()


def _generated(folder, room):
    stack._HOST_BYTES = room
    return [each["tokens"].tolist() for each in generating.generated_samples(stack.Stack(open_any(folder)), 200)]


@pytest.mark.parametrize(("family", "room"), [("gpt2", 0), ("gemma3_text", 2**30), ("granite", 0), ("granite", 2**30)])
@torch.no_grad()
def test_the_source_writes_what_transformers_would_sample(family, room, tmp_path):
    ids = torch.tensor(on_a_rank(_generated, tiny_hf(tmp_path, family), room))
    draws = torch.tensor([[seed_of(row, at) % 2**24 / 2**24 for at in range(ids.size(1))] for row in range(len(ids))])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    below = model(ids).logits.softmax(-1).cumsum(-1)[:, :-1]
    assert (ids[:, 0] == model.config.bos_token_id).all()
    assert torch.equal(ids[:, 1:], (below < draws[:, 1:, None]).sum(-1))


def test_the_record_counts_the_tokens_of_a_small_corpus_once(tmp_path):
    kept = prune(open_model(tiny_hf(tmp_path)), PruneConfig(num_layers=2, refit_tokens=1000), CORPUS[:3]).kept
    assert (kept["refit"]["corpus_tokens"], kept["refit"]["written_tokens"]) == (72, 250)
