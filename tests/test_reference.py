"""Comparisons with stored reference results: SmolLM2-135M on Cities, and BERT on a treebank.

The Cities reference uses activations from the code of Jin et al. (github.com/Luckfort/CD) with this project's prompt,
and probes from scikit-learn in float64 at tolerance 1e-10. The BERT reference file describes its own method.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import probing

CITIES_REFERENCE = json.loads(Path(__file__).with_name("smollm135m_cities_paper.json").read_text())


@pytest.fixture
def train_on_cities(run_command, find_paper_data, download_model, shared_cache):
    """Return a function that runs SmolLM2-135M on Cities with one config override, and returns the `Result`."""
    download_model("HuggingFaceTB/SmolLM2-135M")

    def run_training(override):
        defaults = "model=smollm135m", "dataset=cities", "precision=fp32", f"data_dir={find_paper_data('cities.csv')}"
        directory = override.replace("=", "-")
        extra_sites = "also_read.sites=[block_output,mlp_input]"  # One extraction then serves both protocols.
        run_command("train", *defaults, override, extra_sites, f"hydra.run.dir={directory}")
        return probing.load(directory)

    return run_training


def test_paper_protocol_matches_reference(train_on_cities):
    result = train_on_cities("protocol=paper")
    assert result.summary["dataset"]["test_rows"] == CITIES_REFERENCE["test_rows"]
    assert np.abs(result.layers.accuracy - CITIES_REFERENCE["accuracy"]).max() * CITIES_REFERENCE["test_rows"] < 2.001
    np.testing.assert_allclose(result.layers.auc, CITIES_REFERENCE["auc"], atol=0.002, rtol=0)
    np.testing.assert_allclose(result.layers.objective, CITIES_REFERENCE["objective"], rtol=1e-4)


def test_default_protocol_is_stable_across_seeds(train_on_cities):
    results = [train_on_cities(f"seed={seed}") for seed in range(5)]
    assert all(result.layers.accuracy_high.min() >= 0.5 and result.layers.converged.all() for result in results)
    assert np.ptp([result.points.concept_depth.layer for result in results]) <= 1


def test_bert_part_of_speech_accuracy_matches_reference(find_paper_data, download_model):
    """Only layer 0 is compared, because all twelve layers take minutes."""
    reference = json.loads(Path(__file__).with_name("bert_cased_ewt_upos.json").read_text())
    blocks = (
        Path(find_paper_data("en_ewt-ud-dev.conllu"), "en_ewt-ud-dev.conllu").read_text("utf-8").strip().split("\n\n")
    )
    sentences = [[line.split("\t") for line in block.split("\n") if line.split("\t")[0].isdigit()] for block in blocks]
    words, tags = ([[word[column] for word in sentence] for sentence in sentences] for column in (1, 3))
    split = ["test" if index % 5 >= 3 else "train" for index in range(len(sentences))]
    options = {"C": 0.01, "precision": "fp32", "layers": [0], "search_folds": 2, "resamples": 100}
    result = probing.probe(download_model("google-bert/bert-base-cased"), words, tags, split=split, **options)
    assert result.summary["dataset"]["test_rows"] == reference["test_rows"]
    assert result.layers.accuracy[0] == pytest.approx(reference["accuracy"][0], abs=0.002)
    identity_accuracy = result.summary["baselines"]["word_identity"]
    assert identity_accuracy == pytest.approx(reference["commonest_label_of_the_word"], abs=0.005)
