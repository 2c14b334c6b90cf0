"""What the manual's pages must hold, beyond commands that run."""

import re

import pytest

from nemo_kd.__main__ import COMMANDS
from tests.test_docs import PAGES, ROOT

SET_BY_LAUNCH = {"NEMO_KD_END_CHAIN"}


def test_one_page_lists_every_command_and_variable():
    listed = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/commands.md").read_text(), re.M))
    source = "".join(file.read_text() for file in ROOT.glob("nemo_kd/**/*.py"))
    variables = set(re.findall(r"NEMO_KD_[A-Z_]+", source)) - SET_BY_LAUNCH
    assert {*COMMANDS, *variables} - listed == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_reads_from_outside_the_clone(page):
    for block in re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.M | re.S):
        assert "../" not in block
