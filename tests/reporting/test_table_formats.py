"""Tests that tables keep users' text literal in plain text, Markdown and LaTeX."""

import re

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from probing.reporting.text.table_formats import TextTable

SYNTAX = "\\`*_[]()<>|&$~#%{}^!-:;a1 \n"
CELLS = st.text(SYNTAX, min_size=1).filter(str.strip)


def test_plain_text_aligns_wide_and_escaped_characters():
    table = TextTable(["a", "b"], [["猫猫", "1"], ["\x1b", "2"], ["x\ny", ""]])
    assert table.format_plain_text().splitlines() == ["a     b", "猫猫  1", "\\x1b  2", "x y"]


def test_drop_empty_columns_keeps_partly_filled_columns():
    assert TextTable(["a", "b"], [["", "1"], ["", ""]]).drop_empty_columns() == (["b"], [["1"], [""]])


@given(CELLS)
@example("<img src=x> **a** _b_ snake_case `c` [d](e) ~~f~~ &amp; a|b a\\|b \\")
def test_markdown_parser_reads_each_cell_as_its_text(cell):
    markdown = TextTable(["Name", "Value"], [[cell, "1"]]).format_markdown()
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"]
    assert cells == [[("text", text)] for text in ("Name", "Value", " ".join(cell.split()), "1")]


def test_latex_escapes_special_characters():
    latex = TextTable(["Name", "R²"], [[r"[a] 5% & \input{x_1} #$~^<", "\N{EN DASH}"]]).format_latex()
    assert re.sub(" +", " ", latex).splitlines() == [
        r"\begin{tabular}{ll}",
        r"\toprule",
        r"Name & R\textsuperscript{2} \\",
        r"\midrule",
        r"{[}a] 5\% \& \textbackslash{}input\{x\_1\} \#\$\textasciitilde{}\textasciicircum{}\textless{} & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
