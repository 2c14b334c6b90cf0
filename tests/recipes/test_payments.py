"""The task of `recipes/payments`. `tests/docs` runs its commands, as the tutorial gives them."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_MONEY = re.compile(r"[$€£]\d+|\d+ \w+")


def make_data(folder, *options):
    subprocess.run([sys.executable, ROOT / "recipes/payments/make_data.py", folder, *options], check=True)
    lines = {name: (folder / f"{name}.jsonl").read_bytes().splitlines() for name in ("labelled", "prompts", "test")}
    return {name: list(map(json.loads, rows)) for name, rows in lines.items()}


def test_the_data_is_seeded_and_its_test_rows_are_new(tmp_path):
    files = make_data(tmp_path / "a")
    assert files == make_data(tmp_path / "b") != make_data(tmp_path / "c", "--seed", "1")
    assert list(map(len, files.values())) == [192, 1536, 256]
    trained = "\n".join(_MONEY.sub("M", row["prompt"]) for row in files["labelled"] + files["prompts"])
    names, phrasings = set(), set()
    for row in files["test"]:
        answer = json.loads(row["completion"])
        assert answer["name"] in row["prompt"] and str(answer["amount"]) in row["prompt"]
        names.add(answer["name"])
        phrasings.add(re.escape(_MONEY.sub("M", row["prompt"])).replace(answer["name"], r"\w+"))
    assert not names & set(re.findall(r"\w+", trained))
    assert len(phrasings) == 16 and not re.search(f"^({'|'.join(phrasings)})$", trained, re.M)


def test_the_script_has_the_tutorials_commands():
    script = (ROOT / "recipes/payments/run.sh").read_text().partition('here=$(dirname "$0")\n\n')[2]
    script = re.sub(r'"\$here(/\S+)"', r"recipes/payments\1", re.sub(r"\[ -d \S+ \] \|\| ", "", script))
    lines = iter((ROOT / "docs/tutorial.md").read_text().splitlines())
    assert script.count("nemo-kd") == 4 and all(line in lines for line in script.splitlines())
