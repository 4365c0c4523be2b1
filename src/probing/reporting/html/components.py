"""The parts of a page, which the macros of templates/base.html render."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from probing.reporting.figures.charts import ReportFigure
from probing.reporting.text.formatting import format_number


class Cell(NamedTuple):
    """A table cell. Its column is sorted by `sort_key` if it has one, and by `text` otherwise."""

    text: str
    note: str = ""  # Displayed in small type after the text, such as an interval.
    sort_key: float | None = None  # NaN is sorted last.
    link: str = ""  # A URL that is already percent-encoded.

    @classmethod
    def from_number(
        cls, value: float | None, interval: Sequence[float] | None = None, format_spec: str = ".3f"
    ) -> Self:
        """Format `value` and `interval`. Either can be None or NaN."""
        bounds = [] if interval is None or any(map(math.isnan, interval)) else interval
        note = " to ".join(format(bound, format_spec) for bound in bounds)
        return cls(format_number(value, format_spec), note, math.nan if value is None else float(value))


@dataclass(frozen=True)
class Table:
    """A sortable table. Each row maps column titles to cells, and a title in the glossary gets its tooltip."""

    name: str  # The element's ID is `name`-table.
    rows: Sequence[Mapping[str, Cell | str]]
    caption: str = ""
    highlighted_index: int | None = None
    links: Mapping[str, str] = field(default_factory=dict)  # The relative path of each download, by link text.

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(title for row in self.rows for title in row))


class KeyNumber(NamedTuple):
    """A number at the top of a page. A `name` in the glossary gets its tooltip."""

    name: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class PageSection:
    """A heading with an entry in the table of contents. A string among its blocks is a paragraph of plain text."""

    title: str
    blocks: Sequence[ReportFigure | Table | str]

    @property
    def figures(self) -> list[ReportFigure]:
        return [block for block in self.blocks if isinstance(block, ReportFigure)]


def to_element_id(title: str) -> str:
    """Convert a heading to the ID that links refer to, such as "causal-effect"."""
    return "-".join(re.findall(r"\w+", title.lower()))
