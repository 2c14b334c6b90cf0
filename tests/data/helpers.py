import csv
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


# Shows reasoning since the last question, tools, calls and results.
AGENT = (
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CUTS_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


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


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def marked(data):
    """The text of each training sample, with its counted tokens between ⟦ and ⟧."""
    from nemo_kd.data import load_tokenizer

    tokenizer, texts = load_tokenizer(data.tokenizer_dir), []
    for sample in by_id(data):
        counts = np.concatenate([[False], sample["loss_mask"][:-1] > 0])
        length = np.flatnonzero(sample["tokens"]).max() + 1
        runs = np.split(np.arange(length), np.flatnonzero(np.diff(counts[:length])) + 1)
        decoded = [(tokenizer.decode(sample["tokens"][run]), counts[run[0]]) for run in runs]
        texts.append("".join(f"⟦{text}⟧" if is_counted else text for text, is_counted in decoded))
    return texts


def store(path, rows):
    """Write rows as the file's name says. `.hf` is a saved dataset, and `.hf.parquet` is its export."""
    import datasets
    import pyarrow.parquet

    columns = list(dict.fromkeys(column for row in rows for column in row))
    if ".hf" in path.suffixes:
        source = jsonl(path.with_name(f".{path.name}.jsonl"), rows)
        dataset = datasets.Dataset.from_json(str(source), cache_dir=str(path.parent / ".datasets"))
        dataset.to_parquet(path) if path.suffix == ".parquet" else dataset.save_to_disk(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in columns}), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            for row in rows:
                writer.writerow({key: each if isinstance(each, str) else json.dumps(each) for key, each in row.items()})
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        jsonl(path, rows)
    return path
