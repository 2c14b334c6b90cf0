"""Two small tokenizers that cut text in different places, each with a chat template, and some text for them."""

import string
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

END_OF_TEXT, END_OF_TURN = "<end>", {"bytes": "<done>", "pieces": "<over>"}
# A prompt, an answer, and what only the teacher sees.
TRAINING = (
    ("Order?", "the café at the corner, 12 €", "It is then open"),
    ("Year?", "2024, then 1999", ""),
    ("Code", "def then():\n    return 120\n", "Indent"),
    ("How?", "naïve 🙂 thing 😀", ""),
    ("Say", "there", "éé"),
    ("Rest", "a\n\n        other  réturn", ""),
    ("日本?", "日本 in the year 20", "東京"),
    ("Why", "nothing, in 199 theories", ""),
)
HELD_OUT = (("Cost?", "the 🙂 café: 2012", "Cheap"), ("Go", "  in\tthere", ""), ("And", "returning then é", "On"))
_WORDS = {
    "bytes": ["the", " the", " then", "ing", " in", "    ", "12", "20", "199", " caf", "é", "🙂", "return", "er", "日"],
    "pieces": ["the", " the", " there", "in", " in", "  ", " café", " re", "turn", "er", " year", "ther"],
}
_TEMPLATES = {
    "bytes": "{% for turn in messages %}<turn>{{ turn.role[0] }}\n{{ turn.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}",
    "pieces": "<s>{% for turn in messages %}<turn>{{ turn.role[:2] }}:\n{{ turn.content }}<over>{% endfor %}"
    "{% if add_generation_prompt %}<turn>as:\n{% endif %}",
}


def make_tokenizer(kind: str) -> Any:
    """`bytes` is a byte-level BPE. `pieces` is a SentencePiece model, with a start token and a fallback to bytes."""
    if kind == "bytes":
        splitter: Any = pre_tokenizers.ByteLevel(add_prefix_space=False)
        whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet, words = sorted(splitter.alphabet()), [whole.pre_tokenize_str(word)[0][0] for word in _WORDS[kind]]
    else:
        splitter = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_lowercase, *"▁é€"]
        words = [word.replace(" ", "▁") for word in _WORDS[kind]]
    merges = list(dict.fromkeys((word[:at], word[at]) for word in words for at in range(1, len(word))))
    special = [END_OF_TEXT, END_OF_TURN[kind], "<turn>", "<mask>" if kind == "bytes" else "<s>"]
    vocabulary = {name: index for index, name in enumerate(dict.fromkeys([*special, *alphabet, *map("".join, merges)]))}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind == "pieces"))
    backend.pre_tokenizer = splitter
    backend.add_special_tokens(special)
    if kind == "bytes":
        backend.decoder = decoders.ByteLevel()
    else:
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, chat_template=_TEMPLATES[kind]
    )
