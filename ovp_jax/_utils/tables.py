"""CSV and Markdown tables, with user-supplied text escaped."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from ovp_jax._utils.terminal import escape_control_characters


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    def escape_formula(cell: object) -> object:  # a spreadsheet would evaluate it
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Returns `rows` as a Markdown table, omitting empty columns."""
    if not rows:
        return ""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, *([row[name] for name in names] for row in rows)]
    header, *body = (f"| {' | '.join(map(_escape_inline_markup, cells))} |" for cells in lines)
    return "\n".join([header, "|---" * len(names) + "|", *body])


def escape_markdown(text: str) -> str:
    """Escapes `text` so that Markdown renders it literally, even at the start of a line."""
    return re.sub(r"^(\d*)([-+.)])", r"\1\\\2", _escape_inline_markup(text).strip())


def _escape_inline_markup(text: str) -> str:
    markup = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"  # an intraword underscore is not markup
    return re.sub(markup, r"\\\g<0>", escape_control_characters(text).replace("\n", " "))
