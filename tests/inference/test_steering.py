"""Directions, steering and ablation, compared with ordinary hooks. Includes known bugs of other steering tools."""

import numpy as np
import pytest
import torch

import probing
from benchmarks import steering
from probing import ProbingError
from tests.helpers import tiny_models
from tests.helpers.fitted_probes import EXAMPLES, SPLIT, TOKENIZER, count_hooks, fit_tiny_probes
from tests.helpers.paths import ROOT

INPUT_IDS = TOKENIZER("The city of Oslo is in", return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def model():
    return tiny_models.build_model().requires_grad_(False)


@pytest.fixture(scope="module")
def result(model):
    return fit_tiny_probes(model)


def compute_hidden_states(model, ids, layer):
    return tiny_models.compute_reference_activations(model, ids, pool=lambda hidden: hidden)[layer, 0]


def compute_training_activations(model, layer):
    return tiny_models.compute_reference_activations(model, TOKENIZER(list(EXAMPLES.text[:40])).input_ids)[layer]


@pytest.mark.parametrize("labels", [EXAMPLES.label, np.arange(60) % 3, EXAMPLES.text.str.len() * 1.5])
def test_stored_direction_equals_mean_difference_of_training_rows(model, labels):
    labels, is_regression = np.asarray(labels), np.asarray(labels).dtype == float
    fit_tiny_probes(model, labels, task="regression" if is_regression else "classification").save("run")
    result, activations = probing.load("run"), compute_training_activations(model, 1)
    is_positive = labels[:40] > labels[:40].mean() if is_regression else labels[:40] == 1
    expected = activations[is_positive].mean(0) - activations[~is_positive].mean(0)
    torch.testing.assert_close(result.direction(1, label=None if is_regression else 1), expected, atol=1e-4, rtol=0)
    if labels.dtype == bool:
        assert torch.equal(result.direction(1), -result.direction(1, label=False))
        inputs = torch.stack([torch.zeros(32), result.direction(kind="probe")]).expand(3, -1, -1)
        logit_increase = torch.tensor(result.predict(inputs).probability.to_numpy()).logit().diff().item()
        assert logit_increase == pytest.approx(result.direction(kind="probe").square().sum().item(), rel=1e-3)
    elif not is_regression:
        with pytest.raises(ProbingError, match=r"label.*\[0, 1, 2\]"):
            result.direction()


@pytest.mark.parametrize(
    ("family", "site"), [("gpt2", "mlp_output"), ("bloom", "block_output"), ("llama", "mlp_input")]
)
def test_steer_adds_direction_once_per_token_at_site(family, site):
    model = tiny_models.build_model(family)
    result, options = fit_tiny_probes(model, site=site), {"tokenizer": TOKENIZER, "site": site, "layers": [1]}
    words = [["The", "city", "of", "Oslo"]]
    before = probing.extract(model, words, **options)
    with result.steer(model, -2.5, 1):
        after = probing.extract(model, words, **options)
    torch.testing.assert_close(after, before - 2.5 * result.direction(1), atol=1e-4, rtol=0)


def test_steer_edits_last_prompt_token(model, result):
    def compute_first_logits():
        return model.generate(INPUT_IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]

    with result.steer(model, 3, layer=2):  # In the last block, only the last token's edit affects these logits.
        steered = compute_first_logits()
    expected = model.lm_head(model.model.norm(compute_hidden_states(model, INPUT_IDS, 2)[-1] + 3 * result.direction(2)))
    torch.testing.assert_close(steered[0], expected, atol=1e-4, rtol=0)
    assert (steered - compute_first_logits()).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", ["steer", "ablate"])
def test_edited_generation_matches_unpadded_uncached_forward(family, method):
    model = tiny_models.build_model(family)
    batch = TOKENIZER(["The city of Oslo is in", "Lima"], padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with getattr(fit_tiny_probes(model), method)(model, layer=0), torch.no_grad():
        for use_cache in (True, False):
            output = model.generate(**batch, use_cache=use_cache, **options)
            for row, ids in enumerate(output.sequences):
                expected = model(ids[None, (batch.attention_mask[row] == 0).sum() : -1]).logits[0, -4:]
                torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=1e-4, rtol=0)
    assert (model(ids[None, -5:-1]).logits[0, -1] - expected[-1]).abs().max() > 0.01


def test_ablate_sets_component_to_training_mean_and_ignores_test_labels(model, result):
    unit_direction, before = (
        torch.nn.functional.normalize(result.direction(1), dim=0),
        compute_hidden_states(model, INPUT_IDS, 1),
    )
    mean_component = compute_training_activations(model, 1).mean(0) @ unit_direction
    with result.ablate(model, 1):
        after = compute_hidden_states(model, INPUT_IDS, 1)
    expected = before + (mean_component - before @ unit_direction)[:, None] * unit_direction
    assert torch.equal(after[0], before[0]), "the attention sink is not edited"
    torch.testing.assert_close(after[1:], expected[1:], atol=1e-4, rtol=0)
    with fit_tiny_probes(model, EXAMPLES.label ^ (SPLIT == "test")).ablate(model, 1):
        assert torch.equal(compute_hidden_states(model, INPUT_IDS, 1), after)


@pytest.mark.parametrize("method", ["steer", "ablate"])
def test_edit_removes_hooks_on_error_and_rejects_different_model(model, result, method):
    hook_count, logits = count_hooks(model), model(INPUT_IDS).logits
    with pytest.raises(ZeroDivisionError), getattr(result, method)(model), result.steer(model, layer=0):
        assert count_hooks(model) == hook_count + {"steer": 2, "ablate": 6}[method]
        raise ZeroDivisionError
    assert count_hooks(model) == hook_count and torch.equal(model(INPUT_IDS).logits, logits)
    for other_model, message in (
        (tiny_models.build_model(seed=1), "weights"),
        (tiny_models.build_model().bfloat16(), "precision"),
        ("x", "loaded"),
    ):
        with pytest.raises(ProbingError, match=message), getattr(result, method)(other_model, tokenizer=TOKENIZER):
            pass


def test_steer_context_is_reusable(model, result):
    context, logits = result.steer(model, 2), []
    for _ in range(2):
        with context:
            logits.append(model(INPUT_IDS).logits)
    assert torch.equal(*logits) and not torch.equal(logits[0], model(INPUT_IDS).logits)


@pytest.mark.parametrize("method", ["steer", "ablate", "monitor"])
def test_reentered_context_verifies_current_model(method):
    model = tiny_models.build_model().requires_grad_(False)
    context = getattr(fit_tiny_probes(model), method)(model)
    with context:
        pass
    weight, hook_count = model.model.layers[1].mlp.up_proj.weight, count_hooks(model)
    weight.data[3, 5].neg_()
    with pytest.raises(ProbingError, match="weights"), context:
        pass
    weight.data[3, 5].neg_()
    with context:
        assert count_hooks(model) > hook_count
    model.bfloat16()
    with pytest.raises(ProbingError, match="precision"), context:
        pass


def test_steer_rejects_invalid_layer_and_strength(model, result):
    for options in ({"layer": np.arange(2)}, {"strength": torch.ones(2)}, {"strength": np.nan}):
        with pytest.raises(ProbingError, match=next(iter(options))):
            result.steer(model, **options)


def test_output_hidden_states_include_edit():
    model = tiny_models.build_model()
    result, before = fit_tiny_probes(model), model(INPUT_IDS, output_hidden_states=True).hidden_states[1]
    with result.steer(model, layer=0):
        torch.testing.assert_close(
            model(INPUT_IDS, output_hidden_states=True).hidden_states[1], before + result.direction(0)
        )


def test_steer_supports_compiled_model(model, result):
    compiled = torch.compile(model, backend="eager")
    compiled(INPUT_IDS)
    with result.steer(model):
        expected = model(INPUT_IDS).logits
    with result.steer(compiled, tokenizer=TOKENIZER):
        assert torch.equal(compiled(INPUT_IDS).logits, expected)


def test_format_1_run_has_probe_direction_but_no_mean_difference():
    result = probing.load(ROOT / "tests/stored/format1/run")
    assert result.direction(kind="probe").shape == (result.summary["model"]["width"],)
    with pytest.raises(ProbingError, match=r"0\.1\.0"):
        result.direction()


def test_sentiment_direction_steers_pretrained_model_more_than_random_direction(
    download_model, find_paper_data, monkeypatch
):
    download_model(steering.SMOLLM), download_model(steering.SENTIMENT_CLASSIFIER)
    monkeypatch.setenv("PROBING_DATA_DIR", find_paper_data("stsa.binary.train"))
    (low, high), (random_low, random_high) = steering.measure_steering_effects(
        row_count=160, samples_per_prompt=4, random_direction_count=1
    )
    assert high - low > abs(random_high - random_low) + 0.25
