"""Application of stored probes to every token of new prompts."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probing.analysis.token_scores import TokenRecord, TokenScores, iter_response_records, iter_token_records
from probing.data.examples import Examples
from probing.data.prompts import strip_whitespace
from probing.generation.sequences import DecodingRules
from probing.inference.runner import ProbeRunner
from probing.probes.decoding import LabelDecoder
from probing.probes.pooled import PooledProbe
from probing.runs.exported import compute_default_threshold
from probing.runtime.errors import ProbingError
from probing.tokenization.items import ExtractionItem
from probing.tokenization.positions import Position
from probing.tokenization.tokens import TokenizedPrompt


def score_tokens(runner: ProbeRunner, examples: Examples, layers: list[int]) -> TokenScores:
    """Apply the probes of `layers` to every token of each prompt, regardless of the position they were trained at.

    If the run generates responses, each prompt is followed by its response, once per sample.
    """
    if examples.sentence_indices is not None:  # Keep one example per sentence instead of one per word.
        _, first_word_indices = np.unique(examples.sentence_indices, return_index=True)
        examples = Examples(fields=examples.fields.iloc[first_word_indices])
    examples = runner.add_responses(examples)
    extractor, probes = runner.create_extractor(examples, layers), runner.run.probes
    # With this position, tokenization records character offsets.
    extractor = replace(extractor, spec=replace(extractor.spec, position="text_mean", by_word=False))
    tokenized_prompts = extractor.tokenize_examples(examples)

    is_stripped = extractor.spec.strip and examples.conversations is None
    generation, tokenizer = extractor.spec.generation, runner.loader.tokenizer
    rules = DecodingRules(generation, tokenizer, runner.loader.eos_token_ids) if generation else None
    prompts, records = [tokenized.prompt.string for tokenized in tokenized_prompts], list[TokenRecord]()
    for row, (tokenized, fields) in enumerate(zip(tokenized_prompts, examples.fields.to_dict("records"))):
        strip_offsets = {name: text.find(strip_whitespace(text)) for name, text in fields.items() if is_stripped}
        records += iter_token_records(row, tokenized, strip_offsets, tokenizer.convert_ids_to_tokens)
        if rules and tokenized.response_start:
            previous_id, *ids = tokenized.ids[tokenized.response_start - 1 :]
            prefix_texts = [rules.decode_continuation(previous_id, ids[: index + 1]) for index in range(len(ids))]
            records += iter_response_records(row, len(prompts[row]), prefix_texts, tokenizer.convert_ids_to_tokens(ids))
            prompts[row] += prefix_texts[-1]
    sample_count = generation.sample_count if generation else 1
    probe, probed_indices = probes.select_layers(layers), _find_probed_indices(runner, examples, tokenized_prompts)
    if not (isinstance(probe, PooledProbe) and runner.run.spec.has_sequence_score):
        logits = extractor.extract_all_tokens(examples, probe)
        return TokenScores(
            prompts, records, layers, logits, probes.decoder, probed_indices=probed_indices, sample_count=sample_count
        )
    items = extractor.build_items(examples, runner.run.spec.position)
    scores = extractor.extract_all_tokens(examples, probe.compute_scores)
    pooled = _pool_prompts(probe, scores, items, probes.decoder)
    logits, threshold = probe.to_logits(scores), compute_default_threshold(runner.run)
    return TokenScores(
        prompts, records, layers, logits, probes.decoder, *pooled, probed_indices, threshold, sample_count
    )


def _find_probed_indices(
    runner: ProbeRunner, examples: Examples, tokenized_prompts: list[TokenizedPrompt]
) -> frozenset[int]:
    """Return the indices of the tokens at the run's position, in the concatenation of `tokenized_prompts`."""
    position = Position.from_spec(runner.run.spec, is_decoder=not runner.loader.is_encoder)
    if position.uses_row_span:  # Whole texts are scored, so no word or span is given.
        return frozenset()
    indices, offset = set[int](), 0
    for row, tokenized in enumerate(tokenized_prompts):
        with suppress(ProbingError):  # A prompt's tokens are scored even if it has none at the position.
            (item,) = position.build_items(examples.select_rows(np.array([row])), [tokenized])
            indices.update(offset + index for index in item.token_indices)
        offset += len(tokenized.ids)
    return frozenset(indices)


def _pool_prompts(
    probe: PooledProbe, scores: Tensor, items: list[ExtractionItem], decoder: LabelDecoder
) -> tuple[Tensor, Tensor]:
    """Return `TokenScores.sequence_logits` and `TokenScores.contributions` for `scores` [layers, tokens, scores]."""
    all_logits, all_contributions = [], []
    for item, prompt_scores in zip(items, scores[:, None].split([len(item.ids) for item in items], 2)):
        mask = torch.zeros(1, len(item.ids), dtype=torch.bool)
        mask[0, list(item.token_indices)] = True
        logits = probe.pool_scores(prompt_scores, mask)
        outputs = (logits - decoder.thresholds).argmax(-1, keepdim=True)  # [layers, 1, 1]
        all_logits.append(logits)
        all_contributions.append(probe.compute_contributions(prompt_scores, mask)[:, 0].take_along_dim(outputs, -1))
    return torch.cat(all_logits, 1), torch.cat(all_contributions, 1)[..., 0]
