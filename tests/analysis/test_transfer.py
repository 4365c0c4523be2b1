"""Scores of a run's probes on the datasets in `transfer`."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import probing
from probing import ProbingError
from tests.helpers.tiny_models import GEOGRAPHY

DATA = GEOGRAPHY[:200]


def get_finding_kinds(result):
    return [finding["kind"] for finding in result.summary["findings"]]


def test_transfer_scores_match_scikit_learn_without_training_texts(llama):
    transfer_data = GEOGRAPHY[100:300].assign(label=["yes", "no", "no", "no"] * 50)
    transfer_data.assign(text=transfer_data.text.str.replace(".", "!")).to_csv("transfer.csv")
    result = probing.probe(llama, DATA.text, [1, 0, 0, 0] * 50, precision="fp32", transfer=["transfer.csv"])
    unseen = transfer_data[~transfer_data.text.isin(set(DATA.text) - set(result.predictions.text))]
    (transfer,) = result.summary["transfer"]
    assert (transfer["rows"], transfer["rows_left_out"]) == (len(unseen), 200 - len(unseen)) != (200, 0)
    tables = [result.predict(unseen.text.str.replace(".", "!"), layer) for layer in range(3)]
    targets = unseen.label == "yes"
    assert transfer["scores"] == pytest.approx([balanced_accuracy_score(targets, table.prediction) for table in tables])
    assert transfer["auc"]["scores"] == pytest.approx([roc_auc_score(targets, table.probability) for table in tables])


def test_transfer_rejects_unknown_classes(llama):
    DATA.assign(label=["cat", "dog"] * 100).to_csv("transfer.csv")
    with pytest.raises(ProbingError, match="'cat', 'dog'"):
        probing.probe(llama, DATA.text, DATA.label, transfer=["transfer.csv"])


@pytest.mark.parametrize("groups", [DATA.city, DATA.city.tolist()], ids=["column-name", "column-values"])
def test_transfer_excludes_training_groups(llama, groups):
    DATA.assign(text="Again: " + DATA.text, city=DATA.city.str.upper()).to_csv("reworded.csv")
    result = probing.probe(llama, DATA.text, DATA.label, groups, transfer=["reworded.csv"])
    assert result.summary["transfer"][0]["rows"] == result.summary["dataset"]["test_rows"]
    assert "transfer_ungrouped" not in get_finding_kinds(result)


@pytest.mark.slow
def test_transfer_preset_excludes_training_groups_despite_different_template(llama):
    texts = "Is it so? " + DATA.text
    result = probing.probe(llama, texts, DATA.label, DATA.city, transfer=["geography"])
    assert result.summary["transfer"][0]["rows_left_out"] == result.summary["dataset"]["train_rows"]


def test_transfer_reports_file_without_group_column(llama):
    GEOGRAPHY[200:300][["text", "label"]].to_csv("ungrouped.csv")
    assert "transfer_ungrouped" in get_finding_kinds(
        probing.probe(llama, DATA.text, DATA.label, DATA.city, transfer=["ungrouped.csv"])
    )


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_transfer_reports_inverted_probe(llama, task):
    labels, suffixes = np.arange(200) % 2, np.array([" in", " of"] * 100)
    transfer_data = GEOGRAPHY[200:400].assign(text=lambda table: table.text + suffixes)
    transfer_data.assign(label=labels).to_csv("same.csv")
    transfer_data.assign(label=1 - labels).to_csv("negated.csv")
    result = probing.probe(llama, DATA.text + suffixes, labels, task=task, transfer=["same.csv", "negated.csv"])
    (finding,) = [finding["text"] for finding in result.summary["findings"] if finding["kind"] == "inverted"]
    assert "negated" in finding
