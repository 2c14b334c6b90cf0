import json
import random

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["[INST]", "[/INST]", "[TOOL_CALLS]"]
WORDS = ["the", "a", "lobster", "mill", "café", "sails", "runs", "of", "blue", "1914", "it's", "(red)", "sea.", "oil,"]
WORDS += ["engine\n", "日本語。", "two  spaces\n\n"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words)).strip()


def save_tokenizer(folder, style="bytes", **settings):
    """A small BPE that starts each text with <s>, in the style of Llama 3 or of SentencePiece."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([prose(500)], trainer)
    if style == "legacy":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": CHATML} | settings
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(folder)
    return folder


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(lengths, first=1):
    """Tokenized rows in which no id occurs twice."""
    ends = first + np.cumsum(lengths)
    return [{"input_ids": list(range(end - length, end))} for length, end in zip(lengths, ends, strict=True)]


def by_id(data):
    return list(data.train.by_id)


def counted(samples):
    return [int(label) for sample in samples for label in sample["labels"][sample["loss_mask"] > 0]]


def answers(sample, tokenizer):
    """The text of each run of counted tokens."""
    edges = np.flatnonzero(np.diff(sample["loss_mask"], prepend=0, append=0)).reshape(-1, 2)
    return [tokenizer.decode(sample["labels"][start:end]) for start, end in edges]


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]
