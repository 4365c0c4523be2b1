"""Tables of formatted cells as plain text, Markdown and LaTeX. Each format escapes users' text."""

import re
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from probing.runtime.escaping import escape_control_characters

# An underscore between letters or digits is not emphasis. GitHub also interprets $ (math) and ~ (strikethrough).
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # At the start of a row, these are arguments of \\.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"}
    | {"²": r"\textsuperscript{2}", "\N{EN DASH}": "--"}
)


class TextTable(NamedTuple):
    """A table whose cells are formatted strings."""

    header: list[str]
    rows: list[list[str]]

    def drop_empty_columns(self) -> "TextTable":
        """Return the table without the columns in which every cell is empty."""
        indices = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        header, *rows = ([row[index] for index in indices] for row in (self.header, *self.rows))
        return TextTable(header, rows)

    def to_records(self) -> list[dict[str, str]]:
        """Return each row as a mapping from column title to cell."""
        return [dict(zip(self.header, row)) for row in self.rows]

    def format_plain_text(self) -> str:
        """Format the table in left-aligned columns."""
        return "\n".join("  ".join(cells).rstrip() for cells in _pad_cells(self._normalize_cells()))

    def format_markdown(self) -> str:
        """Format the table in GitHub Flavored Markdown."""
        cells = [[_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in self._normalize_cells()]
        header, *rows = _pad_cells(cells)
        separator = ["-" * cell_len(cell) for cell in header]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))

    def format_latex(self) -> str:
        """Format the table as a `tabular` environment, which needs the booktabs package."""
        cells = [[cell.translate(_LATEX_ESCAPES) for cell in row] for row in self._normalize_cells()]
        header, *rows = (" & ".join(row) + r" \\" for row in _pad_cells(cells))
        opening = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def _normalize_cells(self) -> list[list[str]]:
        """Return the header and the rows, with each cell on one line and without control characters."""
        return [
            [" ".join(escape_control_characters(cell).split()) for cell in row] for row in (self.header, *self.rows)
        ]


def _pad_cells(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [list(map(set_cell_size, row, widths)) for row in rows]
