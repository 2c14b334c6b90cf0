"""Every answer ends with a token that the export lists, whatever the template writes after it."""

import pytest

from tests.data.helpers import CHATML, answers, call, jsonl, save_tokenizer, turns

EACH = "{% for m in messages %}TURN{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}[INST]{{ c.function.name }} {{ c.function.arguments | tojson }}[/INST]"
CALLS += "{% endfor %}"
SAID = "{{ m.content }}" + CALLS
HEADER = "<|im_start|>{{ m.role }} "
CHAT = turns(("user", "a"), ("assistant", "One"), ("user", "b"))
CHAT += [{"role": "assistant", "content": "", "tool_calls": [call("find", n=1)]}]
CHAT += turns(("tool", "c"), ("assistant", "Two"))
FOUND = '[INST]find {"n": 1}[/INST]'
MARKERS = "{{ {'user': '<|start_header_id|>', 'tool': '<|end_header_id|>'}.get(m.role, '<|im_start|>') }}"
THINKS = "{% if m.thinking %}" + HEADER + "{{ m.thinking }}<|im_end|>{% endif %}"
TEMPLATES = {
    "a call has its own": (
        HEADER + SAID + "{{ '<|eot_id|>' if m.tool_calls else '<|im_end|>' }}",
        ["<|im_end|>", "<|eot_id|>", "<|im_end|>"],
    ),
    "the next turn's marker": (MARKERS + SAID, ["<|start_header_id|>", "<|end_header_id|>", "<|start_header_id|>"]),
    "that, after a line break": (
        "{{ '\\n' * (not loop.first) }}" + MARKERS + SAID,
        ["\n<|start_header_id|>", "\n<|end_header_id|>", "\n<|start_header_id|>"],
    ),
    "that, beyond the tags": (
        MARKERS
        + "{% if m.role == 'assistant' %}{% generation %}"
        + SAID
        + "{% endgeneration %}{% else %}"
        + SAID
        + "{% endif %}",
        ["<|start_header_id|>", "<|end_header_id|>", "<|start_header_id|>"],
    ),
    "no token at all": ("{{ '\\n' + m.role }}: " + SAID, ["</s>"] * 3),
    "the start token opens each turn": ("<s>{{ '[INST]' if m.role == 'user' }}" + SAID, ["</s>"] * 3),
    "text before the token": (
        HEADER + SAID + "{{ '\\n</say>\\n' if m.content }}<|eot_id|>",
        ["\n</say>\n<|eot_id|>", "<|eot_id|>", "\n</say>\n<|eot_id|>"],
    ),
    "another in the history": (
        HEADER + SAID + "{{ '</s>' if loop.last else '<|im_end|>' }}",
        ["<|im_end|>", "<|im_end|>", "</s>"],
    ),
    "the history's also ends reasoning": (
        THINKS
        + HEADER
        + SAID
        + "{{ '[TOOL_CALLS]' if m.tool_calls else '<|eot_id|>' if loop.last else '<|im_end|>' }}",
        ["<|eot_id|>", "[TOOL_CALLS]", "<|eot_id|>"],
    ),
}


@pytest.mark.parametrize("split_turns", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_ends_with_a_listed_token_after_the_history_that_a_server_writes(
    show, tokenizer, name, split_turns
):
    template, ends = EACH.replace("TURN", TEMPLATES[name][0]), TEMPLATES[name][1]
    data = show({"messages": CHAT}, chat_template=template, split_turns=split_turns).data
    learned = [answer for sample in data.train.by_id for answer in answers(sample, tokenizer)]
    stops = tuple(tokenizer.convert_ids_to_tokens(data.stop_token_ids))
    assert len(learned) == 3 and all(answer.endswith(stops) for answer in learned)
    assert not {"[INST]", "[/INST]", "<|im_start|>"} & {*stops}
    if not split_turns:
        assert [answer.strip() for answer in learned] == [
            text + end for text, end in zip(["One", FOUND, "Two"], ends, strict=True)
        ]
        history = tokenizer.apply_chat_template(CHAT, chat_template=template, tokenize=False).rpartition("Two")[0]
        assert tokenizer.decode(data.train[0]["tokens"]).startswith(history)


def test_the_stop_tokens_of_every_rows_template_are_listed(prepare, tokenizer, tmp_path):
    named = {"default": CHATML, "tool_use": "{{ tools }}" + EACH.replace("TURN", TEMPLATES["a call has its own"][0])}
    rows = [{"messages": CHAT[:2]}, {"messages": CHAT, "tools": [{"name": "find"}]}]
    data = prepare(
        jsonl(tmp_path / "a.jsonl", rows), teacher=save_tokenizer(tmp_path / "t", chat_template=named), seq_length=256
    )
    assert tokenizer.convert_ids_to_tokens(data.stop_token_ids) == ["<|im_end|>", "<|eot_id|>", "</s>"]


def test_a_token_that_ends_reasoning_is_never_listed(show, tokenizer):
    template = EACH.replace("TURN", TEMPLATES["the history's also ends reasoning"][0])
    data = show({"messages": CHAT[:2], "stop_token": "<|im_end|>"}, chat_template=template).data
    assert tokenizer.convert_ids_to_tokens(data.stop_token_ids) == ["<|eot_id|>", "[TOOL_CALLS]", "</s>"]
    assert answers(data.train[0], tokenizer) == ["One<|eot_id|>"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_alone_is_left_as_a_server_builds_it(show, tokenizer, name):
    template = EACH.replace("TURN", TEMPLATES[name][0]) + "{{ ' Go' if add_generation_prompt }}"
    data = show({"messages": CHAT[:-1]}, chat_template=template, answer_room=4).data
    expected = tokenizer.apply_chat_template(
        CHAT[:-1], chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert data.sequences.prompts(0)[0].tokens.tolist() == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_that_was_cut_off_gets_none(show, tokenizer, name):
    messages = [CHAT[0], CHAT[1] | {"finish_reason": "length"}, *CHAT[2:4]]
    data = show({"messages": messages, "truncated": True}, chat_template=EACH.replace("TURN", TEMPLATES[name][0])).data
    assert [answer.strip() for answer in answers(data.train[0], tokenizer)] == ["One", FOUND]


@pytest.mark.parametrize("template", [None, "none"])
def test_a_row_may_name_the_token_that_ended_its_answer(show, tokenizer, template):
    rows = [{"messages": CHAT[:2], "stop_token": token} for token in ("<|eot_id|>", "<|unheard of|>")]
    data = show(*rows, chat_template=template).data
    usual = "One</s>" if template else "One<|im_end|>"
    assert [answers(sample, tokenizer) for sample in data.train.by_id] == [["One<|eot_id|>"], [usual]]
    assert tokenizer.convert_tokens_to_ids("<|eot_id|>") in data.stop_token_ids
