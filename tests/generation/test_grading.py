"""Tests of the built-in graders."""

import numpy as np
import pandas as pd
import pytest

from probing.data.examples import Examples
from probing.generation.grading import check_references, is_correct
from probing.runtime.errors import ProbingError


@pytest.mark.parametrize(
    ("grader", "response", "reference", "expected"),
    [
        ("contains", " It is in FRANCE.", "France", True),
        ("contains", " Nigeria", "Niger", False),
        ("contains", " Romania", "Oman", False),
        ("contains", " United  States", "the United States", True),
        ("contains", "**Guinea-Bissau**", "Guinea Bissau", True),
        ("contains", "France's capital", "France", True),
        ("contains", "", "France", False),
        ("contains", "3.5", 3, False),
        ("contains", "-3", "3", False),
        ("contains", "It was in 1969.", 1969.0, True),
        ("contains", "我住在北京市", "北京", True),
        ("contains", "C", "C++", False),
        ("contains", " Holland", ["Netherlands", "Holland"], True),
        ("contains", " Holland", np.array(["Netherlands", "", "Holland"]), True),
        ("contains", " Peru", ["Netherlands", ""], False),
        ("contains", " Holland", '["Netherlands", "Holland"]', True),
        ("contains", "<think>Peru or Chile?</think> Chile", "Peru", False),
        ("exact", " The Netherlands.", "netherlands", True),
        ("exact", " In the Netherlands", "Netherlands", False),
        ("exact", " (A)", "A", True),
        ("exact", "", "A", False),
        ("numeric", "3 + 4 = 7.", 7, True),
        ("numeric", "3 + 4 = 7.", 3, False),
        ("numeric", "$1,250.50", "1250.5", True),
        ("numeric", "1, 2, 3", "3", True),
        ("numeric", "\N{MINUS SIGN}4", -4, True),
        ("numeric", "10-4", -4, False),
        ("numeric", "1/2", ".5", True),
        ("numeric", "0.00001", 1e-05, True),
        ("numeric", "72", "48 + 24 = 72\n#### 72", True),
        ("numeric", "seven", 7, False),
    ],
)
def test_grader_gives_expected_label(grader, response, reference, expected):
    assert is_correct(response, reference, grader) is expected


@pytest.mark.parametrize("reference", ["A", "(a)", "I"])
def test_contains_grader_rejects_option_letter_that_is_a_word(reference):
    fields = pd.DataFrame({"text": ["First?", "Second?"]}, index=pd.MultiIndex.from_product([["rows.csv"], [2, 3]]))
    examples = Examples(fields=fields, references=np.array(["B", reference], object))
    check_references(examples, "exact")
    with pytest.raises(ProbingError, match=r"generation\.grader=exact"):
        check_references(examples, "contains")
