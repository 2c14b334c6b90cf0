"""Every command and Python block of the manual, page by page and in order."""

import io
import os
import re
import shlex
import shutil
import sys

import pytest
import transformers

from nemo_kd import __main__
from tests.docs import tiny_world
from tests.served.stand_in import StandIn
from tests.test_docs import PAGES
from tests.training_runs import succeed

pytestmark = pytest.mark.stack

NOT_RUN = {
    "make test": "It is what runs this.",
    "hf auth login": "It needs an account.",
    "enroot import": "It needs Enroot, and NVIDIA's registry.",
    "srun --account=lab": "It needs Pyxis, and GPUs.",
}
# These take minutes or install programs, and are left to `make test-all`.
SLOW = re.compile(r"benchmarks/|make demo|pip |lm_eval|llama[._/]|transformers import pipeline")
# Other pages have commands much like theirs.
SLOW_PAGES = ("tutorial.md", "pruning.md")
# Lines of a command: those of a here-document, within quotes, or after a backslash.
COMMAND = re.compile(r"""^(?!#)(?:.*<<'END'\n(?s:.*?)\nEND$|(?:\\\n|"[^"]*"|[^\n"])+)""", re.M)


def steps(page):
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        assert language in ("bash", "python", "text"), f"{page.name} has a block of no known kind"
        if language == "python":
            yield language, block
        elif language == "bash":
            yield from ((language, each) for each in COMMAND.findall(block) if not each.startswith(tuple(NOT_RUN)))


def cases():
    for page in PAGES:
        texts = [text for _, text in steps(page)]
        marks = [pytest.mark.slurm] * (page.name == "clusters.md")
        if not all(map(SLOW.search, texts)) and page.name not in SLOW_PAGES:
            yield pytest.param(page, False, id=page.name, marks=marks)
        if any(map(SLOW.search, texts)) or page.name in SLOW_PAGES:
            yield pytest.param(page, True, id=f"{page.name}, all", marks=[*marks, pytest.mark.exhaustive])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    tiny_world.write_world(folder)
    return folder


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("page", "with_slow"), cases())
def test_it_runs_as_typed(page, with_slow, world, tmp_path, monkeypatch, request):
    folder = shutil.copytree(world, tmp_path / "checkout")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO())  # nemo-run passes it on to its commands
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, tiny_world.as_a_checkout(folder)), os.environ["PATH"]]))
    monkeypatch.setenv("NEMORUN_HOME", str(tmp_path / "nemo_run"))
    names = {"/scratch/lab": str(folder), "recipe=llama31_8b_to_4b_width": "recipe=smollm2_360m_to_135m"}
    if page.name == "clusters.md":
        slurm = request.getfixturevalue("slurm")
        monkeypatch.setenv("SLURM_CONF", slurm["SLURM_CONF"])
        request.addfinalizer(lambda: succeed(["scancel", "--me"], env=slurm))
        (folder / "corpus").mkdir()
        shutil.copy("corpus.txt", "corpus")
    if page.name == "servers.md":
        reply = {"choices": [{"message": {"content": "An answer."}, "finish_reason": "stop"}]}
        server = StandIn(folder / "HuggingFaceTB/SmolLM2-360M-Instruct", positions=2048, chat=lambda _: reply)
        names["http://localhost:8000/v1"] = server.__enter__().url
        request.addfinalizer(server.__exit__)
    if page.name == "tutorial.md" and with_slow:  # llama.cpp converts only the tokenizers that it knows
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir(tmp_path)
            real = transformers.AutoTokenizer.from_pretrained(tiny_world.SMOL)
        sizes = tiny_world.DEEP | {"hidden_size": 96, "head_dim": 32, "max_position_embeddings": 2048}
        sizes |= {"num_hidden_layers": 17, "intermediate_size": 800}  # the tutorial cuts both
        tiny_world.write_model(folder / tiny_world.SMOL, real, **sizes)

    for language, text in steps(page):
        for name, tiny in names.items():
            text = text.replace(name, tiny)
        if with_slow or not SLOW.search(text):
            print(text)
            run(language, text, folder, monkeypatch)


def run(language, text, folder, monkeypatch):
    if language == "python":
        named = re.match(r"# (\S+\.py)\n", text)
        file = folder / (named[1] if named else "example.py")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        printed = succeed([sys.executable, file])
        assert "FAILED" not in printed  # nemo-run's word for a task's failure, which it doesn't raise
    elif text.startswith("nemo-kd "):  # in this process, which saves an import of NeMo
        monkeypatch.setattr("sys.argv", shlex.split(text.replace("\\\n", ""), comments=True))
        assert __main__.main() == 0
    else:
        succeed(["bash", "-e", "-c", text])
