"""From `generate` to `train`, over random templates, stop tokens and pairs of tokenizers.

The teacher is a Markov chain over a small grammar of reasoning, words and calls. What it generated is known from a
second job, which gets the same prompts as ids. What the student should learn is worked out here, from that grammar.
"""

import random
from dataclasses import dataclass

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data
from tests.data.helpers import answers, turns
from tests.generation.helpers import alone, answers_in, run_generate, write_rows
from tests.training_runs import rows, run_train

pytestmark = pytest.mark.stack
PROMPTS = [turns(("user", f"Question {number}?")) for number in range(40)]


@dataclass(frozen=True)
class Habits:
    """Of a template. `end` and `after_call` are empty where the next turn's marker ends an answer."""

    name: str
    think: tuple[str, str]
    field: str
    end: str
    after_call: str
    spare_ids: int

    @classmethod
    def drawn(cls, draw, name):
        end = draw.choice([f"<|{name}_end|>", f"<|{name}_end|>", "<|eos|>", ""])
        think = draw.choice([("<think>", "</think>"), (f"<|{name}_muse|>", f"<|{name}_say|>")])
        after_call = end and draw.choice([end, f"<|{name}_wait|>"])
        field = draw.choice(["thinking", "reasoning_content"])
        return cls(name, think, field, end, after_call, draw.randrange(1, 9))

    def mark(self, role):
        return f"<|{self.name}_{role}|>"

    @property
    def stops(self):
        return self.end or self.mark("user"), self.after_call or self.mark("tool")

    @property
    def tokenizer(self):
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{n}" for n in range(self.spare_ids)]
        core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        roles = map(self.mark, ["user", "assistant", "tool", "call"])
        core.add_special_tokens(list(dict.fromkeys([*roles, *self.think, *self.stops, "<|eos|>", "<|halt|>"])))
        template = (
            f"{{% for m in messages %}}<|{self.name}_{{{{ m.role }}}}|>"
            f"{{% if m.{self.field} %}}{self.think[0]}{{{{ m.{self.field} }}}}{self.think[1]}{{% endif %}}"
            "{{ m.content }}"
            f"{{% for c in m.tool_calls or [] %}}{self.mark('call')}"
            "{{ c.function.name }}={{ c.function.arguments | tojson }}{% endfor %}"
            f"{{{{ '{self.after_call}' if m.tool_calls else '{self.end}' }}}}{{% endfor %}}"
            f"{{{{ '{self.mark('assistant')}' if add_generation_prompt }}}}"
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", chat_template=template)


def save_model(folder, habits, stops, chain=None):
    """With its layers silent, a prediction depends on the last token alone."""
    tokenizer = habits.tokenizer
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends))
    with torch.no_grad():
        for weight in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj, model.lm_head):
            weight.weight.zero_()
        for axis, (token, following) in enumerate((chain or {}).items()):
            model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids(token)] = torch.eye(32)[axis]
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(following), axis] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def grammar(habits):
    (opening, closing), (end, after_call), called = habits.think, habits.stops, habits.mark("call")
    first, second = habits.tokenizer.tokenize("é")
    words = {"X": ["X", first, end], first: [second], second: ["X", end, "<|halt|>", called]}
    calling = {called: ["f"], "f": ["="], "=": ["{"], "{": ["}"], "}": [after_call]}
    reasoning = {opening: ["a"], "a": ["a", "b"], "b": [closing], closing: ["X", called]}
    return {habits.mark("assistant"): [opening, "X", first, called]} | words | calling | reasoning


def translated(text, ours, theirs):
    """The teacher's text in the student's marks."""
    if text.endswith(theirs.stops[1]) and theirs.mark("call") in text:
        text = text.removesuffix(theirs.stops[1]) + ours.stops[1]
    elif text.endswith(theirs.stops[0]):
        text = text.removesuffix(theirs.stops[0]) + ours.stops[0]
    elif not text.endswith("<|halt|>"):  # it was cut off, and half of a call is left out
        text = text.partition(theirs.mark("call"))[0]
    for old, new in zip([*theirs.think, theirs.mark("call")], [*ours.think, ours.mark("call")], strict=True):
        text = text.replace(old, new)
    return text.rstrip("\ufffd")


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(3, 24))]
)
def test_the_student_trains_on_what_the_teacher_generated(tmp_path, seed):
    draw = random.Random(seed)
    theirs = Habits.drawn(draw, "big")
    ours = Habits.drawn(draw, "small") if seed % 3 else theirs
    teacher = save_model(tmp_path / "teacher", theirs, [*theirs.stops, "<|halt|>"], grammar(theirs))
    student = save_model(tmp_path / "student", ours, ["<|eos|>"])
    tokenizer, flags = theirs.tokenizer, ["--max-new-tokens", draw.randrange(7, 10), f"seed={seed}"]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in PROMPTS]
    as_ids = run_generate(teacher, write_rows(tmp_path / "ids.jsonl", alone(prompts)), tmp_path / "truth.jsonl", *flags)
    generated = [tokenizer.decode(answer) for answer in answers_in(as_ids)]
    asked = write_rows(tmp_path / "prompts.jsonl", [{"prompt": each} for each in PROMPTS])
    run_generate(teacher, asked, out := tmp_path / "answers.jsonl", *flags)
    assert {row["truncated"] for row in as_ids} == {True, False} and len(set(generated)) > 10

    expected = generated if ours is theirs else [translated(text, ours, theirs) for text in generated]
    config = DataConfig(path=str(out), seq_length=64, val_fraction=0)
    inputs = {"teacher_tokenizer": None, "student_tokenizer": student, "vocab_size": len(ours.tokenizer), "seed": 0}
    data = prepare_data(config, cache_dir=tmp_path / "cache", **inputs)
    learned = [answers(sample, ours.tokenizer) for sample in data.train.by_id]
    closed = "" if ours is theirs else ours.think[1]  # whether a cut comes before or after that mark is left open
    assert [text.removesuffix(closed) for (text,) in learned] == [text.removesuffix(closed) for text in expected]

    keys = {"teacher.path": teacher, "student.path": student, "teacher.cross_tokenizer": ours is not theirs}
    keys |= {"data.path": out, "data.seq_length": 64, "data.val_fraction": 0, "data.global_batch_size": len(learned)}
    run = run_train(tmp_path / "run", keys, {"trainer.max_steps": 1, "log.tensorboard": False})
    assert rows(run)[0]["step_tokens"] == sum(sample["loss_mask"].sum() for sample in data.train.by_id)
    listed = transformers.GenerationConfig.from_pretrained(run / "hf").eos_token_id
    ends = {
        ours.tokenizer(text).input_ids[-1] for text, row in zip(expected, as_ids, strict=True) if not row["truncated"]
    }
    assert ends <= {*listed} and not {*ours.tokenizer.convert_tokens_to_ids([*ours.think, ours.mark("call")])} & {
        *listed
    }
