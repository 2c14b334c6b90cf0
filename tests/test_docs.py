"""The manual against the code. After changing a key, `python -m tests.test_docs` writes the reference anew."""

import re
from pathlib import Path

import pytest

from nemo_kd.config.command_line import described_keys
from nemo_kd.config.executor import LaunchConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = ROOT / "docs/keys.md"


def row(key, default, meaning):
    """A key that is null by default says in its last sentence what that stands for."""
    meaning, _, stated = meaning.partition(" Default: ")
    required = key in [problem.key for problem in (*LaunchConfig().problems(), *LaunchConfig().training_problems())]
    unset = stated.removesuffix(".") or ("required" if required else "not set")
    return f"| `{key}` | {unset if default == 'null' else f'`{default}`'} | {meaning} |\n"


def reference():
    introduction = REFERENCE.read_text().partition("| Key |")[0]
    rows = [row(*described) for described in described_keys(LaunchConfig)]
    return introduction + "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def test_the_reference_lists_every_key_as_the_schema_has_it():
    assert REFERENCE.read_text() == reference()
    assert [key for key, _, meaning in described_keys(LaunchConfig) if not meaning] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


if __name__ == "__main__":
    REFERENCE.write_text(reference())
