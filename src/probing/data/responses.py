"""A response that the model generated, and the reference answers that it is graded against."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from probing.data.parsing.cells import format_cell

# The features of the `log_probability` baseline. These are also columns of responses.csv.
LOG_PROBABILITY_COLUMNS = ("first_log_probability", "mean_log_probability", "min_log_probability")


@dataclass(frozen=True)
class Response:
    """The tokens that the model generated, without the stop string or end-of-sequence token that ended them.

    If no other token precedes that ending, `ids` holds the ending's first token, so that every position exists.
    """

    text: str
    ids: list[int]
    log_probabilities: list[float]  # One per token of `ids`, at temperature 1.
    finish_reason: str  # "stop" for a stop string, "eos", or "length" for `generation.max_new_tokens`.
    sample_index: int = 0

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()


def compute_log_probability_features(responses: Sequence[Response] | np.ndarray) -> np.ndarray:
    """Return the values of `LOG_PROBABILITY_COLUMNS` for each response, as [rows, 3]."""
    token_values = [response.log_probabilities for response in responses]
    return np.array([[values[0], sum(values) / len(values), min(values)] for values in token_values])


def list_accepted_answers(reference: object) -> list[str]:
    """Return the answers in a cell: a single value, a list, or a list of strings in JSON, as in a CSV file."""
    if isinstance(reference, str) and reference.lstrip().startswith('["'):
        with suppress(ValueError):
            reference = json.loads(reference)
    values = reference if isinstance(reference, list | tuple | set | np.ndarray) else [reference]
    return [format_cell(value) for value in values]


def format_reference(reference: object) -> str:
    """Return `reference` as a table cell, with a list of answers in JSON."""
    if isinstance(reference, list | tuple | set | np.ndarray):
        answers = list_accepted_answers(reference)
        return json.dumps(sorted(answers) if isinstance(reference, set) else answers, ensure_ascii=False)
    return format_cell(reference)
