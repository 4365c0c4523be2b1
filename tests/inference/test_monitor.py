"""`Result.monitor`, with `score_tokens` on the complete text as the reference."""

from functools import partial
from inspect import signature

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForImageTextToText,
    ContinuousBatchingConfig,
    DynamicCache,
    Gemma3Config,
    GenerationConfig,
)

from probing import ProbingError
from tests.helpers import tiny_models
from tests.helpers.fitted_probes import TOKENIZER, count_hooks, fit_tiny_probes

TEXTS = ["The city of Oslo is in Norway.", "Lima is in Peru, they say, and so it is."]
BATCH = TOKENIZER(TEXTS, padding=True, padding_side="left", return_tensors="pt")


def generate_texts(model, **options):
    """Generate the last four tokens of `TEXTS` by constrained decoding, so that the output equals `BATCH`."""

    def get_allowed_tokens(row, input_ids):
        return [BATCH.input_ids[row, len(input_ids)].item()]

    prefixes = {name: value[:, :-4] for name, value in BATCH.items()}
    return model.generate(**prefixes, max_new_tokens=4, prefix_allowed_tokens_fn=get_allowed_tokens, **options)


def assert_matches_score_tokens(probabilities, result, unscored_count=0, **options):
    table = result.score_tokens(TEXTS, **options)
    for row, is_token in enumerate(BATCH.attention_mask[:, : probabilities.shape[1]].bool()):
        expected = table.probability[table.row == row].to_numpy()
        np.testing.assert_allclose(probabilities[row, is_token], expected[: len(expected) - unscored_count], atol=1e-4)
        assert probabilities[row, ~is_token].isnan().all()


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    ("family", "site"), [("llama", "block_output"), ("gpt2", "mlp_input"), ("gemma2", "mlp_output")]
)
def test_monitor_scores_left_padded_batch_during_generation(family, site, use_cache):
    model = tiny_models.build_model(family)
    result, forward_calls = fit_tiny_probes(model, site=site), []
    hook_count = count_hooks(model)
    with result.monitor(model) as monitor, model.register_forward_hook(lambda *_: forward_calls.append(1)):
        assert torch.equal(generate_texts(model, use_cache=use_cache), BATCH.input_ids)
    assert len(forward_calls) == 4 and count_hooks(model) == hook_count and not BATCH.attention_mask.all()
    assert monitor.probabilities.shape == (2, BATCH.input_ids.shape[1] - 1), "the last token is never an input"
    assert_matches_score_tokens(monitor.probabilities, result, unscored_count=1)


def test_monitor_tracks_state_space_cache():
    model = tiny_models.build_model("mamba")
    result = fit_tiny_probes(model)
    with result.monitor(model) as monitor:
        output_ids = model.generate(TOKENIZER(TEXTS[0], return_tensors="pt").input_ids, max_new_tokens=3)
        generation_probabilities = monitor.probabilities
        model(output_ids[:, :-1])
    torch.testing.assert_close(generation_probabilities, monitor.probabilities, atol=1e-4, rtol=0)


def test_monitor_resets_on_uncached_forward_and_includes_steering():
    model = tiny_models.build_model()
    result = fit_tiny_probes(model)
    with result.monitor(model, 1) as monitor, result.steer(model, 2, 1):
        model(BATCH.input_ids[:1, -3:])
        model(**BATCH).logits.sum().backward()
        probabilities = monitor.probabilities
        assert_matches_score_tokens(probabilities, result, layer=1)


def test_monitor_rejects_different_model():
    result = fit_tiny_probes(tiny_models.build_model())
    with (
        pytest.raises(ProbingError, match="weights"),
        result.monitor(tiny_models.build_model(seed=1), tokenizer=TOKENIZER),
    ):
        pass


def test_monitor_supports_multiclass_and_regression():
    model, ids = tiny_models.build_model(), TOKENIZER(TEXTS[0], return_tensors="pt").input_ids
    multiclass = fit_tiny_probes(model, np.arange(60) % 3)
    regression = fit_tiny_probes(model, np.arange(60) / 7, task="regression")
    with multiclass.monitor(model) as multiclass_monitor, regression.monitor(model) as regression_monitor:
        model(ids)
    np.testing.assert_allclose(
        multiclass_monitor.probabilities[0, :, 2], multiclass.score_tokens(TEXTS[0]).probability_2, atol=1e-4
    )
    np.testing.assert_allclose(
        regression_monitor.predictions[0], regression.score_tokens(TEXTS[0]).prediction, atol=1e-3
    )


def compute_reference_probabilities(result, model, input_ids):
    """Apply the best layer's probe to the hidden states of one unpadded, uncached sequence."""
    activations = tiny_models.compute_reference_activations(model, [input_ids], pool=lambda hidden: hidden)[:, 0]
    return torch.tensor(result.predict(activations).probability.to_numpy()).float()


