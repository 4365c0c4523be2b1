"""The table of a run's responses, and its file responses.csv."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from probing.data.examples import LabelledExamples
from probing.data.responses import LOG_PROBABILITY_COLUMNS, compute_log_probability_features, format_reference
from probing.runtime.spreadsheet import unescape_cell

RESPONSES_FILE = "responses.csv"


def build_response_table(examples: LabelledExamples) -> pd.DataFrame | None:
    """Return one row per response, in source order, or None if `examples` has no responses."""
    responses = examples.responses
    if responses is None:
        return None
    columns = {
        "row": examples.source_indices,
        "sample": [response.sample_index for response in responses],
        "prompt": list(map(str, np.asarray(examples.texts))),
        "response": [response.text for response in responses],
        "reference": "" if examples.references is None else list(map(format_reference, examples.references)),
        "label": np.array(examples.classes)[examples.targets] if examples.classes else examples.targets,
        **dict(zip(LOG_PROBABILITY_COLUMNS, compute_log_probability_features(responses).T)),
        "finish_reason": [response.finish_reason for response in responses],
        "token_ids": [response.ids for response in responses],
    }
    return pd.DataFrame(columns).sort_values(["row", "sample"], ignore_index=True)


def read_response_table(path: Path, classes: list[object], row_count: int) -> pd.DataFrame:
    """Read responses.csv, and raise ValueError unless it has `row_count` rows."""
    string_columns = ["prompt", "response", "reference", *["label"] * any(isinstance(name, str) for name in classes)]
    converters = {**dict.fromkeys(string_columns, unescape_cell), "token_ids": json.loads}
    table = pd.read_csv(path, converters=converters, keep_default_na=False)
    if len(table) != row_count:
        raise ValueError(f"{path.name} has {len(table):,} of {row_count:,} rows")
    return table
