"""A teacher behind an API, through each command. The matrix holds its gradients to float64."""

import collections
import itertools
import json
import os
import signal
import threading

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from nemo_kd import evaluate, record, train
from nemo_kd.data.batching.samples import make_sample
from nemo_kd.errors import ServerError
from nemo_kd.losses import Head, LogitLoss, ReverseKL, fused_head
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.runs.folder import RunFolder
from nemo_kd.served.client import Client, model_card
from nemo_kd.served.protocols import protocol_for
from nemo_kd.served.server import Server
from tests.generation.helpers import write_rows
from tests.served.stand_in import StandIn
from tests.tiny import tiny_hf, tiny_tokenizer
from tests.training_runs import arguments, assert_same_run, rows, run_train, start_train, wait_for

KEY = "sk-0123456789abcdef"
SCORED = {"score.function": "exact", "score.max_new_tokens": 3, "on_policy.max_new_tokens": 3}


@pytest.fixture(scope="module")
def keys(job):
    """Steps 2, 4 and 6 are on-policy, and steps 3 and 6 validate."""
    policy = {"on_policy.fraction": 0.5, "on_policy.start_step": 2, "trainer.val_check_interval": 3}
    return job | SCORED | policy | {"teacher.path": None, "pairs": None, "loss.top_k": 8}


@pytest.fixture
def server(job):
    with StandIn(job["teacher.path"]) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(job, keys, tmp_path_factory):
    with StandIn(job["teacher.path"]) as server:
        return run_train(tmp_path_factory.mktemp("served") / "run", keys, {"teacher.url": server.url})


@pytest.fixture
def refused(keys, tmp_path, capsys):
    def check(url, more=None):
        given = arguments(keys, {"teacher.url": url, "out_dir": tmp_path / "run", "dry_run": True}, more or {})
        assert train.main(given) == 2
        return capsys.readouterr().err

    return check


def connected(server, k=8, tokens=50):
    client = Client(server.url, "NO_KEY", 5)
    return Server(protocol_for(client, model_card(client, None)), k, tokens, None)


def is_in_a_step(body):
    """As against the trials at the start, which all begin with id 0 or ask for one entry."""
    return bool(body and body.get("prompt_logprobs", 0) > 1 and body["prompt"][0][0])


def failing_after(step, run, fault):
    return lambda *_: fault if len(rows(run)) >= step else None


@pytest.mark.stack
def test_a_run_is_that_of_the_live_teacher_under_top_k(job, keys, undisturbed, tmp_path):
    live = run_train(tmp_path / "live", keys, {"teacher.path": job["teacher.path"]})
    assert_same_run(undisturbed, live, 1e-4, without=["teacher_top_mass", "val_teacher_top_mass", "val_kl"])
    assert (undisturbed / "samples.jsonl").read_text() == (live / "samples.jsonl").read_text()
    assert all(0.3 < row["teacher_top_mass"] < 1 for row in rows(undisturbed))
    report = (undisturbed / "report.html").read_text()
    assert "of its mass" in report and "Steps waited" in report
    card = (undisturbed / "hf/README.md").read_text()
    assert "`tiny`" in card and "127.0.0.1" not in card


@pytest.mark.stack
def test_each_sequence_is_asked_for_once_and_none_that_no_step_reads(job, server, tmp_path):
    more = {"parallel.tp": 2, "parallel.pp": 2, "trainer.max_steps": 2, "data.val_fraction": 0}
    run = run_train(tmp_path / "run", job, more, {"teacher.path": None, "pairs": None, "teacher.url": server.url})
    asked = [tuple(prompt) for _, body in server.requests if is_in_a_step(body) for prompt in body["prompt"][:-1]]
    assert set(collections.Counter(asked).values()) == {1}
    assert len(asked) == 2 * job["data.global_batch_size"] and len(rows(run)) == 2


