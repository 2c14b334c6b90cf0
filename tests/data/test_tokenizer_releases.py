"""A tokenizer's folder gives the same ids under transformers 4.57 and 5.

Run as a module, it prints what the installed release makes of the tokenizers in a folder.
"""

import io
import json
import sys
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus.encoding import Encoder
from nemo_kd.data.tokenizer import copy_tokenizer, load_tokenizer, tokenizer_folder, with_template_defaults
from tests.environments import needs_both, run_in

pytestmark = needs_both
TEXTS = ["the  1984 cafe\u0301", " the fox</s> the<s>the\n", "<|endoftext|> the<unk>the <a> the<a>"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
QWEN |= {"unk_token": None, "additional_special_tokens": ["<a>"]}
# The files, tokenizer_config.json, and the model's type.
CASES = {
    "Llama 2": (["pieces"], LLAMA | {"legacy": False, "add_bos_token": True}, "llama"),
    "an end and no start": (["pieces"], LLAMA | {"add_bos_token": False, "add_eos_token": True}, "llama"),
    "no class": (["pieces"], {}, "mistral"),
    "Phi-3": (["pieces"], LLAMA | {"add_bos_token": False}, "phi3"),
    "Gemma": (["pieces"], {"tokenizer_class": "GemmaTokenizer"}, "gemma2"),
    "SentencePiece": (["model"], {}, "llama"),
    "SentencePiece, not legacy": (["model"], LLAMA | {"legacy": False, "add_bos_token": False}, "mistral"),
    "a unigram model": (["unigram"], LLAMA | {"legacy": False}, "llama"),
    "converted again": (["pieces", "model"], LLAMA | {"legacy": False, "add_prefix_space": True}, "mistral"),
    "converted with no space": (["pieces", "model"], LLAMA | {"add_prefix_space": False}, "llama"),
    "Llama's class on bytes": (["bytes"], {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}, "qwen2"),
    "digits apart": (["digits"], {"tokenizer_class": "GPT2Tokenizer"}, "llama"),
    "GPT-2": (["bytes"], {}, "gpt2"),
    "a space in front": (["bytes"], {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "gpt2"),
    "a vocabulary and merges": (["merges"], {}, "gpt2"),
    "NeoX": (["bytes"], {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": True}, "mamba2"),
    "Qwen2": (["digits"], QWEN, "qwen2"),
    "generic": (["digits"], {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}, "qwen2"),
}


def sentencepiece_model(**changes):
    model, text = io.BytesIO(), iter(["the quick brown fox jumps over the lazy dog"])
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_writer=model, **options | changes)
    return model.getvalue()


def write(kind, folder):
    if kind in ("model", "unigram"):
        unigram = {"model_type": "unigram", "hard_vocab_limit": False, "user_defined_symbols": ["<a>"]}
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(**unigram if kind == "unigram" else {}))
        return
    if kind == "pieces":
        model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
        vocabulary = {model.id_to_piece(index): index for index in range(len(model))}
        halves = ((piece[:at], piece[at:]) for piece in vocabulary for at in range(1, len(piece)))
        merges = [pair for pair in halves if set(pair) <= vocabulary.keys()]
        core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        core.add_special_tokens(["<unk>", "<s>", "</s>"])
    else:
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "19", "th", "Ġth", "<|endoftext|>"]
        merges = [("1", "9"), ("t", "h"), ("Ġ", "th")]
        core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
        plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.pre_tokenizer = (
            pre_tokenizers.Sequence([pre_tokenizers.Digits(True), plain]) if kind == "digits" else plain
        )
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens([AddedToken("<|endoftext|>", normalized=True, special=True)])
    if kind == "merges":
        core.model.save(str(folder))
    else:
        core.save(str(folder / "tokenizer.json"))


def observe(folder):
    tokenizer = load_tokenizer(folder)
    encoder = Encoder(tokenizer, DataConfig())
    ids = [tokenizer(text).input_ids for text in TEXTS]
    return {
        "ids": ids,
        "texts": list(map(encoder.decode, ids)),
        "roles": {role: token for role, token in tokenizer.special_tokens_map.items() if role.endswith("_token")},
        "marks": encoder.marks,
        "padding_side": tokenizer.padding_side,
        "stored by runs": [encoder.vocabulary, encoder.fingerprint],
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """The folder of the cases, and what 4.57 makes of each, and of the copies that 5 has made."""
    parent = tmp_path_factory.mktemp("tokenizers")
    for name, (kinds, settings, model_type) in CASES.items():
        (folder := parent / name).mkdir()
        for kind in kinds:
            write(kind, folder)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        copy_tokenizer(folder, parent / f"{name}, copied")
        with_template_defaults(folder, {"a": 1}, parent / "cache").rename(parent / f"{name}, saved")
    return parent, json.loads(run_in(4, "tests.data.test_tokenizer_releases", parent))


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_copies_give_the_ids_of_4_in_both(seen, name):
    parent, by_4 = seen
    for each in (name, f"{name}, copied", f"{name}, saved"):
        assert observe(tokenizer_folder(parent / each)) == by_4[name], each
        assert by_4[each] == by_4[name], each


if __name__ == "__main__":
    folders = (file.parent for file in Path(sys.argv[1]).glob("*/tokenizer_config.json"))
    print(json.dumps({folder.name: observe(folder) for folder in folders}))
