"""Samples side by side, for TensorBoard's text tab."""

import html
import re

from nemo_kd.files.text import visible
from nemo_kd.report.samples import Column, Comparison


def board_table(comparison: Comparison) -> str:
    """TensorBoard renders Markdown, except inside a block of HTML. A blank line could end that, so this is one line."""
    columns = [Column("prompt", comparison.prompt), *comparison.answers]
    head = "".join(f"<th>{column.label}{', cut off' * column.truncated}</th>" for column in columns)
    body = "".join(f"<td>{_literal(column.text)}</td>" for column in columns)
    return f"<table><thead><tr>{head}</tr></thead><tbody><tr>{body}</tr></tbody></table>"


def _literal(text: str) -> str:
    """TensorBoard strips styles, and `<pre>` would not wrap, so the white space that HTML drops is spelled out."""
    escaped = html.escape(visible(text).expandtabs(4), quote=False)
    return re.sub(r"(?<![^ \n]) ", "&nbsp;", escaped).replace("\n", "<br>")
