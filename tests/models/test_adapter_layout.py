"""Adapters with a resized vocabulary or trained on a text-only class, compared with the `PeftModel`'s own forward."""

import pytest
import torch
import transformers

import probing
from probing import ProbingError
from probing.config.presets import build_config_from_options
from probing.models.loading.loader import ModelLoader, clear_model_cache
from probing.models.loading.untrained import UntrainedModelLoader
from tests.helpers.adapters import build_peft_model
from tests.helpers.tiny_models import (
    FAMILIES,
    GEOGRAPHY,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
    save_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TEXTS = ["The city of <city> is in France.", "The city of Paris is in <country>", "The"]
CPU_OPTIONS = {"precision": "fp32", "accelerator": "cpu"}


def save_adapter(model, vocabulary_size=None, save_embedding_layers=True, **options):
    tokenizer = build_tokenizer()
    if vocabulary_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        tokenizer.add_tokens(["<city>", "<country>"] if vocabulary_size > 400 else [])
    peft_model = build_peft_model(model=model, **options)
    peft_model.save_pretrained("adapter", save_embedding_layers=save_embedding_layers)
    tokenizer.save_pretrained("adapter")
    return peft_model, tokenizer


def create_loader(**options):
    return ModelLoader(build_config_from_options("model", {"adapter": "adapter", **CPU_OPTIONS, **options}))


def assert_matches_peft_model(peft_model, tokenizer, compares_logits=True):
    input_ids = tokenizer(TEXTS).input_ids
    expected = compute_reference_activations(peft_model, input_ids, blocks=peft_model.get_decoder().layers)
    for execution in ("resident", "streamed"):
        options = {"adapter": "adapter", "execution": execution, "cache_dir": execution, **CPU_OPTIONS}
        assert compute_relative_error(probing.extract("model", TEXTS, **options), expected) < 1e-4
        wrapper = create_loader(execution=execution).load_model(torch.device("cpu"), "logits")
        assert (wrapper.stream is not None) == (execution == "streamed")
        if compares_logits:
            with torch.no_grad():
                inputs = {"input_ids": torch.tensor(input_ids[:1])}
                assert compute_relative_error(wrapper.model(**inputs).logits, peft_model(**inputs).logits) < 1e-4


@pytest.mark.parametrize(
    ("vocabulary_size", "is_tied", "options"),
    [
        (402, False, {}),
        (448, True, {}),
        (402, False, {"modules_to_save": ["embed_tokens", "lm_head"], "save_embedding_layers": False}),
        (402, False, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (402, True, {"trainable_token_indices": [400, 401], "save_embedding_layers": False}),
        (402, False, {"trainable_token_indices": [400, 401]}),
        (None, False, {}),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_adapter_with_embeddings_matches_reference(vocabulary_size, is_tied, options):
    save_model("model", tie_word_embeddings=is_tied)
    assert_matches_peft_model(*save_adapter(build_model(tie_word_embeddings=is_tied), vocabulary_size, **options))


def test_adapter_that_removes_padding_rows_matches_reference():
    save_model("model", vocab_size=448)
    assert_matches_peft_model(*save_adapter(build_model(vocab_size=448), 400))


def test_added_token_without_saved_embedding_is_rejected():
    save_model("model")
    save_adapter(build_model(), 402, save_embedding_layers=False, trainable_token_indices=[401])
    with pytest.raises(ProbingError, match=r"token ID 400.*save_embedding_layers=True"):
        create_loader()


def test_probes_of_resized_adapter_accept_preloaded_model():
    save_model("model")
    peft_model, tokenizer = save_adapter(build_model(), 402)
    result = probing.probe("model", GEOGRAPHY.text[:60], GEOGRAPHY.label[:60], adapter="adapter", **CPU_OPTIONS)
    expected = pytest.approx(result.predict(TEXTS).probability.tolist(), abs=1e-4)
    assert result.predict(TEXTS, model=peft_model, tokenizer=tokenizer).probability.tolist() == expected


def test_resized_model_has_deterministic_hash_and_resized_untrained_baseline():
    save_model("model")
    save_adapter(build_model(), 402, save_embedding_layers=False, modules_to_save=["embed_tokens"])
    hashes = set()
    for cache_directory in ("first", "second"):
        clear_model_cache()
        hashes.add(create_loader(cache_dir=cache_directory).get_weights_info().hash)
    assert len(hashes) == 1
    untrained = UntrainedModelLoader(create_loader(), 0).load_model(torch.device("cpu"), "block_output")
    assert untrained.model.get_input_embeddings().num_embeddings == 402


def save_multimodal_model(family):
    """Save a multimodal checkpoint, and return the text-only model with the same weights."""
    model = build_model("llava")
    if family == "gemma3":
        vision_config = FAMILIES["llava"][1]["vision_config"] | {"model_type": "siglip_vision_model"}
        config = transformers.Gemma3Config(
            text_config=FAMILIES["gemma3"][1], vision_config=vision_config, mm_tokens_per_image=4
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained("model")
    build_tokenizer().save_pretrained("model")
    text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    text_model.model.load_state_dict(model.model.language_model.state_dict())
    text_model.lm_head.load_state_dict(model.lm_head.state_dict())
    return text_model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"save_embedding_layers": False}),
        ("gemma3", {"vocabulary_size": 402}),
        ("llava", {"target_modules": r"model\.layers\.[01]\.mlp\.up_proj|lm_head"}),
    ],
    ids=str,
)
def test_adapter_of_text_only_class_matches_reference(family, options):
    assert_matches_peft_model(*save_adapter(save_multimodal_model(family), **options))


def test_adapter_of_text_model_without_lm_head_matches_reference():
    text_model = save_multimodal_model("llava").model
    assert_matches_peft_model(*save_adapter(text_model, save_embedding_layers=False), compares_logits=False)


def test_adapter_of_multimodal_class_matches_reference():
    save_model("model", "llava")
    assert_matches_peft_model(*save_adapter(build_model("llava"), save_embedding_layers=False))
