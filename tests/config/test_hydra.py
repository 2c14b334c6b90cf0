"""What users of any Hydra app expect."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml

from nemo_kd import record, train
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError

OWN = ["teacher.path=a/b", "student.path=a/c", "data.path=x.txt"]


def requests(*argv):
    return read_command_line([str(argument) for argument in argv], "train", "", RunConfig)


def read(*argv):
    (request,) = requests(*argv)
    assert request.mistakes == []
    return request.config


def mistakes(*argv):
    return " ".join(problem.text for problem in requests(*argv)[0].mistakes)


def test_a_key_in_a_file_may_go_idle_through_an_override_and_a_typed_one_may_not(tmp_path):
    (file := tmp_path / "kd.yaml").write_text("on_policy: {max_new_tokens: 7}\ntrainer: {max_steps: 1}")
    idling = ["--config-name", file, *OWN, "balancer.alpha=0", "log.samples=0"]
    assert read(*idling[:-2]).on_policy.max_new_tokens == 7
    assert read(*idling).on_policy == RunConfig().on_policy
    (request,) = requests(*idling, "on_policy.max_new_tokens=7")
    assert "on_policy.*" in {each.key for each in (*request.mistakes, *request.config.training_problems())}


def test_the_escape_that_a_failed_interpolation_names_gives_the_text():
    with pytest.raises(UserError, match=re.escape("write `\\${`")):
        read(*OWN, "teacher.system_prompt=Greet ${name}")
    assert read(*OWN, "teacher.system_prompt=Greet \\${name}").teacher.system_prompt == "Greet ${name}"


@pytest.fixture
def conf(tmp_path):
    files = {
        "config": "defaults: [_self_, {loss: soft}, {data/size: small}, {experiment: null}]\nseed: 1",
        "loss/soft": "name: reverse_kl\ntemperature: 3",
        "data/size/small": "# @package data\nseq_length: 8\npack: true",
        "data/size/large": "# @package data\nseq_length: 64",
        "experiment/fast": "# @package _global_\ndefaults: [{override /loss: jsd}, {override /pairs: final}]\n"
        "loss: {beta: 0.25}\noptim: {lr: 0.5}",
        "experiment/preset": "# @package _global_\ndefaults: [{override /recipe: smollm2_on_policy}]\nseed: 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    "way",
    [
        ["+experiment=fast"],
        ["experiment=fast"],
        ["-cn", "config", "experiment=fast"],
        ["recipe=demo", "+experiment=fast"],
    ],
)
def test_an_experiment_overrides_groups(conf, way):
    config = read("-cd", conf, *way, *OWN)
    assert (config.loss.name, config.loss.beta, config.loss.temperature) == ("jsd", 0.25, 1)
    assert (config.pairs.name, config.optim.lr) == ("final", 0.5)
    config = read("-cd", conf, *way, *OWN, "loss=tvd", "optim.lr=0.25")
    assert (config.loss.name, config.pairs.name, config.optim.lr) == ("tvd", "final", 0.25)


@pytest.mark.parametrize("start", ["---\n", "# My experiment\n\n", "# Mine\r\n---\r\n"])
def test_the_header_may_follow_a_comment(conf, start):
    file = conf / "experiment/fast.yaml"
    file.write_text(start + file.read_text())
    assert read("-cd", conf, "+experiment=fast").optim.lr == 0.5


def test_a_missing_header_is_named(conf, capsys):
    (conf / "experiment/bare.yaml").write_text("defaults: [{override /loss: jsd}]")
    assert train.main(["-cd", str(conf), "+experiment=bare"]) == 2
    assert "start with `# @package _global_`" in capsys.readouterr().err


def test_an_experiment_may_choose_the_recipe(conf):
    config = read("-cd", conf, "+experiment=preset", "data.path=x")
    assert (config.student.prune.num_layers, config.seed) == (20, 2)


def test_an_option_replaces_the_one_that_a_file_chose(conf):
    config = read("-cd", conf, "-cn", "config", *OWN)
    assert (config.loss.temperature, config.data.seq_length, config.data.pack) == (3, 8, True)
    config = read("-cd", conf, "-cn", "config", *OWN, "data/size=large", "~loss")
    assert (config.loss, config.data.seq_length, config.data.pack) == (RunConfig().loss, 64, False)


def test_resolvers(monkeypatch):
    monkeypatch.setenv("WHERE", "there")
    name = "${oc.env:WHERE}/${hydra:runtime.cwd}/${hydra:runtime.choices.loss}/${now:%Y%m%d_%H%M}"
    assert re.fullmatch(rf"there/{Path.cwd()}/jsd/\d{{8}}_\d{{4}}", read(f"out_dir={name}", "loss=jsd").out_dir)
    assert Path(read("out_dir=${hydra:runtime.output_dir}").out_dir).parents[1] == Path.cwd() / "outputs"


def test_a_sweep_has_one_time_and_names_what_differs():
    jobs = requests("-m", "out_dir=${now:%S.%f}", "loss=jsd,tvd", "optim.lr=0.5", "seed=range(1,3)")
    assert len({Path(job.config.out_dir).parent for job in jobs}) == 1
    assert [job.swept for job in jobs] == [f"loss={name} seed={seed}" for name in ("jsd", "tvd") for seed in (1, 2)]
    jobs = requests("-m", "log.wandb_project=${hydra:job.num}:${hydra:job.override_dirname}", "seed=5,6")
    assert [job.config.log.wandb_project for job in jobs] == ["0:seed=5", "1:seed=6"]


def test_a_part_of_the_config(capsys):
    assert train.main(["loss=jsd", "-p", "loss"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("# @package loss\n") and yaml.safe_load(printed)["name"] == "jsd"
    assert train.main(["--cfg", "job", "--package", "student.prune.num_layers"]) == 0
    assert capsys.readouterr().out == "15\n"
    assert train.main(["-p", "los"]) == 2
    assert "Did you mean loss?" in capsys.readouterr().err


def test_info(conf, capsys):
    handlers = list(logging.getLogger().handlers)
    assert train.main(["-cd", str(conf), "+experiment=fast", "--info", "defaults-tree"]) == 0
    assert re.search(r"loss: jsd.*recipe/demo.*experiment/fast", capsys.readouterr().out, re.S)
    assert train.main(["--info", "optim.lr=0.125"]) == 0
    assert re.search(r"search path.*Defaults List.*lr: 0.125", capsys.readouterr().out, re.S)
    assert logging.getLogger().handlers == handlers


def test_a_deletion_has_its_effect_or_is_refused():
    assert read("~optim.lr").optim.lr == RunConfig().optim.lr != read().optim.lr
    assert read("~optim.lr=3e-4", "~loss.top_k").optim.lr == RunConfig().optim.lr
    assert read("data.rename={a:b,c:d}", "~data.rename.a").data.rename == {"c": "d"}
    assert "~optim.clip_grad has no effect" in mistakes("~optim.clip_grad")
    assert "doesn't match" in mistakes("~optim.lr=1")
    assert "Did you mean optim.clip_grad?" in mistakes("~optim.clipgrad")
    assert "it is not set" in mistakes("~data.rename.a")


def test_hydras_own_keys_name_the_way_out(tmp_path):
    assert mistakes("hydra.run.dir=x").startswith("hydra.run.dir has no effect here. Set out_dir")
    assert "`launch`" in mistakes("hydra/launcher=submitit_slurm")
    (tmp_path / "mine.yaml").write_text("hydra: {sweeper: {params: {seed: '1,2'}}, job: {chdir: false}}")
    assert re.findall(r"hydra\S+", mistakes("-cn", tmp_path / "mine.yaml", *OWN)) == ["hydra.sweeper.params.seed"]


def test_record_refuses_a_key_of_training(capsys):
    assert record.main(["teacher.path=a/b", "teacher.logits=c", "data.path=x.txt", "optim.lr=1"]) == 2
    assert "optim.lr has no effect on `record`" in capsys.readouterr().err


def test_epochs_and_steps_take_each_others_place(tmp_path):
    trainer = read("trainer.max_epochs=1.5").trainer
    assert (trainer.max_steps, trainer.max_epochs) == (None, 1.5)
    (problem,) = read("trainer.max_epochs=1", "trainer.max_steps=1").training_problems()
    assert "takes the place of trainer.max_steps=1" in problem.text


APP = """
import hydra
from hydra.core.hydra_config import HydraConfig
from nemo_kd import recipes

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    recipe = recipes.demo(f"loss={config.loss}", "out_dir=${hydra:runtime.output_dir}")
    assert recipe.config.out_dir == HydraConfig.get().runtime.output_dir
    print("RESULT", recipe.config.loss.name, hydra.compose("app").loss, HydraConfig.get().job.name)

main()
"""


@pytest.mark.stack
def test_a_preset_inside_the_users_own_app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text("loss: skew_kl")
    result = subprocess.run(
        [sys.executable, "app.py", "-m", "loss=jsd,tvd"], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.findall("RESULT (.*)", result.stdout) == ["jsd skew_kl app", "tvd skew_kl app"], result.stderr


def test_an_app_that_has_yet_to_start_finds_hydra_as_it_left_it():
    with hydra.initialize(config_path=None, job_name="theirs", version_base="1.2"):
        assert read("out_dir=${hydra:job.name}").out_dir == "nemo_kd"
        own = hydra.compose(return_hydra_config=True).hydra
    assert (own.job.name, own.runtime.version_base) == ("theirs", "1.2")


@pytest.mark.parametrize("argument", ["--help", "optim.lrr=1"])
def test_help_and_a_slip_are_answered_without_torch(argument):
    script = f"import sys; from nemo_kd import train; train.main([{argument!r}]); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "optim.lr" in result.stdout + result.stderr and result.stdout.endswith("False\n")
