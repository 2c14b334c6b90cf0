import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nemo_kd.checkpoints import open_model, write_nemo
from tests.checkpoints.helpers import TOKENS, hf_logits
from tests.tiny import tiny_hf

SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0}
MODELS = {
    "llama": {"rope_scaling": SCALING | {"original_max_position_embeddings": 64}, "rope_theta": 500.0},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {},
    "smollm3": {"use_sliding_window": False},  # NeMo's own attention follows a window only without a mask
    # These name a config class of ours, which NeMo imports. They come last, as that stays imported.
    "gemma2": {"sliding_window": 16},
    "phi3": {},
}


@pytest.mark.stack
@pytest.mark.container
def test_stock_nemo_opens_our_context_and_weights(tmp_path):
    sources = {family: tiny_hf(tmp_path / f"{family}_hf", family, **settings) for family, settings in MODELS.items()}
    for family, source in sources.items():
        write_nemo(open_model(source), tmp_path / family)
    torch.save(TOKENS, tmp_path / "tokens.pt")
    command = [sys.executable, Path(__file__).with_name("stock_nemo.py"), "tokens.pt", *MODELS]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-3000:]
    for family, source in sources.items():
        seen = torch.load(tmp_path / f"{family}.pt")
        torch.testing.assert_close(seen["logits"], hf_logits(source), atol=1e-4, rtol=0)
        assert (seen["text"], seen["eos"]) == ("abc", 2)