@pytest.mark.stack
def test_a_troubled_server_changes_no_number_and_the_key_is_in_no_file(
    keys, undisturbed, server, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("NEMO_KD_TEACHER_KEY", f" {KEY}\n")
    faults = itertools.cycle([429, None, 503, None, "drop", None, "cut", None, "half", None])
    server.key, server.fault = KEY, lambda *_: next(faults)
    run = run_train(tmp_path / "run", keys, {"teacher.url": server.url})
    assert_same_run(run, undisturbed)
    assert not [file for file in run.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert KEY not in "".join(capsys.readouterr())


@pytest.mark.stack
@pytest.mark.parametrize(
    ("fault", "after", "cause"),
    [
        ("redirect", 6, "redirects to"),  # in the last validation, which the resumed run makes up for
        pytest.param("redirect", 3, "redirects to", marks=pytest.mark.exhaustive),
        pytest.param("drop", 1, "gave no answer for", marks=pytest.mark.exhaustive),
        pytest.param(503, 5, "status 503", marks=pytest.mark.exhaustive),
    ],
)
def test_one_that_stays_away_stops_the_run_and_it_resumes(
    keys, undisturbed, server, tmp_path, monkeypatch, capsys, fault, after, cause
):
    monkeypatch.setenv("NEMO_KD_TEACHER_KEY", KEY)
    given = keys | {"teacher.url": server.url, "teacher.wait_minutes": 0.01}
    with StandIn() as other:
        server.fault, server.elsewhere = failing_after(after, tmp_path / "run", fault), other.url
        run = run_train(tmp_path / "run", given, status=1)
    message = capsys.readouterr().err
    assert cause in message and f"Step {after} is saved" in message and KEY not in message
    assert RunFolder(run).steps() == [after] and not other.headers
    server.fault = lambda *_: None
    assert_same_run(run_train(run, given), undisturbed)


@pytest.mark.stack
@pytest.mark.exhaustive
def test_the_ranks_of_two_replicas_stop_together(keys, undisturbed, server, tmp_path):
    given = keys | {"teacher.url": server.url, "trainer.devices": 2, "checkpoint.async_save": True}
    server.fault = failing_after(1, tmp_path / "run", 400)
    run = run_train(tmp_path / "run", given, status=1)
    assert RunFolder(run).steps() == [1]
    server.fault = lambda *_: None
    assert_same_run(run_train(run, given), undisturbed, 1e-4)


@pytest.mark.stack
@pytest.mark.exhaustive
def test_a_signal_saves_a_run_that_waits_for_its_server(keys, server, tmp_path):
    server.fault = failing_after(1, tmp_path / "run", 503)
    process = start_train(run := tmp_path / "run", keys, {"teacher.url": server.url})
    wait_for(lambda: len(rows(run)) == 1)
    threading.Timer(1, lambda: os.kill(process.pid, signal.SIGTERM)).start()
    process.join(60)
    assert process.exitcode and RunFolder(run).steps() == [1]

    # The resumed run asks for the teacher's own answers again, once step 3 is validated.
    server.fault = lambda _, body: 503 if rows(run)[2:] and "stop_token_ids" in (body or ()) else None
    process = start_train(run, keys, {"teacher.url": server.url})
    wait_for(lambda: len(rows(run, "val")) == 2)
    threading.Timer(1, lambda: os.kill(process.pid, signal.SIGTERM)).start()
    process.join(60)
    assert process.exitcode and RunFolder(run).steps()[-1] == 3


@pytest.mark.stack
def test_a_resumed_run_notices_another_model(job, keys, undisturbed, server, tmp_path, refused):
    server.serve(tiny_hf(tmp_path / "other", seed=5, hidden_size=40, num_hidden_layers=3))
    assert "the teacher (teacher.url) has changed" in refused(server.url, {"out_dir": undisturbed})


def test_so_does_the_very_next_request(server, tmp_path):
    teacher, sample = connected(server), make_sample(4, np.array([3, 4]), np.array([4, 5]))
    assert teacher.predictions(sample, None, [])[0].shape == (2, 8)
    server.serve(tiny_hf(tmp_path, seed=5, hidden_size=40, num_hidden_layers=3))
    for ask in (lambda: teacher.predictions(sample, None, []), lambda: teacher.answer([3], 2, [2])):
        with pytest.raises(ServerError, match="now serves another model"):
            ask()


def test_its_template_must_agree_with_the_other_teachers(job, server, tmp_path, refused):
    (tokenizer := tiny_tokenizer()).chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "own")
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b", "teacher_id": name} for name in "ab"]
    )
    both = {
        "teachers.a.path": job["teacher.path"],
        "teachers.b.url": server.url,
        "teachers.b.tokenizer": tmp_path / "own",
    }
    assert "have different chat templates" in refused(None, both | {"data.path": data})


