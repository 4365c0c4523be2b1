"""The input of the text baselines: the text that each row's probed token can attend to."""

from dataclasses import replace

import numpy as np

from probing.analysis.text_baselines import VisibleTexts
from probing.data.examples import LabelledExamples
from probing.data.prompts import Span
from probing.extraction.extractor import ActivationExtractor
from probing.tokenization.positions import Position
from probing.tokenization.tokens import TokenizedPrompt


def find_visible_texts(extractor: ActivationExtractor, examples: LabelledExamples) -> VisibleTexts | None:
    """Return the texts without truncated tokens and, in a decoder, without the tokens after the probed one.

    The result is None for word labels, which have no text baseline. No weights are loaded.
    """
    if examples.texts is None or examples.by_word:
        return None
    prompts, items = extractor.tokenize_examples(examples), extractor.build_items(examples, extractor.spec.position)
    # Extraction accepts a position before the text only after it has verified that the model is bidirectional.
    is_bidirectional = extractor.loader.is_encoder or Position.from_spec(extractor.spec).is_before_text(prompts, items)
    token_counts = [len(item.ids if is_bidirectional else item.trim_suffix().ids) for item in items]
    if examples.responses is None:
        return VisibleTexts(_get_prompt_texts(extractor, examples, token_counts), np.array(token_counts))
    prompt_counts = [min(count, prompt.response_start or count) for prompt, count in zip(prompts, token_counts)]
    prompt_texts = _get_prompt_texts(extractor, replace(examples, responses=None), prompt_counts)
    texts = [
        f"{text} {extractor.loader.tokenizer.decode(list(prompt.ids[start:end]))}".rstrip()
        for text, prompt, start, end in zip(prompt_texts, prompts, prompt_counts, token_counts)
    ]
    return VisibleTexts(np.array(texts, object), np.array(token_counts))


def _get_prompt_texts(
    extractor: ActivationExtractor, examples: LabelledExamples, token_counts: list[int]
) -> np.ndarray:
    """Return the text within the first `token_counts` tokens of each example's prompt."""
    assert examples.texts is not None
    prompts = extractor.tokenize_examples(examples)
    if all(count == len(prompt.ids) and not prompt.is_truncated for prompt, count in zip(prompts, token_counts)):
        return examples.texts

    if any(_lacks_offsets(prompt, count) for prompt, count in zip(prompts, token_counts)):
        # A negative token index is tokenized without offsets, unlike text_last.
        prompts = replace(extractor, spec=replace(extractor.spec, position="text_last")).tokenize_examples(examples)
    texts = [
        extractor.loader.tokenizer.decode(list(prompt.ids[:count]), skip_special_tokens=True)
        if _lacks_offsets(prompt, count)  # The tokenizer does not support offsets.
        else _get_visible_text(prompt, count, is_conversation=examples.conversations is not None)
        for prompt, count in zip(prompts, token_counts)
    ]
    return np.array(texts, object)


def _lacks_offsets(tokenized: TokenizedPrompt, token_count: int) -> bool:
    """Return True if the end of the first `token_count` tokens cannot be located in the prompt's string."""
    return tokenized.offsets is None and token_count < len(tokenized.ids)


def _get_visible_text(tokenized: TokenizedPrompt, token_count: int, is_conversation: bool) -> str:
    """Return the characters of the prompt's fields that are within its first `token_count` tokens."""
    characters = list(tokenized.prompt.string)
    if tokenized.offsets is not None:
        del characters[tokenized.offsets[:token_count, 1].max() :]
    if tokenized.truncated_offsets is not None:
        for start, end in tokenized.truncated_offsets.tolist():
            characters[start:end] = [""] * len(characters[start:end])
    # The message spans of a conversation omit its roles and tool calls.
    spans = [Span("text", 0, len(characters))] if is_conversation else tokenized.prompt.spans
    return " ".join("".join(characters[span.start : span.end]) for span in spans)
