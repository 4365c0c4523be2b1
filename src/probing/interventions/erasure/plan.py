"""The selection of the rows, tokens and loss of an erasure curve, which needs no model weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from more_itertools import map_reduce

from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.extractor import ActivationExtractor
from probing.interventions.erasure.forward import ScoredPrompt
from probing.models.loading.loader import ModelLoader
from probing.models.loading.masked_lm import get_loader_with_lm_head
from probing.runtime.errors import ProbingError
from probing.tokenization.items import ExtractionItem

_DEFAULT_ROW_COUNT = 200
_DEFAULT_WORD_COUNT = 2500  # About 150 sentences.


@dataclass(frozen=True)
class ErasurePlan:
    """The test prompts of an erasure curve. With word labels, a prompt is a sentence with all its labelled words."""

    loader: ModelLoader  # Loads the model with its LM head.
    train_indices: list[np.ndarray]  # For each split, the training rows on which its erasers are fitted.
    prompts: list[ScoredPrompt]
    test_indices: np.ndarray  # [prompts]: the index among the test rows of each prompt's first row.
    split_indices: np.ndarray  # [prompts]: the split in which each prompt is a test prompt.
    row_count: int


def plan_erasure(extractor: ActivationExtractor, data: PreparedData, config: Config) -> ErasurePlan:
    """Sample at most `erasure_rows` test rows, and raise `ProbingError` if the model or the position is unusable.

    A decoder's first token, the attention sink, is neither edited nor used for fitting. Its activation is so large that
    it would determine the eraser, and any edit of it disrupts the model.
    """
    loader, rows = get_loader_with_lm_head(extractor.loader), data.rows
    items = extractor.build_items(rows.with_noise(config.noise, config.seed), extractor.spec.position)
    is_usable = np.array([loader.is_encoder or item.token_indices[-1] > 0 for item in items])
    train_indices = [split.train[is_usable[split.train]] for split in data.splits]
    test_rows = data.test_indices
    if not is_usable[test_rows].any() or min(len(np.unique(rows.targets[train])) for train in train_indices) < 2:
        raise ProbingError(
            f"erasure=true does not edit a decoder's first token, but position={extractor.spec.position} selects that "
            f"token in {(~is_usable).sum():,} of {len(items):,} rows. Use another position, or add a prefix to "
            "dataset.template."
        )

    split_indices = np.repeat(np.arange(len(data.splits)), [len(split.test) for split in data.splits])
    prompt_ids = np.arange(len(rows)) if rows.sentence_indices is None else rows.sentence_indices
    indices_by_prompt = map_reduce(
        np.flatnonzero(is_usable[test_rows]).tolist(),
        lambda index: (split_indices[index], prompt_ids[test_rows[index]]),
    )
    max_row_count = config.erasure_rows or (_DEFAULT_WORD_COUNT if rows.by_word else _DEFAULT_ROW_COUNT)
    sample = _sample_prompts(list(indices_by_prompt.values()), max_row_count, config.seed)
    prompts = [
        _build_scored_prompt([items[row] for row in test_rows[indices]], loader.is_encoder) for indices in sample
    ]
    first_indices = np.array([indices[0] for indices in sample])
    return ErasurePlan(
        loader, train_indices, prompts, first_indices, split_indices[first_indices], sum(map(len, sample))
    )


def _sample_prompts(indices_by_prompt: list[list[int]], max_row_count: int, seed: int) -> list[list[int]]:
    """Return random entries of `indices_by_prompt` with at most `max_row_count` indices. The last may be truncated."""
    sample, remaining_count = [], max_row_count
    for prompt_index in np.random.default_rng([seed, *b"erasure"]).permutation(len(indices_by_prompt)):
        if not remaining_count:
            break
        sample.append(indices_by_prompt[prompt_index][:remaining_count])
        remaining_count -= len(sample[-1])
    return sample


def _build_scored_prompt(items: Sequence[ExtractionItem], is_masked_lm: bool) -> ScoredPrompt:
    """Choose the loss for a prompt in which the probed tokens of all `items` are edited."""
    ids = items[0].ids
    tokens = sorted({token for item in items for token in item.token_indices if is_masked_lm or token > 0})
    if is_masked_lm:
        return ScoredPrompt(ids, tokens, tokens, [ids[token] for token in tokens])
    if tokens[0] == len(ids) - 1:
        return ScoredPrompt(ids, tokens, tokens, None)
    # The last token is only a target, so it is omitted from the forward pass.
    edited_tokens = [token for token in tokens if token < len(ids) - 1]
    return ScoredPrompt(ids[:-1], edited_tokens, range(tokens[0], len(ids) - 1), ids[tokens[0] + 1 :])
