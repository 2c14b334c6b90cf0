"""Pages that are one file each, with no script and nothing to fetch."""

import os
from pathlib import Path
from typing import Any

import jinja2

from nemo_kd.files.atomic import write_text
from nemo_kd.files.text import visible
from nemo_kd.report import charts


def is_free_or_ours(file: Path) -> bool:
    if not file.is_file():
        return not os.path.lexists(file)
    with file.open("rb") as stream:
        return " · nemo_kd</title>".encode() in stream.read(4096)


def write_page(file: Path, template: str, mode: int, **values: Any) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nemo_kd.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["visible"] = visible
    environment.globals |= {"width": charts.WIDTH, "height": charts.HEIGHT}
    page = environment.get_template(template).render(values)
    write_text(file, page.encode(errors="replace").decode(), mode)  # a folder's name need not be valid Unicode
    return file
