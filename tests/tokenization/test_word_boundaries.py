"""Tests for spans that cut words, and for word-boundary tokens at the start of a part."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import probing
from probing.config.presets import build_config
from probing.data.parsing.spans import find_partial_word_spans
from probing.data.parsing.texts import parse_examples
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import tokenize_prompts
from tests.helpers import tiny_models
from tests.runs.stored_runs import get_run_directory


def build_character_tokenizer(pre_tokenizer, decoder):
    """Return a tokenizer without merges, so each word starts with a bare word-boundary token."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate("▁Ġabc")}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def select_tokens(tokenizer, cell, position, **spec_fields):
    table = pd.DataFrame({"text": [cell]}, pd.MultiIndex.from_tuples([("rows", 1)]))
    examples = parse_examples(table, ["text"], "text", None, by_word=None)
    spec = replace(ExtractionSpec.from_config(build_config({"position": position}), examples, True), **spec_fields)
    prompt = examples.render_prompts("{text}", "text")[0]
    prompts = tokenize_prompts(tokenizer, {prompt: ("rows", 1)}, spec, 99, with_offsets=True) * len(examples)
    items = Position.from_spec(spec).build_items(examples, prompts)
    return [tokenizer.convert_ids_to_tokens(item.ids[item.token_indices[0]]) for item in items]


@pytest.mark.parametrize(
    ("pre_tokenizer", "decoder", "boundary"),
    [
        (
            pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
            decoders.Metaspace(),
            "▁",
        ),
        (pre_tokenizers.Metaspace(), decoders.Metaspace(), "▁"),
        (pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel(), "Ġ"),
    ],
)
def test_first_position_skips_word_boundary_token(pre_tokenizer, decoder, boundary):
    tokenizer = build_character_tokenizer(pre_tokenizer, decoder)
    assert select_tokens(tokenizer, ["ab", "ca", "b"], "first") == ["a", "c", "b"]
    assert select_tokens(tokenizer, "ab ca", "text_first") == ["a"]
    assert select_tokens(tokenizer, ["ab"], "first", skips_boundary_tokens=False) == [boundary]


def test_letter_that_resembles_boundary_token_is_selected():
    """Byte-level tokenizers write a space as Ġ, but in other tokenizers it is a Maltese letter."""
    tokenizer = build_character_tokenizer(pre_tokenizers.Metaspace(), decoders.Metaspace())
    assert select_tokens(tokenizer, ["Ġa", "▁"], "first") == ["Ġ", "▁"]


def test_format_2_probes_keep_their_word_extraction():
    result = probing.load(shutil.copytree(get_run_directory("words"), "run"))
    assert (result.card["word_spacing"], result.card["skips_boundary_tokens"]) == ("spaces", False)
    assert result.summary["config"]["dataset"]["word_spacing"] == "spaces"


@pytest.mark.parametrize(
    ("text", "span", "expected"),
    [
        ("in Oslo.", (3, 7), False),
        ("in Oslo.", (0, 8), False),
        ("in Oslo.", (3, 6), True),
        ("in Oslo.", (4, 8), True),
        ("Oslo's", (0, 4), False),
        ("दिल्ली में", (0, 5), True),
        ("我在北京住", (2, 4), False),
        ("서울에서", (0, 2), False),
    ],
)
def test_partial_word_spans(text, span, expected):
    assert find_partial_word_spans(pd.Series([text]), np.array([span])).tolist() == [expected]


def test_inclusive_end_offsets_are_reported_in_training_and_evaluation(llama):
    rows = tiny_models.GEOGRAPHY[:80]
    starts = np.array([text.rindex(country) for text, country in zip(rows.text, rows.country)])
    valid_rows = rows.assign(start=starts, end=starts + rows.country.str.len())
    inclusive_rows = valid_rows.assign(end=valid_rows.end - 1)
    for table, expected_count in ((inclusive_rows, 1), (valid_rows, 0)):
        result = probing.probe(llama, table[:60], table.label[:60], span=["start", "end"], C=1, layers=[0])
        scores = result.evaluate(table[60:], table.label[60:], model=llama)
        for findings in (result.summary["findings"], scores.attrs["findings"]):
            assert [finding["kind"] for finding in findings].count("partial_words") == expected_count
