"""LEACE, with the concept-erasure package and scikit-learn as references."""

import pytest
import torch
from sklearn.covariance import ledoit_wolf_shrinkage
from torch.nn.functional import one_hot

from probing.probes.leace import Eraser, fit_eraser, fit_erasers
from tests.helpers.reference_leace import LeaceEraser


def make_data(row_count, feature_count, class_count=3, dtype=torch.float64):
    """Return correlated activations [2 layers, rows, features] whose mean depends on the label, and the labels."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(row_count) % class_count
    noise, mixing, class_means = (
        torch.randn(2, count, feature_count, generator=generator, dtype=torch.float64)
        for count in (row_count, feature_count, class_count)
    )
    mixing *= torch.arange(1, feature_count + 1)[:, None] ** -0.5
    return (noise @ mixing + class_means[:, labels] + 5).to(dtype), labels


def compute_mean_gap(activations, labels):
    means = torch.stack([activations[:, labels == label].double().mean(1) for label in labels.unique()])
    return (means - means[0]).abs().max()


@pytest.mark.parametrize("kind", ["binary", "multiclass", "numeric", "mixed"])
def test_eraser_equals_the_concept_erasure_package(kind):
    activations, labels = make_data(300, 20, 2 if kind == "binary" else 4)
    numbers = activations[0, :, :1].sin() + labels[:, None]
    concept = {"numeric": numbers, "mixed": torch.cat([numbers, one_hot(labels)], 1)}.get(kind, one_hot(labels))
    erased = fit_eraser(activations, concept, torch.arange(200), shrinkage=0)(activations)
    for layer_activations, actual in zip(activations, erased):
        reference = LeaceEraser.fit(
            layer_activations[:200], concept[:200], shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
        )
        torch.testing.assert_close(actual, reference(layer_activations), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shrinkage", [None, 0])
@pytest.mark.parametrize("row_count, feature_count", [(5000, 16), (64, 63), (64, 64), (30, 200)])
def test_training_classes_have_equal_means_in_float32(row_count, feature_count, shrinkage):
    activations, labels = make_data(row_count, feature_count, dtype=torch.float32)
    activations[..., 0] = 7  # A constant feature and a duplicated one make the covariance singular.
    activations[..., 1] = activations[..., 2]
    eraser = fit_eraser(activations, one_hot(labels), torch.arange(row_count), shrinkage)
    assert eraser.basis.shape == eraser.dual_basis.shape == (2, 2, feature_count)
    assert compute_mean_gap(activations, labels) > 1
    assert compute_mean_gap(eraser(activations), labels) < 1e-4


@pytest.mark.parametrize("row_count", [30, 200])
def test_default_shrinkage_is_the_ledoit_wolf_estimate(row_count):
    activations, labels = make_data(row_count, 50)
    rows = activations[0]
    shrinkage = ledoit_wolf_shrinkage(((rows - rows.mean(0)) / rows.std(0, correction=0)).numpy())
    actual, expected = (
        fit_eraser(activations[:1], one_hot(labels), torch.arange(row_count), value) for value in (None, shrinkage)
    )
    torch.testing.assert_close(actual.dual_basis, expected.dual_basis)


def test_edits_of_new_rows_stay_small_with_as_many_features_as_rows():
    activations, _ = make_data(400, 100)
    concept = torch.randn(400, 1, generator=torch.Generator().manual_seed(1))

    def compute_edit_ratio(shrinkage):
        update = fit_eraser(activations, concept, torch.arange(101), shrinkage).compute_update(activations)
        return update[:, 101:].square().mean() / update[:, :101].square().mean()

    assert compute_edit_ratio(None) < 3
    assert compute_edit_ratio(0) > 30


def test_other_rows_are_not_read():
    activations, labels = make_data(60, 8)
    concept, train_indices = one_hot(labels).double(), torch.arange(0, 60, 2)
    expected = fit_eraser(activations, concept, train_indices)
    activations[:, 1::2], concept[1::2] = torch.nan, torch.nan
    torch.testing.assert_close(vars(fit_eraser(activations, concept, train_indices)), vars(expected))


def test_erasure_does_not_depend_on_the_units_of_the_concept():
    activations, labels = make_data(60, 8)
    concept = torch.stack([labels.double(), activations[0, :, 0].cos()], 1)
    rescaled = torch.cat([concept * torch.tensor([1e-9, 1e9]), concept[:, :1] + 1e3, torch.full((60, 1), 0.1)], 1)
    expected, actual = fit_erasers(activations, [concept, rescaled], torch.arange(60))
    assert actual.basis.shape[1] == 2
    torch.testing.assert_close(actual(activations), expected(activations))


def test_constant_inputs_give_the_identity():
    activations, labels = make_data(30, 8)
    assert torch.equal(fit_eraser(activations, torch.ones(30, 2), torch.arange(30))(activations), activations)
    eraser = fit_eraser(torch.ones(2, 30, 8), one_hot(labels), torch.arange(30))
    assert torch.equal(eraser(activations), activations)


def test_layers_are_independent():
    activations, labels = make_data(60, 8, dtype=torch.bfloat16)
    eraser = fit_eraser(activations, one_hot(labels), torch.arange(60))
    chunks = [fit_eraser(layer[None], one_hot(labels), torch.arange(60)) for layer in activations.flip(0)]
    torch.testing.assert_close(vars(Eraser.concatenate_layers(chunks)), vars(eraser.select_layers([1, 0])))
    assert eraser(activations).dtype == torch.float32
