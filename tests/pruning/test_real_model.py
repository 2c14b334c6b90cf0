import pytest
import torch
import torch.nn.functional as F

from benchmarks.pruning import MODEL, SHARES, truncated
from nemo_kd.checkpoints import open_model
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import load_tokenizer
from tests.pruning.helpers import our_logits, prune, sample

pytestmark = [pytest.mark.hub, pytest.mark.stack]


@pytest.fixture(scope="module")
def model():
    return open_model(MODEL)


@pytest.fixture(scope="module")
def ids(model, shared_data):
    text = (shared_data / "wikitext-2-valid.txt").read_text(encoding="utf-8")[:30_000]
    return load_tokenizer(model.tokenizer_dir).encode(text)


@pytest.mark.parametrize(
    ("axis", "share"),
    [
        pytest.param(axis, share, marks=[pytest.mark.exhaustive] * (axis != "hidden_size"))
        for axis, share in (SHARES | {"num_layers": (29, 30)}).items()
    ],
)
def test_importance_starts_lower_than_truncation(model, ids, axis, share):
    """The benchmark's comparison, on few enough tokens and removals for a test."""
    size = getattr(model.architecture, axis) * share[0] // share[1]
    config = PruneConfig(**{axis: size}, depth_tokens=16, width_tokens=128, refit=False)
    held_out = ids[-129:]

    def loss(student):
        return F.cross_entropy(our_logits(student, [sample(held_out[:-1])]), torch.tensor(held_out[1:]))

    assert loss(prune(model, config, [sample(ids[:1000])]).model) < loss(truncated(model, config))
