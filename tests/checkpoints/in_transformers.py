"""What the tests ask of one release of `transformers`, in a process of its own.

python -m tests.checkpoints.in_transformers save FOLDER
python -m tests.checkpoints.in_transformers save_older FOLDER
python -m tests.checkpoints.in_transformers load FOLDER
python -m tests.checkpoints.in_transformers save_foreign FOLDER
"""

import copy
import logging.handlers
import sys
import warnings
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.checkpoints.helpers import edit_json
from tests.every_family import SPAN, save_tiny, tiny_config
from tests.tiny import FAMILIES, YARN, tiny_hf

TOKENS = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(0))
TEXT = "the  1984 cafe\u0301 <a> then\n the<b>end"
CHAT = "{{ bos_token }}{{ tool_token }}{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
CLASSES = ("LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer", "TokenizersBackend")
_SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE = {"rope_type": "default", "rope_theta": 70.0}
# Settings that 5 spells in its own way, at values other than their defaults.
_SETTINGS = {
    "llama": {"rope_parameters": _ROPE | _SCALED | {"original_max_position_embeddings": 32}},
    "mistral": {"rope_parameters": _ROPE | {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True},
    "nemotron": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.75}},
    "gemma3_text": {"rope_scaling": None}
    | {
        "rope_parameters": {
            "full_attention": _ROPE | {"rope_type": "linear", "factor": 2.0},
            "sliding_attention": dict(_ROPE, rope_theta=9.0),
        }
    },
    "smollm3": {"rope_parameters": _ROPE | YARN},
    **{family: {"rope_parameters": dict(_ROPE)} for family in ("qwen3", "mixtral", "qwen3_moe")},
}
_LINEAR, _LOCAL = {"rope_type": "linear", "factor": 3.0}, _ROPE | {"rope_theta": 9.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
# For `transformers` to run: a family, and what to put into the `rope_parameters` of its text model.
FOREIGN = {
    "a scaling that 4.57's config refuses": ("olmo2", _ROPE | YARN),
    "LongRoPE": ("granite", _ROPE | _LONG | {"factor": 2.0, "original_max_position_embeddings": SPAN}),
    "other names": ("gpt_neox", _ROPE | {"partial_rotary_factor": 0.75}),
    "a share": ("glm4", _ROPE | _LINEAR | {"partial_rotary_factor": 0.75}),
    "a base for each kind of layer": ("gemma3n_text", {"full_attention": _ROPE | _LINEAR, "sliding_attention": _LOCAL}),
    "a scaling for one kind of layer": ("olmo3", {"full_attention": _ROPE | YARN, "sliding_attention": _ROPE}),
    "text_config": ("llama4", _ROPE),
    "names of layers": ("granitemoehybrid", _ROPE),
    "a name for experts": ("qwen3_moe", _ROPE),
    "infinity": ("mamba2", {}),
}
LONG_TOKENS = torch.arange(3, 3 + SPAN + 8)[None]


def _tokenizer(name):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["▁", "\n"] * (name == "LlamaTokenizer")
    merges = [("t", "h"), ("th", "e"), ("1", "9"), ("Ġ", "Ġ"), ("Ġ", "1")]
    pieces = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    vocabulary = {"vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "tool_token": "<b>"}
    special |= {"extra_special_tokens": ["<a>"], "chat_template": CHAT}
    if name != "TokenizersBackend":
        return getattr(transformers, name)(**vocabulary, **special)
    core = transformers.GPT2Tokenizer(**vocabulary, **special, add_prefix_space=True, add_bos_token=True)
    return transformers.TokenizersBackend(tokenizer_object=core.backend_tokenizer, **special)


def save(folder):
    for family in FAMILIES:
        tiny_hf(folder / family, family, **_SETTINGS.get(family, {}))
    for family in ("mixtral", "qwen3_moe"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / family)
        model.save_pretrained(tiny_hf(folder / f"fused_{family}"), save_original_format=False)
    for name in CLASSES:
        family = "qwen2" if name == "Qwen2Tokenizer" else "llama"
        _tokenizer(name).save_pretrained(tiny_hf(folder / name, family, vocab_size=280))
    load(folder)


def save_older(folder):
    """Run by 4.57. Each has something of which a release warns, or on which the two disagree."""

    def byte_level(name, pieces, merges, splitter, **sizes):
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", *pieces]
        core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
        core.pre_tokenizer = splitter
        tiny_hf(folder / name, vocab_size=len(pieces), tie_word_embeddings=True, **sizes)
        for file in (folder / name).glob("*token*"):
            file.unlink()
        transformers.GPT2TokenizerFast(tokenizer_object=core).save_pretrained(folder / name)

    plain, words = pre_tokenizers.ByteLevel(add_prefix_space=False), [f"w{index}" for index in range(100_000)]
    byte_level("large_llama", words, [], plain, hidden_size=6, head_dim=4)  # so it is exported as a Mistral
    byte_level("large_qwen2", words, [], plain, hidden_size=8, family="qwen2")
    edit_json(folder / "large_qwen2/tokenizer.json", normalizer={"type": "NFC"})  # as Qwen's has
    byte_level("digits_apart", ["19"], [("1", "9")], pre_tokenizers.Sequence([pre_tokenizers.Digits(True), plain]))

    settings = tiny_hf(folder / "no_bos") / "tokenizer_config.json"
    edit_json(settings, tokenizer_class="LlamaTokenizer", add_bos_token=False, add_eos_token=True)

    for file in tiny_hf(folder / "sentencepiece", vocab_size=300).glob("*token*"):
        file.unlink()
    with (folder / "sentencepiece/tokenizer.model").open("wb") as file:
        text = iter(["the quick brown fox jumps over the lazy dog"])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text,
            model_writer=file,
            vocab_size=300,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
        )

    for file in tiny_hf(folder / "negative_ids").glob("[cg]*.json"):
        edit_json(file, pad_token_id=-1)
    load(folder)


@torch.no_grad()
def save_foreign(folder):
    logits = {}
    for name, (family, rope) in FOREIGN.items():
        config = tiny_config(family)
        getattr(config.get_text_config(), "rope_parameters", {}).update(copy.deepcopy(rope))
        logits[name] = save_tiny(folder / name, config)(input_ids=LONG_TOKENS, use_cache=False).logits[0]
    torch.save(logits, folder / f"seen_by_{transformers.__version__[0]}.pt")


def observe(tokenizer):
    chat = [{"role": "user", "content": TEXT}]
    return {
        "inputs": dict(tokenizer(TEXT)),
        "size": len(tokenizer),
        "special": sorted(tokenizer.all_special_tokens),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False),
    }


@torch.no_grad()
def load(folder):
    """Open each model in the folder as a user would, and note what it computes and all that the library says."""
    seen, log = {}, logging.handlers.BufferingHandler(1000)
    transformers.logging.add_handler(log)
    for path in (config.parent for config in folder.glob("*/config.json")):
        transformers.logging.warning_once.cache_clear()
        log.flush()
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(path)
                model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
                seen[path.name] = {"logits": model(TOKENS).logits, "tokenizer": observe(tokenizer)}
            except Exception as error:
                seen[path.name] = {"error": str(error)}
        said = [record.getMessage() for record in log.buffer] + [str(warning.message) for warning in raised]
        seen[path.name]["warnings"] = said
    torch.save(seen, folder / f"seen_by_{transformers.__version__[0]}.pt")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    {"save": save, "save_older": save_older, "load": load, "save_foreign": save_foreign}[sys.argv[1]](Path(sys.argv[2]))
