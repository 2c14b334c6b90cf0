import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from nemo_kd import convert, evaluate
from nemo_kd.verification.inputs import write_rows
from tests.tiny import tiny_hf
from tests.training_runs import also_on_gpus, rows, run_train

pytestmark = pytest.mark.stack


@pytest.fixture
def measure(capsys):
    def run(*argv):
        capsys.readouterr()
        assert evaluate.main([str(argv[0]), "trainer.precision=fp32", "--json", *map(str, argv[1:])]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@also_on_gpus(4)
def test_it_agrees_with_transformers_in_any_format_and_layout(job, measure, tmp_path):
    examples = write_rows(tmp_path / "rows.jsonl", [30, 4, 11], seed=3)
    labels = torch.tensor([label for row in examples for label in row["labels"][1:]])

    def log_probs(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in examples])
        return logits[labels != -100].log_softmax(-1)

    s, t, counted = log_probs(job["student.path"]), log_probs(job["teacher.path"]), labels[labels != -100]
    alone = {"version": 1, "tokens": len(counted), "loss": cross_entropy(s, counted).item()}
    alone["perplexity"] = cross_entropy(s, counted).exp().item()
    assert measure(job["student.path"], "--data", tmp_path / "rows.jsonl") == pytest.approx(alone, rel=1e-5)

    assert convert.main([str(job["student.path"]), str(tmp_path / "ranks"), "--tp", "2"]) == 0
    options = ["--data", tmp_path / "rows.jsonl", "--teacher", job["teacher.path"]]
    expected = alone | {
        "teacher_loss": cross_entropy(t, counted).item(),
        "kl": (t.exp() * (t - s)).sum(-1).mean().item(),
    }
    expected["top1_agreement"] = (s.argmax(-1) == t.argmax(-1)).float().mean().item()
    expected["acceptance"] = torch.minimum(s, t).exp().sum(-1).mean().item()
    assert measure(tmp_path / "ranks", "parallel.pp=2", "trainer.devices=4", *options) == pytest.approx(
        expected, rel=1e-5
    )


def test_it_agrees_with_a_runs_last_validation(job, measure, tmp_path):
    (tmp_path / "val.txt").write_text("some words to hold out, and some more. " * 5)
    run = run_train(tmp_path / "run", job, {"data.val_path": tmp_path / "val.txt", "data.val_fraction": 0})
    last = rows(run, "val")[-1]
    for model in (run, run / "hf"):
        result = measure(model, "--data", tmp_path / "val.txt", "--teacher", job["teacher.path"])
        assert (result["loss"], result["kl"]) == pytest.approx((last["val_lm"], last["val_kd_logits"]), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "layout", "tolerance"),
    [
        ("llama", "parallel.pp=2 parallel.vpp=2 parallel.cp=2 data.pack=true", 1e-5),
        ("mixtral", "parallel.ep=2 parallel.tp=2 parallel.sp=true", 1e-5),
        ("mamba2", "parallel.pp=2 trainer.precision=bf16", 0.05),
    ],
)
@also_on_gpus(4, pytest.mark.exhaustive)
def test_any_layout_gives_the_result_of_one_rank(job, measure, tmp_path, family, layout, tolerance):
    options = ["--data", job["data.path"], "--seq-length", 16, "--teacher", tiny_hf(tmp_path, family, vocab_size=57)]
    expected = measure(job["student.path"], *options)
    assert measure(job["student.path"], *options, *layout.split()) == pytest.approx(
        expected, rel=tolerance, abs=tolerance
    )


@pytest.mark.parametrize("layout", ["parallel.tp=1", "parallel.pp=2"])
@also_on_gpus(2, pytest.mark.exhaustive)
def test_speed_adds_a_rate_for_each_model_and_changes_no_other_figure(job, measure, layout):
    arguments = (job["student.path"], "--data", job["data.path"], "--teacher", job["teacher.path"], "--seq-length", 16)
    plain, timed = measure(*arguments, layout), measure(*arguments, layout, "--speed")
    assert timed.pop("tokens_per_second") > 0 and timed.pop("teacher_tokens_per_second") > 0
    assert timed == plain


def test_a_run_is_measured_in_its_own_chat_template(job, measure, tmp_path):
    turns = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "so it is"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 4)
    teacher = shutil.copytree(job["teacher.path"], tmp_path / "teacher")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{'a:' * add_generation_prompt}}"
    (teacher / "chat_template.jinja").write_text(template.replace(":", ".."))
    (tmp_path / "own.jinja").write_text(template.replace(":", ","))
    keys = {"teacher.path": teacher, "data.chat_template": tmp_path / "own.jinja", "trainer.max_steps": 1}
    keys |= {"data.path": tmp_path / "chats.jsonl", "data.val_path": tmp_path / "chats.jsonl", "data.val_fraction": 0}
    run = run_train(tmp_path / "run", job, keys, {"data.seq_length": 32})
    options = ["--data", tmp_path / "chats.jsonl", "--teacher", teacher]
    assert measure(run, *options)["kl"] == pytest.approx(rows(run, "val")[-1]["val_kl"], abs=1e-5)
    assert abs(measure(run, *options, "data.chat_template=teacher")["kl"] - rows(run, "val")[-1]["val_kl"]) > 1e-3


def test_a_run_is_measured_on_data_as_it_read_it(job, measure, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    turns[-1]["reasoning_content"] = "hm"
    (tmp_path / "chats.jsonl").write_text((json.dumps({"dialogue": turns, "messages": "none"}) + "\n") * 4)
    template = "{{ opening }}{% for m in messages %}{{ m.role[0] }}.{{ m.content }}</s>{% endfor %}"
    (tmp_path / "own.jinja").write_text(template + "{{ 'a.' * add_generation_prompt }}")
    keys = {"data.path": tmp_path / "chats.jsonl", "data.val_path": tmp_path / "chats.jsonl", "data.val_fraction": 0}
    keys |= {"data.chat_template": tmp_path / "own.jinja", "data.chat_template_kwargs.opening": "well"}
    keys |= {"data.reasoning": "inline", "data.split_turns": True, "data.seq_length": 64, "pairs": None}
    keys |= {"data.rename.messages": "null", "data.rename.dialogue": "messages", "teacher.system_prompt": "be brief"}
    run = run_train(tmp_path / "run", job, keys, {"trainer.max_steps": 1})
    last = rows(run, "val")[-1]
    result = measure(run, "--data", tmp_path / "chats.jsonl", "--teacher", job["teacher.path"])
    assert (result["tokens"], result["loss"], result["kl"]) == pytest.approx(
        (last["val_tokens"], last["val_lm"], last["val_kl"]), abs=1e-5
    )
    (tmp_path / "plain.txt").write_text("some words")
    assert measure(run / "hf", "--data", tmp_path / "plain.txt")["tokens"] == 10
    served = transformers.AutoTokenizer.from_pretrained(run / "hf").apply_chat_template
    assert served(turns[:1], tokenize=False) == "wellu.a</s>"
    assert served(turns[:1], tokenize=False, opening="so") == "sou.a</s>"


def test_a_key_with_no_effect_is_refused_before_a_model_is_opened(job):
    script = "import sys; from nemo_kd import evaluate; print(evaluate.main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, job["student.path"], "optim.lr=1", "--data", job["data.path"]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "2 False\n" and "optim.lr has no effect" in result.stderr
