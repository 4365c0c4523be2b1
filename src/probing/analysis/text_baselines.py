"""Predictors that use only the text: a bag of words and the text's length."""

__lazy_modules__ = [
    "sklearn.base",
    "sklearn.feature_extraction.text",
    "sklearn.linear_model",
    "sklearn.model_selection",
]

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch
from sklearn.base import is_classifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from threadpoolctl import threadpool_limits
from torch import Tensor

from probing.data.splitting.splits import Split

# The word class of `regex` includes combining marks and joiners, unlike that of `re`. Chinese and Japanese do not use
# spaces, so each of their characters is a word. The first group matches Thai, Lao, Khmer and Myanmar, which do not
# use spaces either, but whose characters are letters.
_WORD_PATTERN = regex.compile(r"(\p{Line_Break=SA}+)|([^\W\u3040-\u9fff\p{Line_Break=SA}]+|\S\p{M}*)")
_C_GRID = np.array([0.1, 1.0, 10.0, 100.0])
_LENGTH_C = 10.0
KNOT_COUNT = 9


@dataclass(frozen=True)
class VisibleTexts:
    """The part of each row's input that its probed token can attend to. Both arrays are [rows]."""

    texts: np.ndarray
    token_counts: np.ndarray | None = None  # None for precomputed activations, whose tokenizer is unknown.

    def measure_lengths(self) -> list[np.ndarray]:
        """Return the word counts, and the token counts if they are known. A label may depend on either."""
        word_counts = np.array([len(split_words(text)) for text in self.texts])
        return [word_counts] if self.token_counts is None else [word_counts, self.token_counts]


def split_words(text: str) -> list[str]:
    """Return the words and punctuation marks of `text`, or the grapheme trigrams of an alphabet without spaces."""
    words = []
    for phrase, word in _WORD_PATTERN.findall(text):
        if word:
            words.append(word)
        else:
            graphemes = regex.findall(r"\X", phrase)
            words += ["".join(graphemes[start : start + 3]) for start in range(max(1, len(graphemes) - 2))]
    return words or [""]  # scikit-learn rejects an empty vocabulary.


def predict_bag_of_words(
    texts: np.ndarray, split: Split, targets: np.ndarray, has_classes: bool, metric_name: str
) -> Tensor:
    """Return the test logits [rows, outputs] of a linear TF-IDF model, with C selected on the probes' folds."""
    vectorizer = TfidfVectorizer(tokenizer=split_words, token_pattern=None)
    train_features = vectorizer.fit_transform(texts[split.train])
    test_features = vectorizer.transform(texts[split.test])
    return predict_from_features(train_features, test_features, split, targets, has_classes, metric_name)


def predict_from_features(
    train_features: Any, test_features: Any, split: Split, targets: np.ndarray, has_classes: bool, metric_name: str
) -> Tensor:
    """Return the test logits [rows, outputs] of a linear model, with C selected on the probes' folds."""
    # With a rare class, accuracy would select the C that never predicts that class.
    scoring = "r2" if not has_classes else "accuracy" if metric_name == "accuracy" else "neg_log_loss"
    model = _create_linear_model(has_classes)
    search = GridSearchCV(model, _get_penalty(model, _C_GRID), scoring=scoring, cv=PredefinedSplit(split.search_folds))
    return _fit_and_predict(search, train_features, targets[split.train], test_features)


def predict_from_length(lengths: list[np.ndarray], split: Split, targets: np.ndarray, has_classes: bool) -> Tensor:
    """Return the test logits [rows, outputs] of a sum of piecewise linear functions, one for each of `lengths`.

    The knots are quantiles of the training rows, so it also fits a class that has only medium lengths.
    """
    features = np.concatenate([encode_piecewise_linear(counts, split.train) for counts in lengths], 1)
    model = _create_linear_model(has_classes)
    model.set_params(**_get_penalty(model, _LENGTH_C))
    return _fit_and_predict(model, features[split.train], targets[split.train], features[split.test])


def encode_piecewise_linear(values: np.ndarray, train_indices: np.ndarray, knot_count: int = KNOT_COUNT) -> np.ndarray:
    """Return the hat basis [rows, knots] of `values` [rows], with knots at quantiles of the training rows."""
    knots = np.unique(np.nanquantile(values[train_indices], np.linspace(0, 1, knot_count)))
    return np.stack([np.interp(values, knots, knot_values) for knot_values in np.eye(len(knots))], 1)


def _create_linear_model(has_classes: bool) -> Any:
    return LogisticRegression(max_iter=1000) if has_classes else Ridge()


def _get_penalty(model: Any, C: np.ndarray | float) -> dict[str, np.ndarray | float]:
    """Return `C` as a parameter of `model`. Before scikit-learn 1.10, which GPU images lack, only Ridge has `alpha`."""
    return {"alpha": 1 / C} if hasattr(model, "alpha") else {"C": C}


def _fit_and_predict(model: Any, train_features: Any, train_targets: np.ndarray, test_features: Any) -> Tensor:
    with warnings.catch_warnings(), threadpool_limits(1):  # These matrices are too small to benefit from threads.
        warnings.filterwarnings("ignore", category=UserWarning, module="sklearn")
        model.fit(train_features, train_targets)
        logits = model.decision_function(test_features) if is_classifier(model) else model.predict(test_features)
    return torch.tensor(logits).reshape(len(logits), -1)
