"""A decoder's first token, the attention sink, is excluded from mean pooling and from ablation."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerFast

import probing
from probing import ProbingError
from probing.runs.directory import load_run
from probing.tokenization.positions import can_pool_first_token
from probing.tokenization.spec import ExtractionSpec
from tests.helpers import tiny_models
from tests.helpers.fitted_probes import EXAMPLES, SPLIT, TOKENIZER, fit_tiny_probes
from tests.runs.stored_runs import get_run_directory

TEXTS = ["The city of Oslo is in Norway.", "Lima is in Peru.", "The"]


@pytest.fixture(scope="module")
def tokenizer_without_bos():
    backend = type(TOKENIZER.backend_tokenizer).from_str(TOKENIZER.backend_tokenizer.to_str())
    backend.post_processor = None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


@pytest.mark.parametrize("position", ["mean", "text_mean"])
@pytest.mark.parametrize(("family", "start_index"), [("llama", 1), ("bert", 0), ("t5", 0)])
def test_mean_excludes_first_token_of_decoder_unless_alone(family, start_index, position, tokenizer_without_bos):
    model, token_ids = tiny_models.build_model(family), tokenizer_without_bos(TEXTS).input_ids
    assert len(token_ids[-1]) == 1
    expected = tiny_models.compute_reference_activations(
        model, token_ids, pool=lambda hidden: hidden[start_index if len(hidden) > 1 else 0 :].mean(0)
    )
    activations = probing.extract(model, TEXTS, tokenizer=tokenizer_without_bos, position=position)
    assert tiny_models.compute_relative_error(activations, expected) < 1e-4


def test_direction_is_independent_of_massive_first_token(tokenizer_without_bos):
    model, options = tiny_models.build_model(), {"position": "text_mean", "split": SPLIT, "C": 1, "resamples": 100}

    def fit_direction():
        result = probing.probe(model, EXAMPLES.text, EXAMPLES.label, tokenizer=tokenizer_without_bos, **options)
        return result.direction(2)

    def add_massive_activation(module, args, output):
        return output + 1e4 * (torch.arange(output.shape[1]) == 0)[:, None]

    expected = fit_direction()
    with model.model.layers[2].register_forward_hook(add_massive_activation):
        torch.testing.assert_close(fit_direction(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"position": "last"}, False),
        ({"position": "mean", "template": "Claim: {text}", "chat_template": True}, True),
        ({"position": "text_mean"}, True),
        ({"position": "text_mean", "template": '"{text}"'}, True),
        ({"position": "text_mean", "template": "Claim: {text}"}, False),
        ({"position": "text_mean", "template": "{city} {text}"}, False),
        ({"position": "text_mean", "template": "{city} in {country}"}, True),
        ({"position": "city_mean", "template": "{city} {text}"}, True),
        ({"position": "assistant_mean", "chat_template": True}, False),
        ({"position": "span_mean", "span": ["city"]}, True),
        ({"position": "mean", "by_word": True}, True),
    ],
)
def test_can_pool_first_token(settings, expected):
    spec = ExtractionSpec("{text}", "text", True, "auto", False, "2020-01-01", "block_output", "last", None)
    assert can_pool_first_token(replace(spec, **settings)) is expected


def save_with_previous_pooling(model):
    """Save a `position=mean` run whose spec is that of a migrated format 2 run, and load it."""
    run = load_run(fit_tiny_probes(model, position="mean").save("current"))
    return probing.load(probing.Result(replace(run, spec=replace(run.spec, pools_attention_sink=True))).save("stored"))


def test_stored_probes_pool_first_token_and_reject_directions():
    model = tiny_models.build_model()
    result = save_with_previous_pooling(model)
    activations = tiny_models.compute_reference_activations(
        model, TOKENIZER(TEXTS).input_ids, pool=lambda hidden: hidden.mean(0)
    )
    predictions = result.predict(TEXTS, model=model, tokenizer=TOKENIZER)
    assert predictions.probability.tolist() == pytest.approx(result.predict(activations).probability.tolist(), abs=1e-4)
    for kind in ("mean_difference", "probe"):
        for method, arguments in ((result.direction, ()), (result.steer, (model,)), (result.ablate, (model,))):
            with pytest.raises(ProbingError, match=r"position=mean.*Train the probes again"):
                method(*arguments, kind=kind)


@pytest.mark.exhaustive
def test_cosines_omit_stored_run_that_pooled_first_token():
    model = tiny_models.build_model()
    stored_result, last_result = save_with_previous_pooling(model), fit_tiny_probes(model)
    probing.compare({"mean": probing.load("current"), "last": last_result}).save("current_sweep")
    probing.compare({"mean": stored_result, "last": last_result}).save("stored_sweep")
    assert Path("current_sweep/cosines.csv").exists() and not Path("stored_sweep/cosines.csv").exists()


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_stored_encoder_directions_remain_valid(family):
    result = save_with_previous_pooling(tiny_models.build_model(family))
    assert torch.equal(result.direction(), probing.load("current").direction())


def test_format_2_run_keeps_pooling_and_unaffected_directions():
    """The run's template has a prefix, so its `text_mean` never included the first token."""
    result = probing.load(probing.load(shutil.copytree(get_run_directory("text_mean"), "stored")).save("migrated"))
    assert result.card["pools_attention_sink"] is True
    assert result.direction(label=result.card["classes"][0]).norm() > 0


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"cache_implementation": "static"}), ("bloom", {}), ("opt", {}), ("llava", {})],
)
@pytest.mark.exhaustive
def test_ablate_skips_only_first_non_padding_token(family, options):
    model, site = tiny_models.build_model(family), "mlp_output" if family == "opt" else "block_output"
    batch = TOKENIZER(TEXTS[:2], padding=True, padding_side="left", return_tensors="pt")
    block = model.get_submodule(tiny_models.BLOCK_PATHS.get(family, "model.layers"))[1]
    module, outputs = block.fc2 if family == "opt" else block, []

    def record_output(module, args, output):
        hidden_states = output if isinstance(output, torch.Tensor) else output[0]
        outputs.append(hidden_states.reshape(2, -1, 32).clone())

    with (
        fit_tiny_probes(model, site=site).ablate(model, 1),
        module.register_forward_hook(record_output, prepend=True),
        module.register_forward_hook(record_output),
    ):
        model.generate(**batch, max_new_tokens=3, min_new_tokens=3, **options)
    is_unedited = (torch.cat(outputs[::2], 1) == torch.cat(outputs[1::2], 1)).all(-1)
    is_token = torch.nn.functional.pad(batch.attention_mask, (0, 2), value=1).bool()
    assert not is_token.all() and torch.equal(is_unedited & is_token, is_token & (is_token.cumsum(1) == 1))


def test_ablate_edits_first_token_of_encoder():
    model, token_ids = tiny_models.build_model("bert"), TOKENIZER(TEXTS[:1]).input_ids
    result = fit_tiny_probes(model)
    with result.ablate(model, 1):
        hidden_states = tiny_models.compute_reference_activations(model, token_ids, pool=lambda hidden: hidden)[1, 0]
    projections = hidden_states @ result.direction(1)
    torch.testing.assert_close(projections, projections[-1].expand_as(projections), atol=1e-4, rtol=0)
