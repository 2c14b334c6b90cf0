"""What `generate` writes of an answer, and what a student with this tokenizer or another makes of it."""

import itertools

import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import load_tokenizer, prepare_data
from nemo_kd.data.answered import answered_row
from nemo_kd.data.prompts import question_sources, read_questions
from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, CHATML, call, jsonl, marked, save_tokenizer, turns

ASK = {"prompt": "Tide?"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "hour": {"type": "integer"}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]}
MARKS = ["[THINK]", "[/THINK]", "<|to|>", "<|say|>", "<call>", "</call>", "<|wait|>"]
ONE_CALL = "[TOOL_CALLS]{{ c.function.name }} {{ c.function.arguments | tojson }}"
AS_JSON = AGENT.replace(ONE_CALL, "{{ '\\n' }}<call>{{ c.function | tojson }}</call>")
AS_TAGS = AGENT.replace(
    ONE_CALL,
    "<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<k>{{ k }}<v>{{ v }}{% endfor %}</call>",
)
EACH_ARGUMENT = "{% for k, v in c.function.arguments.items() %}{{ ',' if not loop.first }}PAIR{% endfor %}"
AS_PYTHON, AS_GEMMA = (
    AGENT.replace(ONE_CALL, "<call>{{ c.function.name }}" + around.replace("ALL", EACH_ARGUMENT).replace("PAIR", pair))
    for around, pair in (
        ("(ALL)</call>", "{{ k }}={{ v | tojson }}"),
        ("{{ '{' }}ALL}</call>", "{{ k }}:{{ '<|to|>' + v + '<|to|>' if v is string else v }}"),
    )
)
IN_CHANNELS = (
    "{% for m in messages %}{% if m.thinking %}"
    "<|im_start|>assistant<|to|>self<|say|>{{ m.thinking }}<|eot_id|>{% endif %}"
    "<|im_start|>{{ m.role }}<|to|>all<|say|>{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant' if add_generation_prompt }}"
)
TWO_CALLS = 'Wait.[TOOL_CALLS]tide {"port": "12", "hour": 6}[TOOL_CALLS]tide {"port": "a } b"}<|im_end|>'


@pytest.fixture
def generated(tmp_path):
    numbers = itertools.count()

    def generated(row, text, template, end="<|im_end|>"):
        folder = tmp_path / str(next(numbers))
        save_tokenizer(folder, chat_template=template, additional_special_tokens=MARKS)
        config = DataConfig(path=str(jsonl(folder / "prompts.jsonl", [row])))
        questions = read_questions(config, question_sources(config), folder, tmp_path / "cache")
        (question,), tokens = questions, questions.encoder.ids(text + (end or ""))
        written = answered_row(question, tokens, not end, questions.encoder, {})
        return written, folder, questions.encoder.decode(question.prompt)

    return generated


@pytest.fixture
def learned(tmp_path):
    numbers = itertools.count()

    def learned(row, folder=None, more=("w0",), **keys):
        """By default, with another tokenizer."""
        name = tmp_path / f"student{next(numbers)}"
        folder = folder or save_tokenizer(name, chat_template=AGENT, additional_special_tokens=list(more))
        config = DataConfig(path=str(jsonl(name / "rows.jsonl", [row])), seq_length=512, val_fraction=0, **keys)
        inputs = {"teacher_tokenizer": None, "student_tokenizer": folder, "vocab_size": 500, "seed": 0}
        data = prepare_data(config, cache_dir=tmp_path / "cache", **inputs)
        return marked(data)[0], load_tokenizer(folder).convert_ids_to_tokens(data.stop_token_ids)

    return learned


