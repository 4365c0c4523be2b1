"""Probe predictions for every token of a set of prompts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from probing.probes.decoding import LabelDecoder
from probing.tokenization.sequences import get_common_prefix_length
from probing.tokenization.tokens import TokenizedPrompt


class TokenRecord(NamedTuple):
    """The text and location of one token. The first five field names are columns of the output table."""

    row: int  # An index into `TokenScores.prompts`.
    token: str  # The token's text, or its vocabulary entry if the tokenizer inserted it.
    part: str  # The field, message role or "response" that contains the token. It is empty for template tokens.
    start: int  # `start` and `end` are character offsets in the text of `part`. They are equal for template tokens.
    end: int
    prompt_start: int  # `prompt_start` and `prompt_end` are character offsets in the rendered prompt.
    prompt_end: int


@dataclass(frozen=True)
class TokenScores:
    """The probes' logits for every token of `prompts`."""

    prompts: list[str]  # Each one ends with its response, if the run generates responses.
    tokens: list[TokenRecord]  # Concatenated in prompt order.
    layers: list[int]
    logits: Tensor  # [layers, tokens, outputs]
    decoder: LabelDecoder
    # Both are None unless the probes are token-pooled.
    sequence_logits: Tensor | None = None  # [layers, prompts, outputs]
    # [layers, tokens]: each token's weight in its prompt's logit, for the predicted class if there are more than two.
    # The weights of a prompt sum to 1, and are 0 for tokens that are not pooled.
    contributions: Tensor | None = None
    probed_indices: frozenset[int] = frozenset()  # The entries of `tokens` that the run's position selects.
    sequence_threshold: float | None = None  # The logit above which an exported probe predicts the positive class.
    sample_count: int = 1  # The number of adjacent `prompts` that are samples for the same input row.

    def to_table(self) -> pd.DataFrame:
        """Return a table with one row per layer and token, ordered by layer."""
        token_table = pd.DataFrame(self.tokens)[["row", "token", "part", "start", "end"]]
        layer_tables = [
            token_table.assign(layer=layer).join(self.decoder.to_table(layer_logits))
            for layer, layer_logits in zip(self.layers, self.logits)
        ]
        if self.sequence_logits is not None and self.contributions is not None:
            for table, logits, contributions in zip(layer_tables, self.sequence_logits, self.contributions):
                table["contribution"] = contributions.numpy()
                sequences = self.decoder.to_table(logits).filter(["prediction", "probability"])
                if self.sequence_threshold is not None:
                    class_indices = (logits[:, 0] > self.sequence_threshold).long().numpy()
                    sequences = sequences.assign(prediction=np.array(self.decoder.classes)[class_indices])
                for name, column in sequences.items():
                    table[f"sequence_{name}"] = column.to_numpy()[table["row"]]
        table = pd.concat(layer_tables, ignore_index=True)
        if self.sample_count > 1:
            table.insert(1, "sample", table["row"] % self.sample_count)
            table["row"] //= self.sample_count
        return table


def iter_token_records(
    row: int, tokenized: TokenizedPrompt, stripped_prefix_lengths: Mapping[str, int], id_to_token: Callable[[int], str]
) -> Iterator[TokenRecord]:
    """Yield a record for each token of `tokenized` that precedes its response.

    Args:
        row: The index of the example that the prompt was rendered from.
        tokenized: The prompt, with character offsets.
        stripped_prefix_lengths: The number of characters that were stripped from the start of each field.
        id_to_token: Returns the vocabulary entry of a token ID, for tokens that cover no characters.
    """
    call_spans = [span for span in tokenized.prompt.message_spans if span.field == "tool_calls"]
    spans = [*tokenized.prompt.spans, *call_spans]
    token_spans = {index: span for span in spans[::-1] for index in tokenized.find_overlapping_tokens([span])}
    assert tokenized.offsets is not None
    end = 0
    for index, (prompt_start, prompt_end) in enumerate(tokenized.offsets[: tokenized.response_start].tolist()):
        span, start = token_spans.get(index), end
        if span:
            prefix_length = stripped_prefix_lengths.get(span.field, 0)
            start, end = (prefix_length + span.to_field_offset(offset) for offset in (prompt_start, prompt_end))
        token = tokenized.prompt.string[prompt_start:prompt_end] or id_to_token(tokenized.ids[index])
        yield TokenRecord(row, token, span.field if span else "", start, end, prompt_start, prompt_end)


def iter_response_records(
    row: int, prompt_length: int, prefix_texts: Sequence[str], vocabulary_entries: Sequence[str]
) -> Iterator[TokenRecord]:
    """Yield a record for each generated token. Generated token IDs have no offsets, so these come from decoding.

    Args:
        row: The index of the example that the response belongs to.
        prompt_length: The number of characters before the response.
        prefix_texts: For each token, the decoded response up to and including that token.
        vocabulary_entries: For each token, its text if it covers no characters.
    """
    text, start = prefix_texts[-1], 0
    for prefix_text, entry in zip(prefix_texts, vocabulary_entries):
        complete_length = max(start, get_common_prefix_length(prefix_text, text))
        # A prefix that ends inside a multibyte character ends with U+FFFD. Its last token covers that whole character.
        end = min(complete_length + (len(prefix_text) > complete_length), len(text))
        yield TokenRecord(
            row, text[start:end] or entry, "response", start, end, prompt_length + start, prompt_length + end
        )
        start = complete_length
