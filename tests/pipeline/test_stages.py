"""Each stage of the pipeline runs once, receives the right inputs, and provides the right part of the run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import probing
from probing.data import preparation, transfer
from probing.extraction.extractor import ActivationExtractor
from probing.models.lm_head import get_answer_token_ids
from probing.probes import module as probe_module
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations

DATA, TRANSFER_DATA = tiny_models.GEOGRAPHY[:120], tiny_models.GEOGRAPHY[120:240]


@pytest.fixture
def record_calls(monkeypatch):
    """Return a function that patches a module's function and returns the list of its calls' arguments."""

    def patch_function(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
        return calls

    return patch_function


def test_pipeline_splits_and_loads_transfer_set_once_when_groups_merge(llama, record_calls):
    """Rows with the same city share an activation at `city_last`, so tokenization merges their groups."""
    TRANSFER_DATA.to_csv("other.csv")
    split_calls, load_calls = record_calls(preparation, "make_splits"), record_calls(transfer, "load_examples")
    options = {"template": "{city} is in {country}.", "position": "city_last", "C": 1, "resamples": 100}
    result = probing.probe(llama, DATA, DATA.label, transfer=["other.csv"], **options)
    assert len(split_calls) == len(load_calls) == 1
    assert result.summary["dataset"]["test_groups"] == DATA.city[result.predictions.row].nunique()
    assert not set(DATA.city[result.predictions.row]) & set(DATA.city.drop(result.predictions.row))


def test_kfold_takes_layer_and_c_from_last_fit_and_convergence_from_all_fits(monkeypatch):
    fits, fit_split = [], probe_module.fit_split

    def mark_first_fit_unconverged(*arguments):
        fits.append(fit_split(*arguments))
        return replace(fits[-1], converged=fits[-1].converged & (len(fits) > 1))

    monkeypatch.setattr(probe_module, "fit_split", mark_first_fit_unconverged)
    result = probing.fit_probes(*make_planted_activations(100, [0.3] * 12), split="kfold", folds=2)
    assert result.best_layer == fits[-1].search_loss.argmin() != fits[0].search_loss.argmin()
    assert result.layers.C.tolist() == fits[-1].C.tolist() != fits[0].C.tolist()
    assert not result.layers.converged.any()


@pytest.mark.slow
def test_noise_is_applied_to_rows_and_transfer_sets(llama):
    TRANSFER_DATA.to_csv("other.csv")

    def compute_auc_scores(**options):
        summary = probing.probe(llama, DATA.text, DATA.label, transfer=["other.csv"], **options).summary
        return [layer["auc"] for layer in summary["layers"]] + summary["transfer"][0]["auc"]["scores"]

    noisy_scores = compute_auc_scores(noise={"fraction": 1, "strings": ["zz"]})
    assert noisy_scores == compute_auc_scores(template="zz {text}") != compute_auc_scores()


def test_transfer_preset_uses_preset_template(llama, monkeypatch):
    templates, extract_activations = [], ActivationExtractor.extract_activations
    monkeypatch.setattr(
        ActivationExtractor,
        "extract_activations",
        lambda self, rows: templates.append(self.spec.template) or extract_activations(self, rows),
    )
    probing.probe(llama, DATA.text, DATA.label, template="So: {text}", transfer=["geography"], limit=100)
    assert templates == ["So: {text}", "Decide whether this statement is true or false. {text}"]


def test_transfer_bootstrap_resamples_whole_groups(llama):
    """Repeating each row four times does not narrow the confidence intervals."""
    TRANSFER_DATA.to_csv("unique.csv")
    TRANSFER_DATA.loc[TRANSFER_DATA.index.repeat(4)].to_csv("repeated.csv")
    result = probing.probe(llama, DATA.text, DATA.label, transfer=["unique.csv", "repeated.csv"])
    unique, repeated = result.summary["transfer"]
    np.testing.assert_allclose(repeated["intervals"], unique["intervals"], atol=0.02)


@torch.no_grad()
def test_zero_shot_accuracy_ignores_class_priors_and_cached_answers(llama):
    model, tokenizer, labels = tiny_models.build_model(), tiny_models.build_tokenizer(), np.arange(120) % 5 == 0
    for answers in (["#", "%"], ["&", "("]):
        options = {"question": "{text} So:", "classes": [True, False], "answers": answers, "precision": "fp32"}
        result = probing.probe(llama, DATA.text, labels, zero_shot=True, **options)
        yes, no = tokenizer.convert_tokens_to_ids(answers)
        questions = [tokenizer(f"{text} So:", return_tensors="pt") for text in result.predictions.text]
        next_token_logits = [model(**question).logits[0, -1] for question in questions]
        predictions = [bool(logits[yes] > logits[no]) for logits in next_token_logits]
        expected = balanced_accuracy_score(result.predictions.label, predictions)
        assert result.summary["baselines"]["zero_shot"] == pytest.approx(expected)


@pytest.mark.parametrize(("family", "config_overrides"), [("llama", {}), ("gemma2", {"final_logit_softcapping": 1.0})])
@torch.no_grad()
def test_zero_shot_auc_sums_probabilities_over_surface_forms(family, config_overrides):
    model, tokenizer = tiny_models.build_model(family, **config_overrides), tiny_models.build_tokenizer()
    options = {"question": "{text} So:", "answers": ["true", "false"], "tokenizer": tokenizer}
    result = probing.probe(model, DATA.text, DATA.label, zero_shot=True, **options)
    yes, no = get_answer_token_ids(tokenizer, options["answers"])
    assert len(yes) > 1
    questions = [tokenizer(f"{text} So:", return_tensors="pt") for text in result.predictions.text]
    distributions = [model(**question).logits[0, -1].softmax(0) for question in questions]
    scores = [probabilities[yes].sum() / probabilities[no].sum() for probabilities in distributions]
    expected = roc_auc_score(result.predictions.label, scores)
    assert result.summary["baselines"]["zero_shot_auc"] == pytest.approx(expected)


@pytest.mark.parametrize("option", ["kind", "metric"])
def test_unknown_probe_kind_or_metric_is_rejected_before_loading_weights(llama, loaded_model_names, option):
    with pytest.raises(probing.ProbingError, match=f"{option}=.?unknown"):
        probing.probe(llama, DATA.text, DATA.label, **{option: "unknown"})
    assert not loaded_model_names
