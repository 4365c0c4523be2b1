"""The bag-of-words and length baselines, and the text that they receive."""

import numpy as np
import pandas as pd
import pytest

import probing
from probing.analysis.text_baselines import split_words
from probing.pipeline import extraction
from probing.pipeline.visible_texts import find_visible_texts
from tests.helpers import tiny_models
from tests.helpers.conversations import CHAT_TEMPLATE, make_conversation
from tests.helpers.synthetic import make_planted_activations

CITIES = tiny_models.GEOGRAPHY.city.drop_duplicates()[:80].tolist()
VERDICTS = np.random.default_rng(0).choice(["accepted", "rejected"], 80)
ROWS = pd.DataFrame({"city": CITIES, "verdict": VERDICTS})
TEMPLATE = "City: {city}. Verdict: {verdict}"


@pytest.fixture
def run_probe(monkeypatch):
    """Return a function that probes a tiny model, and returns the summary and the text baselines' input."""
    inputs = []
    monkeypatch.setattr(
        extraction, "find_visible_texts", lambda *args: inputs.append(find_visible_texts(*args)) or inputs[-1]
    )

    def run(texts, family="llama", **options):
        tokenizer = tiny_models.build_tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE
        model = tiny_models.build_model(family)
        return probing.probe(
            model, texts, VERDICTS, tokenizer=tokenizer, C=1, resamples=100, **options
        ).summary, inputs[-1]

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("यह किताब अच्छी है।", ["यह", "किताब", "अच्छी", "है", "।"]),
        ("நல்ல படம்", ["நல்ல", "படம்"]),
        ("cafe\u0301, it's 42", ["cafe\u0301", ",", "it", "'", "s", "42"]),
        ("很好ok", ["很", "好", "ok"]),
        ("ดีมาก ดี", ["ดีมา", "มาก", "ดี"]),
    ],
)
def test_split_words_keeps_combining_marks(text, expected):
    assert split_words(text) == expected


def test_bag_of_words_distinguishes_words_with_same_letters_and_marks():
    activations, labels = make_planted_activations(200, [1])
    texts = [f"{('किला', 'कालि')[label]} {row}" for row, label in enumerate(labels)]
    assert probing.fit_probes(activations, labels, texts=texts).summary["baselines"]["bag_of_words"] == 1


def test_decoder_baselines_exclude_later_field(run_probe):
    summary, visible = run_probe(ROWS, template=TEMPLATE, position="city_last")
    assert sorted(text.strip() for text in visible.texts) == sorted(CITIES)
    expected_counts = [len(tiny_models.build_tokenizer()(f"City: {text.strip()}").input_ids) for text in visible.texts]
    assert visible.token_counts.tolist() == expected_counts
    assert summary["baselines"]["bag_of_words"] < 0.75


@pytest.mark.parametrize(("family", "position"), [("bert", "city_last"), ("llama", "last")])
def test_baselines_include_fields_that_probed_token_attends_to(run_probe, family, position):
    summary, _ = run_probe(ROWS, family, template=TEMPLATE, position=position)
    assert summary["baselines"]["bag_of_words"] == 1


def test_baselines_exclude_tokens_after_negative_index(run_probe):
    _, visible = run_probe([f"{city} is in" for city in CITIES], position=-2)
    assert sorted(visible.texts) == sorted(f"{city} is" for city in CITIES)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_baselines_exclude_truncated_tokens(run_probe, family):
    texts = [f"{city}{' is' * 30} {verdict}" for city, verdict in zip(CITIES, VERDICTS)]
    _, visible = run_probe(texts, family, template="{text} Answer:", max_tokens=30)
    assert all(text.endswith(" is") for text in visible.texts) and set(visible.token_counts) == {30}


def test_baselines_exclude_later_messages(run_probe):
    _, visible = run_probe(list(map(make_conversation, CITIES, VERDICTS)), position="user_last")
    assert sorted(text.split("\n")[1] for text in visible.texts) == sorted(CITIES)


def fit_with_word_counts(activations, labels, word_counts, **options):
    texts = [f"{row}{' word' * count}" for row, count in enumerate(word_counts)]
    result = probing.fit_probes(activations, labels, texts=texts, C=1, resamples=200, **options)
    return result, [finding["kind"] for finding in result.summary["findings"]]


@pytest.mark.parametrize("split", ["holdout", "kfold"])
def test_length_baseline_detects_class_of_medium_lengths(split):
    activations, labels = make_planted_activations(400, [1])
    word_counts = np.where(labels, 20, 4 + 32 * (np.arange(400) % 2)) + np.arange(400) % 3
    result, kinds = fit_with_word_counts(activations, labels, word_counts, split=split)
    summary = result.summary
    assert summary["baselines"]["length"] == 1 and "length" in kinds
    assert summary["peak"]["lead_over_length"]["value"] == pytest.approx(summary["peak"]["value"] - 1)
    result.save("run")
    assert probing.load("run").summary == summary


def test_length_baseline_fits_regression_target():
    word_counts = np.random.default_rng(0).integers(1, 40, 300)
    result, kinds = fit_with_word_counts(
        make_planted_activations()[0], 3.0 * word_counts, word_counts, task="regression"
    )
    assert result.summary["baselines"]["length"] > 0.99 and "length" in kinds


@pytest.mark.parametrize("max_count", [1, 30])
@pytest.mark.parametrize("shift", [0, 1])
def test_no_length_finding_if_length_is_independent_of_label(shift, max_count):
    activations, labels = make_planted_activations(400, [shift])
    result, kinds = fit_with_word_counts(activations, labels, np.random.default_rng(1).integers(max_count, size=400))
    assert result.summary["baselines"]["length"] < 0.6 and "length" not in kinds