@pytest.mark.parametrize(
    ("template", "text", "end", "meant"),
    [
        (
            IN_CHANNELS,
            "<|to|>self<|say|>Hm.<|eot_id|><|im_start|>assistant<|to|>all<|say|>Low.",
            "<|im_end|>",
            "<think>Hm.</think>Low.<|im_end|>",
        ),
        (IN_CHANNELS, "<|to|>self<|say|>Hm.<|eot_id|><|im_start|>ass", None, "<think>Hm."),
        (IN_CHANNELS, "<|to|>all<|say|>Low.", "<|im_end|>", "Low.<|im_end|>"),
        (CHATML, "[THINK]Hm.[/THINK]Low.", "<|im_end|>", "<think>Hm.</think>Low.<|im_end|>"),
        (
            CHATML.replace("assistant\\n", "assistant\\n[THINK]"),
            "Hm.[/THINK]Low.",
            "</s>",
            "<think>Hm.</think>Low.</s>",
        ),
        (
            AS_JSON,
            'Wait.\n<call>{"name": "tide", "arguments": {"port": "12", "hour": 6}}</call>\n'
            '<call> {"name":"tide","arguments":{"port":"a } b"}}\n</call>',
            "<|im_end|>",
            TWO_CALLS,
        ),
        (
            AS_TAGS,
            "Wait.<call>tide<k>port<v>12<k>hour<v>6</call><call>tide<k>port<v>a } b</call>",
            "<|im_end|>",
            TWO_CALLS,
        ),
        (
            AS_PYTHON,
            "Wait.<call>tide(port='12', hour=6)</call><call>tide(port='a } b')</call>",
            "<|im_end|>",
            TWO_CALLS,
        ),
        (
            AS_GEMMA,
            "Wait.<call>tide{port:<|to|>12<|to|>,hour:6}</call><call>tide{port:<|to|>a } b<|to|>}</call>",
            "<|im_end|>",
            TWO_CALLS,
        ),
        (
            AS_TAGS,
            "<call>tide</call><call>tide<k>n<v>True</call>",
            "<|im_end|>",
            '[TOOL_CALLS]tide {}[TOOL_CALLS]tide {"n": true}<|im_end|>',
        ),
        (AS_JSON, '<call>[{"arguments": {}, "name": "tide"}]', "<|im_end|>", "[TOOL_CALLS]tide {}<|im_end|>"),
        (
            "{{ tools | tojson }}" + IN_CHANNELS,
            "<|to|>self<|say|>Hm.<|eot_id|><|im_start|>assistant<|to|>functions.tide json<|say|>{}",
            "<|im_end|>",
            "<think>Hm.</think>[TOOL_CALLS]tide {}<|im_end|>",
        ),
        (CHATML.replace("assistant\\n", "assistant\\n[THINK]"), "[/THINK]Low.", "<|im_end|>", "Low.<|im_end|>"),
        (CHATML.replace("assistant\\n", "assistant\\n[THINK][/THINK]"), "Low.", "<|im_end|>", "Low.<|im_end|>"),
        (AS_JSON, "<think>Hm, <call> or", None, "<think>Hm, <call> or"),
        (AS_JSON, '<think>Hm.</think>Wait.\n<call>{"name": "ti', None, "<think>Hm.</think>Wait.\n"),
        (CHATML.replace("m.content", "(m.content | trim)"), "Low. \n", "<|im_end|>", "Low. \n<|im_end|>"),
    ],
)
def test_an_answer_is_kept_to_the_token_and_means_the_same_to_another(generated, learned, template, text, end, meant):
    row, folder, prompt = generated(ASK | (TOOLS if "tools" in template else {}), text, template, end)
    assert learned(row, folder)[0].rstrip("\n") == f"{prompt}⟦{text}{end or ''}⟧"
    assert learned(row)[0].endswith(f"Tide?<|im_end|><|im_start|>assistant\n⟦{meant}⟧")


def test_a_call_is_written_as_one(generated):
    row, _, _ = generated(ASK | TOOLS, "[TOOL_CALLS]tide {}", AGENT)
    assert row["messages"][-1] == {"role": "assistant", "content": "", "tool_calls": [call("tide")]}
    assert "input_ids" not in row


def test_marks_of_no_known_meaning_need_a_student_that_has_them(generated, learned):
    row, _, _ = generated(ASK, "<call>tide", CHATML, "<|wait|>")
    text, stops = learned(row, more=["<|wait|>", "<call>"])
    assert text.endswith("⟦<call>tide<|wait|>⟧") and "<|wait|>" in stops
    for has, lacks in (("<call>", r"<\|wait\|>"), ("<|wait|>", "<call>")):
        with pytest.raises(UserError, match=rf"the teacher's token {lacks} .*data\.accept_lost=marks"):
            learned(row, more=[has])
    assert learned(row, accept_lost="marks")[0].endswith("⟦<call>tide<|im_end|>⟧")


def test_reasoning_is_open_only_where_the_rows_own_prompt_opens_it(generated):
    template = AGENT + "{{ '<think>' if add_generation_prompt and messages[-1].role == 'user' }}"
    called = [*turns(("user", "Tide?")), {"role": "assistant", "tool_calls": [call("tide")]}, *turns(("tool", "low"))]
    rows = [generated({"messages": each}, "Low.", template, None)[0] for each in (called[:1], called)]
    assert [row["messages"][-1]["content"] for row in rows] == ["<think>Low.", "Low."]


def test_continued_text_keeps_its_stop_token(generated, learned):
    row, folder, _ = generated({"text": "the"}, " sea", None, "<|wait|>")
    for text, stops in (learned(row, folder), learned(row, more=["w0", "<|wait|>"])):
        assert text == "<s>the⟦ sea<|wait|>⟧" and "<|wait|>" in stops


def test_a_prefill_is_continued(generated, learned):
    row, folder, prompt = generated({"prompt": turns(("user", "Tide?"), ("assistant", "the"))}, " sea.", CHATML)
    assert prompt.endswith("assistant\nthe")
    assert all("assistant\nthe⟦ sea.<|im_end|>⟧" in learned(row, each)[0] for each in (folder, None))


@pytest.mark.parametrize("end", ["</s>", None])
def test_continued_text_is_read_as_text_under_another_tokenizer(generated, learned, tmp_path, end):
    row, folder, _ = generated({"text": "the blue"}, " lobster", None, end)
    other = save_tokenizer(tmp_path / "other", additional_special_tokens=["w0"])
    row |= {"input_ids": [token + 1 for token in row["input_ids"]]}  # as another tokenizer's would be
    assert learned(row, other)[0] == f"<s>the blue⟦ lobster{end or ''}⟧" != learned(row, folder)[0]
    with pytest.raises(UserError, match="input_ids are another tokenizer's"):
        learned(row, other, rename={"completion_text": None})


def test_another_tools_ids_are_read_only_if_they_spell_the_turns(learned, tmp_path):
    folder = save_tokenizer(tmp_path / "own")
    ids, chat = (
        load_tokenizer(folder)("Q: the mill A: blue").input_ids,
        turns(("user", "the mill"), ("assistant", "blue")),
    )
    assert learned({"input_ids": ids, "messages": chat}, folder)[0] == "<s>⟦Q: the mill A: blue⟧"
    shifted = {"input_ids": [token + 7 for token in ids], "messages": chat}
    assert "assistant\n⟦blue<|im_end|>⟧" in learned(shifted, folder)[0]