@pytest.mark.stack
@pytest.mark.parametrize("kind", ["sglang", pytest.param("bare", marks=pytest.mark.exhaustive)])
def test_evaluate_gives_the_live_teachers_figures(job, kind, capsys):
    """With every entry, which makes the KL the same too."""

    def measured(teacher, *more):
        common = [
            str(job["student.path"]),
            "--data",
            str(job["data.path"]),
            "--seq-length",
            "16",
            "--json",
            "--on-policy",
        ]
        common += [
            "--score",
            "exact",
            "on_policy.max_new_tokens=3",
            "trainer.precision=fp32",
            "--teacher",
            str(teacher),
        ]
        assert evaluate.main([*common, *more]) == 0
        return json.loads(capsys.readouterr().out)

    with StandIn(job["teacher.path"], kind=kind, most_k=50) as server:
        served = measured(server.url, "teacher.top_k=99")
    assert served.pop("teacher_top_mass") == pytest.approx(1)
    assert served == pytest.approx(measured(job["teacher.path"]), rel=1e-4)


@pytest.mark.stack
def test_record_needs_no_ranks_and_no_student_and_training_needs_no_server(job, server, tmp_path, capsys):
    data = {key: job[key] for key in ("data.path", "data.val_fraction", "data.seq_length")}
    asked = data | {"teacher.url": server.url, "teacher.tokenizer": job["teacher.path"], "teacher.top_k": 8}
    asked |= {"teacher.logits": tmp_path / "served", "record.shard_size": 16}
    assert record.main(arguments(asked, {"record.k": 50})) == 2 and "Set teacher.top_k" in capsys.readouterr().err
    server.fault = lambda *_: 400 if any(tmp_path.glob("served/shard_*")) else None
    assert record.main(arguments(asked)) == 1 and "The whole files are kept" in capsys.readouterr().err
    server.fault = lambda *_: None
    server.serve(job["student.path"])
    assert record.main(arguments(asked)) == 2 and "begun with another model" in capsys.readouterr().err
    server.serve(job["teacher.path"])
    assert record.main(arguments(asked)) == 0
    short = {"teacher.path": None, "pairs": None, "trainer.max_steps": 2, "log.samples": 0}
    direct = run_train(tmp_path / "direct", job, short, {"teacher.url": server.url, "teacher.top_k": 8})
    server.fault = lambda *_: 401
    recorded = run_train(tmp_path / "recorded", job, short, asked)
    assert_same_run(recorded, direct, 2e-3, without=["teacher_top_mass", "val_teacher_top_mass"])  # it holds fp16


