"""The tokens that a token-pooled probe reads, compared with plain forward passes."""

import weakref

import pytest
import torch

from probing import ProbingError
from probing.config.presets import build_config_from_options
from probing.data.examples import Examples
from probing.extraction import token_activations
from probing.extraction.extractor import ActivationExtractor
from probing.models.loading.loader import ModelLoader
from probing.tokenization.spec import ExtractionSpec
from tests.helpers import tiny_models
from tests.helpers.tiny_models import GEOGRAPHY, compute_relative_error

TEXTS = [*tiny_models.TEXTS, *GEOGRAPHY.text[:12]]
TOKENIZER, CPU = tiny_models.build_tokenizer(), torch.device("cpu")


def create_source(model, **options):
    is_loaded = not isinstance(model, str)
    config = build_config_from_options("" if is_loaded else model, {"position": "all", "token_budget": 64} | options)
    fields = GEOGRAPHY[["text"]][: len(TEXTS)].assign(text=TEXTS)
    examples = Examples(fields=fields.set_index([["texts"] * len(TEXTS), list(range(len(TEXTS)))]))
    loader = ModelLoader(config, model, TOKENIZER) if is_loaded else ModelLoader(config)
    extractor = ActivationExtractor.from_config(loader, ExtractionSpec.from_config(config, examples, False), config)
    return extractor.extract_probe_inputs(examples)


def assert_equals_plain_passes(source, model, first_index=1, submodule_name=""):
    rows = [
        tiny_models.compute_reference_activations(model, [ids], submodule_name, lambda hidden: hidden[first_index:])
        for ids in TOKENIZER(TEXTS).input_ids
    ]
    expected = torch.cat(rows, 2)[source.layers, 0]
    actual = torch.cat([source.read_layers([layer], CPU).tokens for layer in source.layers])
    assert source.segments.token_counts.tolist() == [row.shape[2] for row in rows]
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba", "bert"])
def test_tokens_equal_plain_passes_without_the_attention_sink(family, device):
    source = create_source(tiny_models.build_model(family).to(device))
    assert_equals_plain_passes(source, tiny_models.build_model(family), first_index=int(family != "bert"))


def test_streamed_model_with_layer_subset_and_other_site(llama):
    source = create_source(llama, execution="streamed", layers=[0, 2], site="mlp_output", accelerator="cpu")
    for _ in range(2):  # The second read restarts the pass.
        assert_equals_plain_passes(source, tiny_models.build_model(), submodule_name="mlp")


def test_each_block_runs_once_and_earlier_layers_are_released(monkeypatch):
    model, token_counts = tiny_models.build_model(num_hidden_layers=6), []
    source = create_source(model)
    reference = weakref.ref(source.read_layers([0], CPU).tokens._base)
    block_class, forward = type(model.model.layers[0]), type(model.model.layers[0]).forward

    def count_tokens(block, hidden_states, **kwargs):
        token_counts[-1] += hidden_states.shape[:2].numel()
        return forward(block, hidden_states, **kwargs)

    monkeypatch.setattr(block_class, "forward", count_tokens)
    for layer in range(1, 6):
        assert reference() is None
        token_counts.append(0)
        reference = weakref.ref(source.read_layers([layer], CPU).tokens._base)
    assert len(set(token_counts)) == 1 and 0 < token_counts[0] < 2 * source.token_count


def test_model_with_in_place_hook_runs_a_few_layers_per_pass(monkeypatch):
    model, calls = tiny_models.build_model(num_hidden_layers=5), []
    model.model.layers[3].register_forward_hook(lambda module, args, output: output.add_(1))
    monkeypatch.setattr(token_activations, "_MAX_LAYERS_PER_PASS", 2)
    assert_equals_plain_passes(create_source(model), model)
    source = create_source(model)
    source.read_layers([0], CPU)
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    for layer in range(1, 5):
        source.read_layers([layer], CPU)
    assert len(calls) == 2 * len(set(TEXTS))


def test_non_finite_tokens_raise():
    model = tiny_models.build_model()
    model.model.layers[2].mlp.down_proj.weight.data.fill_(torch.inf)
    with pytest.raises(ProbingError, match="layer 2 produces NaN or infinity"):
        create_source(model).read_layers([2], CPU)


def test_insufficient_memory_raises_before_weights_load(llama, loaded_model_names, monkeypatch):
    monkeypatch.setattr(token_activations, "get_free_bytes", lambda device: 1000)
    with pytest.raises(ProbingError, match=r"holds one layer of all .* tokens"):
        create_source(llama)
    assert not loaded_model_names
