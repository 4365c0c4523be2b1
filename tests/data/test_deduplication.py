"""Duplicates and whitespace must not leak labels into the test set."""

import itertools

import numpy as np
import pandas as pd
import pytest

import probing
from probing import ProbingError
from probing.data.splitting.keys import compute_data_keys
from tests.helpers.tiny_models import GEOGRAPHY

DATA = GEOGRAPHY[:240]
RANDOM_LABELS = np.random.default_rng(0).integers(2, size=len(DATA))


@pytest.mark.parametrize(
    "texts",
    [
        [
            "Don't e-mail me, please.",
            "dont email me please",
            "“Don't e-mail me\N{EM DASH}please!!!”",
            "(Don't e-mail me) please?",
        ],
        ["Hi", "Hi!!!", '"hi"'],
        ["你好世界", "你好。世界。"],
        ["12+5=17", "12+5=17."],
    ],
)
def test_copy_key_ignores_punctuation(texts):
    assert len(set(compute_data_keys(texts, None, join_copies=True)["copy"])) == 1


@pytest.mark.parametrize(
    "texts",
    [
        ["(())", "()()", "(()", "...", "!"],
        ["12 - 5", "12 * 5", "12 / 5", "1.25", "125"],
        ["What is the value of 12 - 5?", "What is the value of 12 * 5?", "What is the value of 125?"],
        ["The temperature is -2", "The temperature is 2"],
        ["I loved it 😀", "I loved it 😡"],
        [
            "Is this sequence of brackets balanced? " + "".join(brackets)
            for brackets in itertools.product("()", repeat=6)
        ],
    ],
)
def test_copy_key_preserves_meaningful_symbols(texts):
    assert len(set(compute_data_keys(texts, None, join_copies=True)["copy"])) == len(texts)


def test_texts_equal_after_truncation_share_group_regardless_of_noise(llama):
    texts = [f"{city} {city} {city} {city} is on page {page}" for city in DATA.city[::8] for page in range(4)]
    labels, test_rows = np.arange(len(texts)) // 4 % 2, []
    for noise in ("none", "paper"):
        test_rows.append(probing.probe(llama, texts, labels, max_tokens=9, noise=noise).predictions.row)
        assert (test_rows[-1] // 4).value_counts().eq(4).all()
    assert test_rows[0].equals(test_rows[1])
    activations = probing.extract(llama, texts, max_tokens=9)
    assert (probing.fit_probes(activations, labels, texts=texts).predictions.row // 4).value_counts().eq(4).all()
    unmerged = probing.probe(llama, texts, labels, max_tokens=9, join_copies=False)
    assert not (unmerged.predictions.row // 4).value_counts().eq(4).all()


def test_split_error_reports_groups_merged_by_duplicates(llama):
    texts = DATA.text.where(np.arange(240) % 4 > 0, "No comment.")
    with pytest.raises(ProbingError, match=r"60 groups into 1\b"):
        probing.probe(llama, texts, DATA.label, np.arange(240) // 4)
    with pytest.raises(ProbingError, match=r"max_tokens.* 240 rows into 1\b"):
        probing.probe(llama, DATA.text, DATA.label, max_tokens=3)


@pytest.mark.parametrize("padding", ["{} ", " {}", "{}\n", "{}\xa0", "{}\u200b"])
@pytest.mark.exhaustive
def test_outer_whitespace_in_one_class_does_not_change_results(llama, padding):
    texts = [padding.format(text) if label else text for text, label in zip(DATA.text, RANDOM_LABELS)]
    result = probing.probe(llama, texts, RANDOM_LABELS)
    pd.testing.assert_frame_equal(result.layers, probing.probe(llama, DATA.text, RANDOM_LABELS).layers)
    loaded = probing.load(result.save("run"))
    pd.testing.assert_frame_equal(loaded.predict([padding.format("Oslo.")]), loaded.predict(["Oslo."]))


def test_intentional_whitespace_is_preserved(llama):
    texts = [text + " " * label for text, label in zip(DATA.text, RANDOM_LABELS)]
    assert probing.probe(llama, texts, RANDOM_LABELS, strip=False).summary["peak"]["value"] > 0.9
    uniform_result = probing.probe(llama, DATA.text + "\n", DATA.label)
    assert not uniform_result.card["strip"] and uniform_result.predictions.text.str.endswith("\n").all()
    assert not uniform_result.predict(["Oslo.\n"]).equals(uniform_result.predict(["Oslo."]))
    assert not probing.extract(llama, ["Oslo. "]).equal(probing.extract(llama, ["Oslo."]))
