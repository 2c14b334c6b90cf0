"""A folder in which every model and file that the manual names exists, and is tiny."""

import json
import site
import sys
import sysconfig
import venv
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.tiny import tiny_hf

ROOT = Path(__file__).parents[2]
TEXT = " ".join(" ".join(topics.values()).split())
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# The manual cuts this one to 15 layers, and a benchmark cuts a third of its heads.
DEEP = {"num_hidden_layers": 16, "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
DEEP |= {"intermediate_size": 96, "tie_word_embeddings": True}
MODELS = {
    SMOL: DEEP,
    f"{SMOL}-Instruct": {"num_hidden_layers": 2},
    "HuggingFaceTB/SmolLM2-360M-Instruct": {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 128},
}


def byte_level(size, text=TEXT):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], size, special_tokens=["<|endoftext|>", "<s>", "</s>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


def write_model(folder, tokenizer, family="llama", **settings):
    tiny_hf(folder, family, seed=len(str(folder.name)), vocab_size=len(tokenizer), **settings)
    for file in folder.glob("*token*"):
        file.unlink()
    tokenizer.chat_template = TEMPLATE if folder.name.endswith("Instruct") else None
    tokenizer.save_pretrained(folder)


def write_world(folder):
    tokenizer = byte_level(512)
    for name, settings in MODELS.items():
        write_model(folder / name, tokenizer, max_position_embeddings=2048, **settings)
    write_model(folder / "distilbert/distilgpt2", byte_level(400, TEXT[:50_000]), "gpt2", n_positions=1024)

    (folder / "corpus.txt").write_text(TEXT[:30_000])
    for name in ("valid.txt", "test.txt"):  # in place of WikiText-2
        (folder / name).write_text(TEXT[:200_000])
    prompts = [{"prompt": f"What is {topic}?"} for topic in topics]
    questions = [{"role": "user", "content": row["prompt"]} for row in prompts]
    answers = [{"role": "assistant", "content": " ".join(text.split()[:12])} for text in topics.values()]
    chats = [{"messages": turns} for turns in zip(questions, answers, strict=True)]
    for name, rows in (("prompts", prompts), ("chats", chats)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def as_a_checkout(folder):
    """With an environment of its own in front of ours, so that what the manual installs stays there."""
    for name in ("Makefile", "benchmarks", "recipes", "pyproject.toml", "constraints.txt"):
        (folder / name).symlink_to(ROOT / name)
    environment = folder / ".venv"
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "base.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    (environment / "bin/pip").write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    (environment / "bin/pip").chmod(0o755)
    (environment / "installed").touch()
    return [environment / "bin", Path(sys.executable).parent]
