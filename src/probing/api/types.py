"""Type aliases for the arguments of the public API."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from torch import Tensor, nn

type PathLike = str | os.PathLike[str]

# A preset name, a Hugging Face Hub ID, a local directory, or a loaded `transformers` model.
type ModelLike = PathLike | nn.Module

# One example per row: a string, a list of words, or a conversation (a list of chat messages). A DataFrame has one
# column per field of the prompt template. A single string or conversation counts as one row.
type Texts = (
    str
    | Sequence[str]
    | Sequence[Sequence[str]]
    | Sequence[Mapping[str, object]]
    | Sequence[Sequence[Mapping[str, object]]]
    | np.ndarray
    | pd.Series
    | pd.DataFrame
)

# One class or regression target per row, or one list of them per row when the examples are lists of words.
type Labels = Sequence[object] | np.ndarray | Tensor | pd.Series | pd.DataFrame

# Several targets: a DataFrame, a dict of columns, or an array [rows, targets].
type LabelTable = pd.DataFrame | Mapping[str, Labels] | np.ndarray | Tensor

# One group ID per row. Rows with the same ID are assigned to the same side of every split.
type Groups = Sequence[object] | np.ndarray | Tensor | pd.Series | pd.DataFrame

# An array of shape [layers, rows, features], or a sequence with one [rows, features] array per layer.
type ActivationsLike = Tensor | np.ndarray | Sequence[Tensor] | Sequence[np.ndarray]

# The difference between the mean activations of the classes, or the probe's weights.
type DirectionKind = Literal["mean_difference", "probe"]
