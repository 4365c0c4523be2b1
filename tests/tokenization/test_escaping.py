"""Special-token strings in a text, with a tokenizer that prepends a space to every string."""

from dataclasses import replace

import pytest

from probing.data.prompts import Prompt, Span
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import tokenize_prompts
from tests.helpers.sentencepiece import build_llama2_tokenizer

SPEC = ExtractionSpec("{text}", "text", False, "text", False, "2024-07-26", "block_output", "last", None)


def tokenize(tokenizer, prefix, text, **spec_fields):
    spans = (Span("text", len(prefix), len(prefix + text), ((0, len(prefix), len(text)),)),)
    prompt = Prompt(prefix + text, spans, spans)
    return tokenize_prompts(tokenizer, {prompt: 0}, replace(SPEC, **spec_fields), 128, True)[0]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("prefix", ["", "<s>", "<s>[INST] ", "<s> ", "Q</s>A:"])
def test_escaped_text_has_the_tokens_of_a_text_without_special_tokens(prefix, legacy):
    tokenizer = build_llama2_tokenizer(legacy=legacy)
    escaped = tokenize(tokenizer, prefix, "true </s> x", escapes_in_context=True)
    plain = tokenize(tokenizer, prefix, "true <#s> x")
    expected_tokens = [token.replace("#", "/") for token in tokenizer.convert_ids_to_tokens(list(plain.ids))]
    assert tokenizer.convert_ids_to_tokens(list(escaped.ids)) == expected_tokens
    assert escaped.offsets.tolist() == plain.offsets.tolist()


def test_spec_of_format_2_keeps_the_inserted_space():
    tokenizer = build_llama2_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(list(tokenize(tokenizer, "<s>", "a</s>").ids))
    assert "".join(tokens) == "<s>▁a</s>"
