"""Terminal output, with user-supplied text escaped."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

if TYPE_CHECKING:
    from rich.console import Console


def create_console(*, stderr: bool = False, quiet: bool = False) -> "Console":
    from rich.console import Console  # slow to import, and the predict command does not need it

    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_control_characters(text: object) -> str:
    """Returns `text` with non-printable characters, except newlines, as escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns `rows` as aligned columns. Rich's tables are slow with many rows, and wrap long paths."""
    cells = [[escape_control_characters(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
