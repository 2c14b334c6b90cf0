"""An export's tokenizer gives the ids that training used."""

import json

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from nemo_kd.checkpoints import open_model
from nemo_kd.data import load_tokenizer
from tests.checkpoints.helpers import run_convert
from tests.tiny import tiny_hf


def merge(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("family", "is_mended"), [("mistral", True), ("llama", False)])
def test_mistrals_regex_is_mended_only_if_it_was_in_training(tmp_path, family, is_mended):
    words = ["iPhone", "i", "Phone", *(f"w{number}" for number in range(100_001))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\w+"), "isolated")])
    source = tiny_hf(tmp_path / "in", family, vocab_size=100_100, hidden_size=8)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(source)
    as_4_saves = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": True}
    (source / "tokenizer_config.json").write_text(json.dumps(as_4_saves))
    merge(source / "config.json", {"transformers_version": "4.51.0"})
    assert run_convert(source, tmp_path / "out", "--to", "hf") == 0
    for folder in (source, tmp_path / "out"):
        assert load_tokenizer(folder).tokenize("iPhone") == (["i", "Phone"] if is_mended else ["iPhone"])


def test_a_llama_tokenizer_that_5_saved_still_pads_on_the_left(tmp_path):
    source = tiny_hf(tmp_path / "in")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings.pop("padding_side", None)
    settings |= {"tokenizer_class": "LlamaTokenizer", "backend": "tokenizers"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(open_model(source).tokenizer_dir).padding_side == "left"


def test_a_window_that_only_the_cache_follows_is_named(tmp_path, capsys):
    merge(tiny_hf(tmp_path / "in") / "config.json", {"sliding_window": 4, "compression_config": {}})
    assert run_convert(tmp_path / "in", tmp_path / "out", "--to", "hf") == 0
    assert "sliding_window, which Llama follows only in its cache" in capsys.readouterr().err
