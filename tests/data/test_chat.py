import json

import pyarrow
import pytest
from pyarrow import parquet

from nemo_kd.data import load_tokenizer
from nemo_kd.data.chat.template import Template
from nemo_kd.data.tokenizer import tokenizer_folder
from nemo_kd.errors import UserError
from tests.data.helpers import CHATML, answers, jsonl, save_tokenizer, turns

# In each, ANSWER stands for the assistant's text and end token.
STYLES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}ANSWER"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}",
        "{{ m.content }}",
        "<|im_end|>",
    ),
    # Trims each turn, and always ends by opening another.
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\\n\\n' }}"
        "{% if m.role == 'assistant' %}ANSWER{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "<|start_header_id|>assistant<|end_header_id|>",
        "{{ m.content | trim }}",
        "<|eot_id|>",
    ),
    # Moves the system prompt to the last question, so a shorter conversation is no prefix of a longer one.
    "mistral": (
        "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 %}{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% else %}ANSWER{% endif %}{% endfor %}",
        "{{ m.content | trim }}",
        "</s>",
    ),
    # Its end token is plain text to the tokenizer.
    "foreign": (
        "{% for m in messages %}{{ m.role + ':\\n' }}{% if m.role == 'assistant' %}ANSWER{% else %}{{ m.content }}"
        "{% endif %}{{ '\\n' }}{% endfor %}",
        "{{ m.content }}",
        "<END>",
    ),
}
# The first answer also occurs in its question and in the template's own text.
CHAT = turns(
    ("system", "Be brief."),
    ("user", "Say assistant"),
    ("assistant", "assistant"),
    ("user", "More?"),
    ("assistant", "A café,  日本語\n\nthe end "),
)
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = [
    *turns(("user", "Add")),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    *turns(("tool", "the result"), ("assistant", "One"), ("user", "Again"), ("assistant", "Two")),
]


def stopping(end):
    """A server can't stop at text."""
    return end + "</s>" * (end == "<END>")