def assert_matches_sequences(probabilities, result, model, sequences, is_token):
    """Assert that the tokens where `is_token` is True have the reference scores, and that all others have NaN."""
    assert torch.equal(probabilities.isnan(), ~is_token)
    for row_probabilities, input_ids, mask in zip(probabilities, sequences, is_token, strict=True):
        expected = compute_reference_probabilities(result, model, input_ids[mask].tolist())
        torch.testing.assert_close(row_probabilities[mask], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("gemma3", {"cache_implementation": "static"}),
        ("llama", {"prefill_chunk_size": 4}),
    ],
)
def test_monitor_masks_prompt_padding_and_padding_after_eos(family, options):
    model = tiny_models.build_model(family)
    result, prompt_length = fit_tiny_probes(model), BATCH.input_ids.shape[1]

    def get_allowed_tokens(row, input_ids):  # Row 0 ends with its second token. The padding token is also EOS.
        return [TOKENIZER.eos_token_id if (row, len(input_ids)) == (0, prompt_length + 1) else 100 + len(input_ids)]

    with result.monitor(model) as monitor:
        sequences = model.generate(**BATCH, max_new_tokens=6, prefix_allowed_tokens_fn=get_allowed_tokens, **options)
    is_token = torch.cat([BATCH.attention_mask.bool(), torch.arange(5) < torch.tensor([[2], [5]])], dim=1)
    assert_matches_sequences(monitor.probabilities, result, model, sequences[:, :-1], is_token)


@pytest.mark.parametrize("eos_token_id", [1, None])
def test_monitor_follows_custom_stopping_criteria(eos_token_id):
    """Without an EOS token, `generate` keeps appending real tokens to a finished row."""
    model = tiny_models.build_model(eos_token_id=eos_token_id)
    result, criteria = fit_tiny_probes(model), [lambda input_ids, scores: torch.tensor([True, False])]
    with result.monitor(model) as monitor:
        sequences = model.generate(**BATCH, max_new_tokens=4, suppress_tokens=[1], stopping_criteria=criteria)
        probabilities = monitor.probabilities
        model(sequences)
    assert not monitor.probabilities.isnan().any(), "finished rows do not carry over to a later call"
    is_generated = torch.arange(3) < torch.tensor([[1 if eos_token_id else 3], [3]])
    is_token = torch.cat([BATCH.attention_mask.bool(), is_generated], dim=1)
    assert_matches_sequences(probabilities, result, model, sequences[:, :-1], is_token)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"guidance_scale": 1.5}),
        ("llama", {"guidance_scale": 2.0, "use_cache": False}),
        ("mamba", {}),
        ("llama", {"do_sample": True, "num_return_sequences": 3}),
    ],
)
def test_monitor_scores_returned_sequences(family, options):
    model = tiny_models.build_model(family)
    result, inputs = fit_tiny_probes(model), TOKENIZER(TEXTS[0], return_tensors="pt")
    with result.monitor(model) as monitor:
        sequences = model.generate(**inputs, max_new_tokens=5, min_new_tokens=5, **options)[:, :-1]
    assert_matches_sequences(monitor.probabilities, result, model, sequences, torch.ones_like(sequences).bool())


def test_monitor_rejects_unsupported_decoding_modes_and_restores_model():
    model, other_model = tiny_models.build_model(), tiny_models.build_model(seed=1)
    result, inputs = fit_tiny_probes(model), TOKENIZER(TEXTS[0], return_tensors="pt")
    generate, attribute_names = partial(model.generate, **inputs, max_new_tokens=3), set(vars(model))
    for call, message in (
        (partial(generate, num_beams=2), "num_beams=2"),
        (partial(generate, generation_config=GenerationConfig(num_beams=3, do_sample=True)), "num_beams=3"),
        (partial(generate, assistant_model=other_model), "assisted"),
        (partial(generate, prompt_lookup_num_tokens=2), "assisted"),
        (partial(other_model.generate, **inputs, max_new_tokens=3, assistant_model=model), "assisted"),
        (partial(model.generate_batch, inputs.input_ids.tolist()), "generate_batch"),
    ):
        with pytest.raises(ProbingError, match=message), result.monitor(model):
            call()
    assert set(vars(model)) == attribute_names and len(generate(num_beams=2)) == 1


def test_monitor_rejects_existing_continuous_batching_manager():
    model = tiny_models.build_model()
    result = fit_tiny_probes(model)
    manager = model.init_continuous_batching(
        GenerationConfig(max_new_tokens=2, eos_token_id=1), ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    )
    with result.monitor(model) as monitor:
        manager.start()
        try:
            manager.add_request([0, 264, 267])
            assert manager.get_result(timeout=60).generated_tokens
        finally:
            manager.stop()
    with pytest.raises(ProbingError, match="continuous batching"):
        _ = monitor.probabilities


def test_monitor_does_not_join_passes_with_different_caches():
    model, input_ids = tiny_models.build_model(), TOKENIZER(TEXTS[0], return_tensors="pt").input_ids
    result, first_cache, second_cache = fit_tiny_probes(model), DynamicCache(), DynamicCache()
    cache_name = next(name for name in signature(model.forward).parameters if name in ("cache", "past_key_values"))
    with result.monitor(model) as monitor:
        model(input_ids[:, :4], **{cache_name: first_cache})
        model(input_ids[:, -4:], **{cache_name: second_cache})
        model(input_ids[:, 4:], **{cache_name: first_cache})
    expected = compute_reference_probabilities(result, model, input_ids[0].tolist())
    expected[:4] = torch.nan
    torch.testing.assert_close(monitor.probabilities[0], expected, atol=1e-3, rtol=0, equal_nan=True)


def test_monitor_masks_padding_in_multimodal_gemma3():
    vision_config = tiny_models.FAMILIES["llava"][1]["vision_config"] | {"model_type": "siglip_vision_model"}
    config = Gemma3Config(
        text_config=tiny_models.FAMILIES["gemma3"][1], vision_config=vision_config, mm_tokens_per_image=4
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    result = fit_tiny_probes(model)
    for module in (model, model.model):
        with result.monitor(model) as monitor:
            module(input_ids=BATCH.input_ids, attention_mask=BATCH.attention_mask)
        assert_matches_score_tokens(monitor.probabilities, result)
