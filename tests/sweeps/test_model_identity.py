"""Tests that sweeps and pages attribute each result to the model that produced it."""

import re
from pathlib import Path

import pytest

import probing
from tests.helpers import tiny_models

ROWS = tiny_models.GEOGRAPHY[:100]


@pytest.mark.parametrize("key", ["revision", "adapter_revision"])
def test_revision_of_local_directory_is_rejected_before_loading(llama, loaded_model_names, key):
    with pytest.raises(probing.ProbingError, match=rf"model\.{key}=step512.*local directory"):
        probing.probe(llama, ROWS.text, ROWS.label, adapter=str(llama), **{key: "step512"})
    assert not loaded_model_names


def test_compare_contrasts_plain_and_ablated_runs():
    model, labels = tiny_models.build_model(), ROWS.text.str.len() > 35
    options = {"tokenizer": tiny_models.build_tokenizer(), "C": 1}
    plain = probing.probe(model, ROWS.text, labels, **options)
    with plain.ablate(model, layer=0):
        ablated = probing.probe(model, ROWS.text, labels, **options)
    contrast = probing.compare([plain, ablated]).contrasts.iloc[0]
    assert "has_hooks=False" in contrast.baseline and "has_hooks=True" in contrast.variant
    assert contrast.difference == pytest.approx(ablated._run.peak.value - plain._run.peak.value)


def test_token_page_names_the_scored_model(llama, run_command):
    probing.probe(llama, ROWS.text, ROWS.label, C=1).save("run")
    ROWS[:2].to_csv("new.csv", index=False)
    other_model = tiny_models.save_model(Path("finetuned"), seed=1, max_position_embeddings=512)
    run_command("apply", "run", "new.csv", "--tokens", "-o", "same.html", "--other-weights")
    run_command("apply", "run", "new.csv", "--tokens", "-o", "other.html", "--other-weights", "--model", other_model)
    same_page, other_page = Path("same.html").read_text(), Path("other.html").read_text()
    assert "Token scores: llama" in same_page and "which differs" not in same_page
    assert re.search(r"Token scores: \S*finetuned on", other_page) and f"trained on, {llama}" in other_page