def test_rows_that_only_pad_the_vocabulary_take_no_part(tmp_path):
    """The server's softmax has them, and a live teacher's doesn't."""
    with StandIn(tiny_hf(tmp_path, vocab_size=56), tokens=56, most_k=56) as server:
        teacher = connected(server, 50)
        teacher.k = 56
        ids = torch.arange(3, 12)
        found = teacher.predictions(make_sample(8, ids[:-1].numpy(), ids[1:].numpy()), None, [])
    theirs = Head(server.model(ids[None, :-1]).logits[0, :, :50].detach(), torch.eye(50))
    results = []
    for targets in (Targets(recorded=Recorded.unpack(*map(torch.from_numpy, found))), Targets(head=theirs)):
        hidden = torch.randn(8, 50, generator=torch.Generator().manual_seed(0), requires_grad=True)
        sums = fused_head(
            Head(hidden, torch.eye(50)), targets, ids[1:], loss=LogitLoss(ReverseKL()), score_teacher=True
        )
        results.append((sums, torch.autograd.grad(sums.loss, hidden)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({"kind": "llamacpp"}, {}, "answers without the log-probabilities of prompts"),
        ({"most_k": 5}, {}, "start vLLM with --max-logprobs 8"),
        ({"positions": 17}, {}, "An example may need 18 of the server's positions"),
        ({"positions": 24}, {"teacher.system_prompt": "be brief"}, "An example may need 28"),
        ({"tokens": 40, "kind": "bare"}, {}, "It may have fewer tokens than our 50"),
        ({"key": KEY}, {}, "Set the key in NEMO_KD_TEACHER_KEY"),
        ({}, {"teacher.model": "large"}, "serves tiny. Set teacher.model to that"),
        ({}, {"teacher.top_k": 5}, "loss.top_k=8 differs from teacher.top_k=5"),
        ({}, {"teacher.shards": 1}, "teacher.shards has no effect without teacher.path"),
    ],
)
def test_a_server_that_cannot_teach_is_refused_with_the_cause(job, refused, settings, more, message):
    with StandIn(job["teacher.path"], **settings) as server:
        assert message in refused(server.url, more)


@pytest.mark.parametrize("kind", ["vllm", "sglang", "bare"])
def test_two_swapped_tokens_are_found(job, refused, kind):
    with StandIn(job["teacher.path"], kind=kind) as server:
        definition = server.tokenizer.backend_tokenizer.to_str().replace('"a":4,"b":5', '"b":4,"a":5')
        server.tokenizer._tokenizer = Tokenizer.from_str(definition)
        assert "are not those of" in refused(server.url)


def test_logits_in_the_place_of_log_probabilities_are_refused(server, refused):
    log_probs = server._log_probs
    server._log_probs = lambda prompt: log_probs(prompt) + 3
    assert "no log-probabilities" in refused(server.url)


@pytest.mark.parametrize("url", [f"http://me:{KEY}@127.0.0.1:1/v1", f"http://127.0.0.1:1/v1?key={KEY}"])
def test_an_address_with_a_secret_is_refused_and_not_shown(refused, url):
    message = refused(url)
    assert "Put a key in NEMO_KD_TEACHER_KEY" in message and KEY not in message


def test_a_wrong_address_is_answered_at_once(refused):
    with StandIn() as server:
        pass
    assert "gave no answer: Failed to establish a new connection" in refused(server.url)


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_an_address_may_end_as_users_copy_it(keys, server, tmp_path, ending):
    given = {"teacher.url": server.url.removesuffix("/v1") + ending, "out_dir": tmp_path, "dry_run": True}
    assert train.main(arguments(keys, given)) == 0


def test_the_default_length_is_what_the_server_takes(job, keys, tmp_path, capsys):
    with StandIn(job["teacher.path"], positions=40) as server:
        given = {"teacher.url": server.url, "out_dir": tmp_path, "dry_run": True, "data.seq_length": None}
        assert train.main(arguments(keys, given)) == 0
    assert "sequences of 38 " in capsys.readouterr().out


def test_a_key_goes_to_no_proxy_and_to_no_other_teachers_server(keys, server, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("NEMO_KD_TEACHER_KEY", KEY)
    with StandIn() as other:
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        both = {"teachers.a.url": server.url, "teachers.b-2.url": other.url}
        assert "would go to several servers" in refused(None, both)
        assert not other.headers and not server.headers
        monkeypatch.setenv("NEMO_KD_TEACHER_KEY_B_2", "its-own")
        other.key = "another"
        assert "Check the key in NEMO_KD_TEACHER_KEY_B_2" in refused(None, both)
    assert "its-own" in other.headers[0] and KEY not in str(other.headers) and KEY in server.headers[0]
