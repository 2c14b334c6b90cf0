"""A teacher with a prompt or a tokenizer of its own, through each command. The matrix has the gradients."""

import json
import math
import shutil

import pytest
import torch
import transformers

from nemo_kd import evaluate, record, train
from nemo_kd.verification.cases import STUDENT, TEACHER
from nemo_kd.verification.inputs import write_model
from nemo_kd.verification.texts import TRAINING, make_tokenizer
from tests.generation.helpers import greedy, load, read_rows, run_generate, write_rows
from tests.tiny import LONG_ROPE, tiny_hf
from tests.training_runs import arguments, rows, run_train, saved_state

ACROSS = {"teacher.cross_tokenizer": True}
TOLD = {"teacher.system_prompt": "Be brief"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("models"), {"vocab_size": 320, "max_position_embeddings": 256}
    kinds = {"student": (STUDENT, "bytes"), "same": (TEACHER, "bytes"), "other": (TEACHER, "pieces")}
    return {
        name: write_model(folder / name, settings | sizes, 5, tokenizer=make_tokenizer(kind))
        for name, (settings, kind) in kinds.items()
    }


@pytest.fixture(scope="module")
def chat(job, models, tmp_path_factory):
    examples = [dict(zip(("prompt", "completion", "teacher_context"), row, strict=True)) for row in TRAINING]
    data = write_rows(tmp_path_factory.mktemp("chat") / "rows.jsonl", examples)
    keys = {"student.path": models["student"], "teacher.path": models["same"], "data.path": data, "data.val_path": data}
    return job | keys | {"pairs": None, "data.val_fraction": None, "data.seq_length": 64, "trainer.max_steps": 2}


def asked(tokenizer, question, system=""):
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


@pytest.mark.stack
def test_a_teacher_whose_ids_are_permuted_gives_the_ordinary_run(job, tmp_path):
    permuted = shutil.copytree(job["teacher.path"], tmp_path / "teacher")
    new = torch.randperm(50, generator=torch.Generator().manual_seed(0))
    model, definition = load(permuted), json.loads((permuted / "tokenizer.json").read_text())
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[new] = layer.weight.clone()
    model.config.eos_token_id = model.generation_config.eos_token_id = int(new[2])
    model.save_pretrained(permuted)
    definition["model"]["vocab"] = {name: int(new[index]) for name, index in definition["model"]["vocab"].items()}
    (permuted / "tokenizer.json").write_text(json.dumps(definition | {"added_tokens": []}))
    special = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (permuted / "tokenizer_config.json").write_text(json.dumps(special))

    keys = {"pairs": None, "trainer.max_steps": 4, "on_policy.fraction": 0.5, "loss": "jsd", "loss.temperature": 2}
    usual = run_train(tmp_path / "usual", job, keys)
    across = run_train(tmp_path / "across", job, keys, ACROSS, {"teacher.path": permuted})
    for name in ("loss", "grad_norm", "step_tokens"):
        assert [row[name] for row in rows(across)] == pytest.approx([row[name] for row in rows(usual)], rel=2e-5)
    torch.testing.assert_close(saved_state(across), saved_state(usual), atol=2e-5, rtol=0)
    assert read_rows(across / "samples.jsonl") == read_rows(usual / "samples.jsonl")
    assert {row["aligned_share"] for row in rows(across)} == {1}


@pytest.mark.stack
def test_across_tokenizers_the_teacher_answers_in_its_own_template_and_the_export_keeps_the_students(
    chat, models, tmp_path, capsys
):
    run = run_train(tmp_path / "run", chat, ACROSS, {"teacher.path": models["other"], "on_policy.max_new_tokens": 6})
    theirs, sample = make_tokenizer("pieces"), read_rows(run / "samples.jsonl")[0]
    question, _, context = next(row for row in TRAINING if row[0] in sample["prompt"])
    assert context and context not in sample["prompt"]
    answer = greedy(load(models["other"]), asked(theirs, question, context), 6, stops=(0, 1))
    assert sample["teacher"] == theirs.decode([token for token in answer if token > 1])
    exported = transformers.AutoTokenizer.from_pretrained(run / "hf")
    assert asked(exported, "Why") == asked(make_tokenizer("bytes"), "Why")
    table, last = capsys.readouterr().out, rows(run, "val")[-1]
    assert "bits per byte" in table and f"{last['val_teacher_bits_per_byte']:.3f}" in table


@pytest.mark.stack
def test_evaluate_gives_both_models_bits_per_byte_of_packed_documents(models, tmp_path, capsys):
    texts = [answer for _, answer, _ in TRAINING[:4]]
    data = write_rows(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    keys = ["teacher.cross_tokenizer=true", "data.pack=true", "data.seq_length=128", "trainer.precision=fp32", "--json"]
    pair = [models["other"], "--teacher", models["student"]]  # SentencePiece's start token predicts the first
    assert evaluate.main(list(map(str, [*pair, "--data", data, *keys]))) == 0
    result = json.loads(capsys.readouterr().out)

    def nats(model, kind, text):
        tokenizer = make_tokenizer(kind)
        ids = torch.tensor([*tokenizer.encode(text), 0])
        logits = load(model)(ids[None]).logits[0, :-1, : len(tokenizer)]
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()

    # SentencePiece puts a space before a text, and the end token counts as a byte.
    spaced, size = [f" {text}" for text in texts], sum(len(text.encode()) + 2 for text in texts)
    unpredicted = sum(len(make_tokenizer("bytes").tokenize(text)[0]) for text in spaced)
    ours = sum(nats(models["other"], "pieces", text) for text in texts) / math.log(2) / size
    theirs = sum(nats(models["student"], "bytes", text) for text in spaced) / math.log(2) / (size - unpredicted)
    assert (result["bits_per_byte"], result["teacher_bits_per_byte"]) == pytest.approx((ours, theirs), rel=1e-4)
    assert 0.5 < result["aligned_share"] < 1 and "teacher_loss" not in result


@pytest.mark.stack
def test_a_recording_at_pp_2_holds_what_the_teacher_was_told(chat, tmp_path, capsys):
    recorded = {"teacher.logits": tmp_path / "logits", "record.kind": "top_k", "record.k": 320}
    assert record.main(arguments(chat, TOLD, recorded, {"student.path": None, "parallel.pp": 2})) == 0
    live, replayed = run_train(tmp_path / "live", chat, TOLD), run_train(tmp_path / "replayed", chat, TOLD, recorded)
    for name in ("kd_logits", "grad_norm"):
        assert [row[name] for row in rows(replayed)] == pytest.approx([row[name] for row in rows(live)], rel=3e-3)
    run_train(tmp_path / "untold", chat, recorded, status=2)
    assert "teacher.system_prompt" in capsys.readouterr().err
    run_train(live, chat, {"teacher.system_prompt": "Be long", "trainer.max_steps": 3}, status=2)
    assert "teacher.system_prompt has changed" in capsys.readouterr().err


@pytest.mark.stack
def test_generate_answers_after_the_teachers_prompts_and_leaves_them_out_of_the_turns(chat, models, tmp_path):
    flags = ["--temperature", 0, "--max-new-tokens", 5, "teacher.system_prompt=Be brief"]
    written = run_generate(models["same"], chat["data.path"], tmp_path / "out.jsonl", *flags)
    tokenizer, model = make_tokenizer("bytes"), load(models["same"])
    model.generation_config.suppress_tokens = list(range(len(tokenizer), 320))
    for row, (question, _, context) in zip(written, TRAINING, strict=True):
        answer = greedy(model, asked(tokenizer, question, f"Be brief\n\n{context}".strip()), 5, stops=(0, 1))
        text = tokenizer.decode([token for token in answer if token > 1])
        assert row["messages"] == [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
        assert row.get("teacher_context", "") == context
        assert row.get("input_ids") in (None, asked(tokenizer, question) + answer)


@pytest.mark.stack
def test_on_plain_text_a_run_is_refused_a_teacher_whose_tokenizer_has_changed(chat, models, tmp_path, capsys):
    teacher, text = shutil.copytree(models["other"], tmp_path / "teacher"), tmp_path / "a.txt"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 20)
    keys = chat | ACROSS | {"teacher.path": teacher, "data.path": text, "data.val_path": None, "log.samples": 0}
    run = run_train(tmp_path / "run", keys)
    definition = json.loads((teacher / "tokenizer.json").read_text())
    definition["model"]["merges"] = definition["model"]["merges"][:5]
    (teacher / "tokenizer.json").write_text(json.dumps(definition))
    run_train(run, keys, {"trainer.max_steps": 3}, status=2)
    assert "teacher.tokenizer has changed" in capsys.readouterr().err


@pytest.mark.stack
@pytest.mark.parametrize(("length", "takes_long_factors"), [(32, False), (48, True)])
def test_a_longrope_teacher_takes_its_factors_by_its_own_length(chat, tmp_path, length, takes_long_factors):
    """They change above 40 positions, and the student has 64."""
    data, results = write_rows(tmp_path / "rows.jsonl", [{"text": "the lazy dog"}]), set()
    for name in ("short_factor", "long_factor"):
        sizes = {"original_max_position_embeddings": 40, "rope_scaling": LONG_ROPE | {"long_factor": LONG_ROPE[name]}}
        make_tokenizer("pieces").save_pretrained(tiny_hf(tmp_path / name, "phi3", tokens=320, **sizes))
        keys = {"teacher.path": tmp_path / name, "teacher.seq_length": length, "data.path": data, "data.val_path": data}
        run = run_train(tmp_path / f"run_{name}", chat, ACROSS, keys, {"log.samples": 0})
        results.add(rows(run, "val")[0]["val_teacher_bits_per_byte"])
    assert len(results) == 1 + takes_long_factors


def test_the_dry_run_shows_the_share_that_aligns(chat, models, tmp_path, capsys):
    keys = {"teacher.path": models["other"], "dry_run": True, "out_dir": tmp_path}
    assert train.main(arguments(chat, ACROSS, keys)) == 0
    printed = capsys.readouterr().out
    assert "of the student's positions align" in printed and "teacher_context of 4 row(s)" in printed


@pytest.mark.parametrize(
    ("teacher", "keys", "message"),
    [
        ("other", {}, "Set teacher.cross_tokenizer=true"),
        ("other", ACROSS | {"pairs": "final"}, "teacher.cross_tokenizer gives the teacher a sequence of its own"),
        ("same", TOLD | {"pairs": "final"}, "teacher.system_prompt gives the teacher a sequence of its own"),
        ("same", {"pairs": "final"}, "teacher_context gives the teacher a sequence of its own"),
        ("other", ACROSS | {"teacher.logits": "logits"}, "teacher.cross_tokenizer has no effect with teacher.logits"),
        ("same", {"teacher.seq_length": 99}, "teacher.seq_length has no effect"),
        ("same", {"teacher.system_prompt": "' '"}, "as it is empty"),
        (None, TOLD | {"balancer.alpha": 0}, "teacher.system_prompt has no effect without a teacher"),
        ("words", ACROSS, "needs byte-level BPE or SentencePiece"),
        ("short", {}, "has only 64 positions"),
    ],
)
def test_what_cant_work_is_refused_before_training(chat, models, tmp_path, capsys, teacher, keys, message):
    path = models.get(teacher)
    if teacher == "words":
        path = write_model(tmp_path / "teacher", TEACHER, 1)
    if teacher == "short":
        path = write_model(
            tmp_path / "teacher",
            {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "vocab_size": 320},
            1,
            tokenizer=make_tokenizer("bytes"),
        )
    assert train.main(arguments(chat, keys, {"teacher.path": path, "out_dir": tmp_path / "run"})) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("run/checkpoints/*"))