@pytest.fixture
def sample(prepare, tmp_path):
    def sample(row, **keys):
        path = jsonl(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", [row])
        return prepare(path, seq_length=256, **keys).train[0]

    return sample


@pytest.mark.parametrize("tags", ["{0}{1}", "{2}{0}{1}{3}", "{2}{0}{3}{1}"], ids=["none", "around_end", "before_end"])
@pytest.mark.parametrize("style", STYLES)
def test_only_answers_and_their_end_tokens_count(sample, tokenizer, style, tags):
    frame, content, end = STYLES[style]
    template = frame.replace("ANSWER", tags.format(content, end, "{% generation %}", "{% endgeneration %}"))
    result = sample({"messages": CHAT}, chat_template=template)
    ids = tokenizer.apply_chat_template(CHAT, chat_template=template, return_dict=False)[
        : -1 if style == "foreign" else None
    ]
    assert result["tokens"][: len(ids)].tolist() == ids
    last = CHAT[-1]["content"].strip() if "trim" in content else CHAT[-1]["content"]
    assert answers(result, tokenizer) == ["assistant" + stopping(end), last + stopping(end)]


@pytest.mark.hub
def test_smollm2_counts_the_assistants_text_and_end_token(prepare, tmp_path):
    folder = tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = load_tokenizer(folder)
    data = prepare(jsonl(tmp_path / "a.jsonl", [{"messages": CHAT[1:]}]), teacher=folder, seq_length=128)
    ids = tokenizer.apply_chat_template(CHAT[1:], return_dict=False)
    assert data.train[0]["tokens"][: len(ids)].tolist() == ids
    assert answers(data.train[0], tokenizer) == [CHAT[2]["content"] + "<|im_end|>", CHAT[4]["content"] + "<|im_end|>"]


QUESTION, ANSWER = "Translate\n\nthe sea", "la mer"
SHAPES = {
    "messages": {"messages": turns(("user", QUESTION), ("assistant", ANSWER))},
    "parts": {"messages": turns(("user", [{"type": "text", "text": QUESTION}]), ("assistant", ANSWER))},
    "cell": {"messages": json.dumps(turns(("user", QUESTION), ("assistant", ANSWER)))},
    "sharegpt": {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    "nemo": {
        "system": "",
        "mask": "User",
        "conversations": [{"from": "User", "value": QUESTION, "label": None}, {"from": "Assistant", "value": ANSWER}],
    },
    "completion": {"prompt": QUESTION, "completion": ANSWER},
    "completion_turns": {"prompt": turns(("user", QUESTION)), "completion": turns(("assistant", ANSWER))},
    "output": {"input": QUESTION, "output": ANSWER},
    "alpaca": {"instruction": "Translate", "input": "the sea", "output": ANSWER, "text": "Below is ..."},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_tokens_and_mask(sample, tokenizer, shape):
    result, expected = sample(SHAPES[shape]), sample(SHAPES["messages"])
    assert all((result[name] == expected[name]).all() for name in expected)
    assert answers(result, tokenizer) == [ANSWER + "<|im_end|>"]


def test_keys_name_the_columns(sample, tokenizer):
    row = {"q": QUESTION, "a": ANSWER, "log": CHAT, "text": "other", "body": "mine"}
    assert answers(sample(row, prompt_column="q", completion_column="a"), tokenizer) == [ANSWER + "<|im_end|>"]
    assert answers(sample(row, messages_column="log"), tokenizer)[0] == "assistant<|im_end|>"
    assert answers(sample(row, text_column="body"), tokenizer) == ["mine</s>"]
    with pytest.raises(UserError, match=r"data\.text_column=bdy applies to none"):
        sample(row, text_column="bdy")


def test_a_system_column_is_the_first_turn(sample):
    row = {"system": "Be brief.", "conversations": CHAT[1:]}
    assert (sample(row)["tokens"] == sample({"messages": CHAT})["tokens"]).all()


def test_answers_that_are_context_do_not_count(sample, tokenizer):
    expected = [CHAT[-1]["content"] + "<|im_end|>"]
    assert answers(sample({"prompt": CHAT[:-1], "completion": CHAT[-1:]}), tokenizer) == expected
    assert answers(sample({"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}), tokenizer) == expected


def test_tool_calls_count_and_their_results_do_not(prepare, tokenizer, tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{% if loop.revindex <= 2 %}{{ tools | tojson }}{% endif %}"
        "[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "{% if not loop.previtem.tool_calls %}{{ raise_exception('a result with no call') }}{% endif %}{{ m.content }}"
        "{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls[0].function.arguments | tojson }}</s>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    rows = [{"messages": TOOL_CHAT, "tools": [{"name": "add"}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.parquet"):
        result = prepare(path, chat_template=template, seq_length=256).train[0]
        assert answers(result, tokenizer) == ['[TOOL_CALLS]{"a": 1}</s>', "One</s>", "Two</s>"]
        assert '[{"name": "add"}]' in tokenizer.decode(result["tokens"])


def test_a_call_that_the_template_drops_does_not_count(sample, tokenizer):
    counted = answers(sample({"messages": TOOL_CHAT}, accept_lost="tools"), tokenizer)
    assert counted == ["One<|im_end|>", "Two<|im_end|>"]


def test_a_template_may_drop_earlier_reasoning(sample, tokenizer):
    template = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    chat = turns(
        ("user", "a"), ("assistant", "<think>x</think>One"), ("user", "b"), ("assistant", "<think>y</think>Two")
    )
    result = sample({"messages": chat}, chat_template=template)
    assert answers(result, tokenizer) == ["One<|im_end|>", "<think>y</think>Two<|im_end|>"]


def test_with_no_template_the_end_token_counts_though_it_also_pads(sample, tokenizer):
    assert tokenizer.pad_token == tokenizer.eos_token
    result = sample({"prompt": "Say", "completion": "blue"}, chat_template="none")
    assert tokenizer.decode(result["tokens"]).startswith("<s>Say\nblue</s>")
    assert answers(result, tokenizer) == ["blue</s>"]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": CHAT}, "none", "line 1: .* no chat template. Set data.chat_template"),
        ({"messages": turns(("narrator", "a"))}, CHATML, "line 1: a turn has the role 'narrator'"),
        ({"messages": turns(("user", [{"type": "image"}]))}, CHATML, "line 1: .* Only text"),
        ({"messages": CHAT[:2]}, CHATML, "1 row dropped for having no answer"),
        ({"conversations": CHAT, "mask": "Assistant"}, CHATML, "line 1: mask is 'Assistant'"),
        ({"messages": CHAT}, "{% if messages[2] %}{{ raise_exception('Long') }}{% endif %}" + CHATML, "line 1: .*Long"),
        ({"messages": CHAT}, "{% for m in messages %}", "the chat template fails"),
        ({"messages": CHAT}, "{{ messages.append(1) }}" + CHATML, "unsafe"),
    ],
)
def test_refusals(sample, row, template, message):
    with pytest.raises(UserError, match=message):
        sample(row, chat_template=template)


def test_the_export_carries_the_template_and_its_stop_token(prepare, tokenizer, tmp_path):
    template = CHATML.replace("im_end", "eot_id")
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig")
    data = prepare(jsonl(tmp_path / "a.jsonl", [SHAPES["output"]]), chat_template=str(tmp_path / "mine.jinja"))
    assert load_tokenizer(data.tokenizer_dir).chat_template == template
    assert tokenizer.convert_ids_to_tokens(data.stop_token_ids) == ["<|eot_id|>", "</s>"]
    assert data.example().endswith(f"assistant\n⟦{ANSWER}<|eot_id|>⟧")
    assert "1 row of input/output" in data.summary()


def test_no_template_in_training_means_none_in_the_export(prepare, tmp_path):
    data = prepare(jsonl(tmp_path / "a.jsonl", [SHAPES["output"]]), chat_template="none")
    assert load_tokenizer(data.tokenizer_dir).chat_template is None


def test_chat_takes_the_teachers_tokenizer_and_text_the_students(prepare, tokenizer_dir, tmp_path):
    base = save_tokenizer(tmp_path / "base", chat_template=None)
    chat, text = jsonl(tmp_path / "a.jsonl", [SHAPES["output"]]), jsonl(tmp_path / "b.jsonl", [{"text": "a"}])
    assert prepare(chat, student=base).tokenizer_dir == tokenizer_dir
    assert prepare(text, student=base).tokenizer_dir == base
    assert prepare(chat, student=base, tokenizer="student").tokenizer_dir == base
    assert prepare(text, tokenizer=str(base)).tokenizer_dir == tokenizer_folder(base, tmp_path / ".cache/data")
    assert prepare(chat, teacher=base, student=tokenizer_dir).tokenizer_dir == tokenizer_dir


@pytest.mark.container
def test_a_template_gets_a_fixed_date_and_the_turns_as_they_are():
    source = "{{ strftime_now('%d %b %Y') }} {{ messages[0] | list }}"
    turn = {"role": "assistant", "content": "Oak", "thinking": "Hm."}
    assert Template(source).text([turn]) == "26 Jul 2024 ['role', 'content', 'thinking']"
