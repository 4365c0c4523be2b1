"""The conditions under which a run reports each kind of finding."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import probing
from probing.analysis.diagnostics.findings import check_data_quality
from probing.data.preparation import PreparedData
from probing.data.splitting.splits import Split
from probing.probes import module as probe_module
from probing.probes.cross_validation import fit_split
from probing.probes.optim import solver
from tests.helpers.datasets import load_dataset, write_file
from tests.helpers.synthetic import make_planted_activations

ACTIVATIONS, LABELS = make_planted_activations(400, (0, 0, 1.2, 1.2))
TEXTS = [f"text {row}" for row in range(400)]


def get_findings(result):
    """Return the text of each finding, keyed by kind."""
    return {finding["kind"]: finding["text"] for finding in result.summary["findings"]}


def compute_finding_kinds(activations=ACTIVATIONS, labels=LABELS, groups=None, **options):
    result = probing.fit_probes(activations, labels, groups, **options)
    return [finding["kind"] for finding in result.summary["findings"]]


def test_valid_run_has_no_findings():
    assert compute_finding_kinds(texts=TEXTS) == []


def test_no_signal_when_accuracy_equals_majority_rate():
    result = probing.fit_probes(ACTIVATIONS, np.arange(400) % 4 > 0, metric="accuracy")
    assert result.summary["baselines"]["majority"] == 0.75
    assert result.layers.balanced_accuracy.max() < 0.56
    assert result.points.concept_depth is None
    text = get_findings(result)["no_signal"]
    assert "0.750" in text and text in repr(result)


@pytest.mark.parametrize("class_phrases", [("bad film", "good film"), ("这部电影很差", "这部电影很好")])
def test_bag_of_words_finding_when_words_predict_label(class_phrases):
    texts = [f"{class_phrases[label]}{row}" for row, label in enumerate(LABELS)]
    result = probing.fit_probes(ACTIVATIONS, LABELS, texts=texts)
    assert result.summary["baselines"]["bag_of_words"] == 1
    assert [finding["kind"] for finding in result.summary["findings"]] == ["bag_of_words"]


def test_conflicting_labels_finding_for_normalized_duplicates():
    texts = list(TEXTS)
    texts[LABELS.argmax()], texts[LABELS.argmin()] = "The same", " the  SAME"
    assert compute_finding_kinds(texts=texts) == ["conflicting_labels"]


def test_near_duplicate_finding_reports_fraction_and_remaining_peak():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(5000, size=20)) for _ in range(400)]
    texts[300:] = [f"{text} indeed" for text in texts[:100]]
    result = probing.fit_probes(ACTIVATIONS, LABELS, texts=texts, split=["train"] * 200 + ["test"] * 200)
    remaining_rows = result.predictions.query("row < 300")
    expected = (remaining_rows.prediction == remaining_rows.label).mean()
    assert result.summary["near_copies"]["share"] == 0.5
    assert result.summary["near_copies"]["peak_without"]["value"] == pytest.approx(expected)
    text = get_findings(result)["near_copies"]
    assert "50%" in text and f"{expected:.3f}" in text


def test_unlabelled_finding_counts_skipped_rows():
    result = probing.fit_probes(ACTIVATIONS, [None, np.nan, *LABELS[2:]], skip_unlabelled=True)
    assert "2 rows" in get_findings(result)["unlabelled"]
    assert result.predictions.label.tolist() == LABELS[result.predictions.row].tolist()


def test_shared_across_split_finding_for_user_split_that_divides_groups():
    assert compute_finding_kinds(groups=np.arange(400) // 2, split=["train", "test"] * 200) == ["shared_across_split"]


def test_overlap_findings_count_all_folds():
    lines = [f"{text},{label},{row // 2}\n" for row, (text, label) in enumerate(zip(TEXTS, LABELS))]
    rows = load_dataset(write_file("text,label,topic\n" + "".join(lines)), group="topic")
    folds = [np.flatnonzero(rows.source_indices % 4 == fold) for fold in range(4)] + [np.empty(0, int)]
    splits = [Split(np.setdiff1d(np.arange(400), test), test, np.empty(0), np.empty(0)) for test in folds]
    data = PreparedData(rows, splits, [], activation_ids=np.minimum(399 - rows.source_indices, 390))
    texts = {finding.kind: finding.text for finding in check_data_quality(data, None, None, 0)}
    assert "400 of 400 test rows" in texts["shared_across_split"]
    assert "10 of 400 test rows" in texts["shared_vectors"]


def test_c_at_edge_finding_covers_every_fold(monkeypatch):
    def fit_with_lowest_C_in_first_fold(*arguments):
        fits.append(fit_split(*arguments))
        return replace(fits[-1], C=torch.full_like(fits[-1].C, 0.01 if len(fits) == 1 else 0.1))

    fits = []
    monkeypatch.setattr(probe_module, "fit_split", fit_with_lowest_C_in_first_fold)
    result = probing.fit_probes(ACTIVATIONS[2:], LABELS, C=[0.01, 0.1, 1], split="kfold", resamples=100)
    assert "(C = 0.01) in at least one fit" in get_findings(result)["c_at_edge"]


def test_few_test_rows_finding_for_small_dataset():
    assert "few_test_rows" in compute_finding_kinds(ACTIVATIONS[:, :40], LABELS[:40])


def test_c_at_edge_finding_lists_only_layers_above_chance():
    (finding,) = probing.fit_probes(ACTIVATIONS, LABELS, C=[1e-4, 1e-3]).summary["findings"]
    assert finding["kind"] == "c_at_edge"
    for expected in ("layers 2, 3", "C = 0.001", "larger", "probe.C"):
        assert expected in finding["text"]


def test_not_converged_finding_when_solver_reaches_step_limit(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(solver, "_FLOAT64_MAX_ITERATIONS", 1)
    assert "not_converged" in compute_finding_kinds()
