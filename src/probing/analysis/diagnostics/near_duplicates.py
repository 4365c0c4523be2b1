"""Detection of test rows that nearly duplicate a training row, whose label a probe may have memorized."""

__lazy_modules__ = ["sklearn.feature_extraction.text"]

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from probing.analysis.bootstrap import Bootstrap, ScoreWithInterval
from probing.analysis.evaluation import Evaluation
from probing.analysis.text_baselines import split_words
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.data.splitting.splits import Split

_MIN_SIMILARITY = 0.75  # The cosine similarity of TF-IDF vectors of word unigrams and bigrams.
# Terms that occur in more training texts are not used to find candidates, which keeps the running time linear.
_MAX_DOCUMENT_FREQUENCY = 100
_CHUNK_SIZE = 2048


@dataclass(frozen=True)
class NearDuplicateResult:
    """The prevalence of near-duplicates and their effect on the peak. The field names are keys of results.json."""

    share: float  # The fraction of test rows that have a near-duplicate among the training rows.
    peak_without: ScoreWithInterval | None  # The peak score on the other test rows.


def score_without_near_duplicates(
    evaluation: Evaluation, data: PreparedData, config: Config
) -> NearDuplicateResult | None:
    """Recompute the peak on the test rows that have no near-duplicate, or return None if the run has no texts."""
    if data.rows.texts is None:
        return None
    is_duplicate = has_near_duplicate(data.rows.texts, data.splits)
    remaining_indices, peak = np.flatnonzero(~is_duplicate), None
    if is_duplicate.any() and len(np.unique(evaluation.test.targets[remaining_indices])) > 1:
        bootstrap = Bootstrap(evaluation.test.groups[remaining_indices], config.resamples, config.seed)
        predictions = evaluation.best_layer_predictions.select_rows(remaining_indices)
        peak = predictions.resample_scores(evaluation.metric, bootstrap)[0].to_score()
    return NearDuplicateResult(float(is_duplicate.mean()), peak)


def has_near_duplicate(texts: np.ndarray, splits: list[Split]) -> np.ndarray:
    """Return whether each test row, in split order, has a near-duplicate among the training rows of its split.

    The most similar training text by rare terms is the only candidate. Its similarity is then computed over all terms.
    """
    text_ids, unique_texts = pd.factorize(texts)  # In word-level tasks, a sentence occurs once per word.
    vectorizer = TfidfVectorizer(tokenizer=split_words, token_pattern=None, ngram_range=(1, 2), dtype=np.float32)
    features = vectorizer.fit_transform(unique_texts)
    split_masks = []
    for split in splits:
        train_features, test_ids = features[np.unique(text_ids[split.train])], np.unique(text_ids[split.test])
        is_duplicate = np.zeros(len(unique_texts), bool)
        is_rare_term = np.bincount(train_features.indices, minlength=features.shape[1]) <= _MAX_DOCUMENT_FREQUENCY
        inverted_index = train_features.multiply(is_rare_term).T.tocsr()
        inverted_index.eliminate_zeros()
        for start in range(0, len(test_ids), _CHUNK_SIZE):
            chunk_ids = test_ids[start : start + _CHUNK_SIZE]
            test_features = features[chunk_ids]
            candidates = np.asarray((test_features @ inverted_index).argmax(1)).ravel()
            similarities = np.asarray(test_features.multiply(train_features[candidates]).sum(1)).ravel()
            is_duplicate[chunk_ids] = similarities >= _MIN_SIMILARITY
        split_masks.append(is_duplicate[text_ids[split.test]])
    return np.concatenate(split_masks)
