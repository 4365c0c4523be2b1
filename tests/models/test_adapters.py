"""Extraction with PEFT adapters, compared with unoptimized forward passes of the `PeftModel`."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import probing
from probing import ProbingError
from probing.models.loading import adapters
from tests.helpers.adapters import build_peft_model
from tests.helpers.tiny_models import (
    GEOGRAPHY,
    TEXTS,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
    save_model,
)

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKEN_IDS, EXAMPLES = build_tokenizer()(TEXTS).input_ids, GEOGRAPHY[:60]
OTHER_ADAPTER_OPTIONS = [
    *({"peft_type": adapter_type} for adapter_type in adapters.SUPPORTED_ADAPTER_TYPES if adapter_type != "LORA"),
    {"use_dora": True},
    {"modules_to_save": ["embed_tokens"]},
    {"trainable_token_indices": TOKEN_IDS[0][1:3]},
]


def compute_peft_reference(peft_model):
    return compute_reference_activations(peft_model, TOKEN_IDS, blocks=peft_model.get_base_model().model.layers)


@pytest.mark.parametrize(
    "options",
    [
        {"peft_type": "LORA"},
        *(pytest.param(options, marks=pytest.mark.exhaustive) for options in OTHER_ADAPTER_OPTIONS),
    ],
    ids=str,
)
def test_saved_and_preloaded_adapter_match_reference(llama, options):
    peft_model, tokenizer = build_peft_model(options.get("peft_type", "LORA"), **options), build_tokenizer()
    peft_model.save_pretrained("adapter")
    expected = compute_peft_reference(peft_model)
    assert compute_relative_error(probing.extract(llama, TEXTS), expected) > 1e-2
    assert compute_relative_error(probing.extract(llama, TEXTS, adapter="adapter", precision="fp32"), expected) < 1e-4
    assert compute_relative_error(probing.extract(peft_model, TEXTS, tokenizer=tokenizer), expected) < 1e-4
    result = probing.probe(llama, EXAMPLES.text, EXAMPLES.label, adapter="adapter", precision="fp32")
    assert len(result.predict(TEXTS, model=peft_model, tokenizer=tokenizer)) == len(TEXTS)


def test_adapter_trained_without_lm_head_matches_reference(llama):
    peft_model = build_peft_model(model=build_model().model)
    peft_model.save_pretrained("adapter")
    expected = compute_reference_activations(peft_model, TOKEN_IDS, blocks=peft_model.get_base_model().layers)
    assert compute_relative_error(probing.extract(llama, TEXTS, adapter="adapter", precision="fp32"), expected) < 1e-4


def test_adapter_on_quantized_model_matches_reference():
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    build_peft_model(model=build_model(**sizes)).save_pretrained("adapter")
    quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base_model = AutoModelForCausalLM.from_pretrained(
        save_model("model", **sizes), quantization_config=quantization_config, device_map="cpu"
    )
    peft_model = peft.PeftModel.from_pretrained(base_model, "adapter")
    options = {"adapter": "adapter", "precision": "nf4", "accelerator": "cpu"}
    assert compute_relative_error(probing.extract("model", TEXTS, **options), compute_peft_reference(peft_model)) < 5e-2
    result = probing.probe("model", EXAMPLES.text, EXAMPLES.label, **options)
    assert len(result.predict(TEXTS, model=peft_model)) == len(TEXTS)


def test_adapter_tokenizer_takes_precedence(llama):
    peft_model, tokenizer = build_peft_model(), build_tokenizer()
    tokenizer.chat_template = "<user>{{ messages[0].content }}</s>"
    peft_model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    expected = probing.extract(peft_model, TEXTS, tokenizer=tokenizer, chat_template=True)
    activations = probing.extract(llama, TEXTS, adapter="adapter", chat_template=True, precision="fp32")
    assert compute_relative_error(activations, expected) < 1e-4


def test_encoder_adapter_trained_with_classification_head_matches_reference():
    classifier = AutoModelForSequenceClassification.from_pretrained(save_model("bert", "bert"))
    peft_model = build_peft_model(model=classifier, task_type="SEQ_CLS", target_modules=["query", "value"])
    peft_model.save_pretrained("adapter")
    expected = compute_reference_activations(peft_model, TOKEN_IDS, blocks=classifier.bert.encoder.layer)
    assert compute_relative_error(probing.extract("bert", TEXTS, adapter="adapter", precision="fp32"), expected) < 1e-4


@pytest.mark.parametrize("adapter_directory", ["adapter", pytest.param("model", marks=pytest.mark.exhaustive)])
def test_cache_misses_after_adapter_changes(adapter_directory):
    probing.extract(save_model("model"), TEXTS)
    adapter = "adapter" if adapter_directory == "adapter" else None
    for options in ({}, {"seed": 2}, {"seed": 2, "lora_alpha": 32}):
        peft_model = build_peft_model(**options)
        peft_model.save_pretrained(adapter_directory)
        activations = probing.extract("model", TEXTS, adapter=adapter, precision="fp32")
        assert compute_relative_error(activations, compute_peft_reference(peft_model)) < 1e-4


def test_stored_probes_require_their_training_adapter(train, run_command, llama):
    peft_model, tokenizer = build_peft_model(model=AutoModelForCausalLM.from_pretrained(llama)), build_tokenizer()
    peft_model.save_pretrained("adapter")
    assert train("model.adapter=adapter", "dataset.limit=60")["config"]["model"]["id"] == "llama+adapter"
    result = probing.load("run")
    texts, expected = result.predictions.text, pytest.approx(result.predictions.probability.tolist(), abs=1e-4)
    assert result.predict(texts).probability.tolist() == expected
    peft_model.add_adapter("inactive", peft.LoraConfig(target_modules=["k_proj"]))
    assert result.predict(texts, model=peft_model, tokenizer=tokenizer).probability.tolist() == expected
    with peft_model.disable_adapter(), pytest.raises(ProbingError, match="its adapter"):
        result.predict(texts, model=peft_model, tokenizer=tokenizer)
    with peft.helpers.rescale_adapter_scale(peft_model, 0.5), pytest.raises(ProbingError, match="its adapter"):
        result.predict(texts, model=peft_model, tokenizer=tokenizer)
    shutil.move("adapter", "moved")
    run_command("apply", "run", "run/predictions.csv", "--adapter", "moved", "-o", "scores.csv")


def test_adapter_passed_as_model_raises_with_base_model_name(llama):
    build_peft_model(model=AutoModelForCausalLM.from_pretrained(llama)).save_pretrained("adapter")
    with pytest.raises(ProbingError, match=rf"model\.name={llama} model\.adapter=.*adapter"):
        probing.extract("adapter", TEXTS)


@pytest.mark.parametrize("layer_count", [2, 4])
@pytest.mark.parametrize("adapter_directory", ["adapter", "model"])
def test_adapter_of_different_model_is_rejected(layer_count, adapter_directory):
    save_model("model")
    build_peft_model(model=build_model(num_hidden_layers=layer_count)).save_pretrained(adapter_directory)
    with pytest.raises(ProbingError, match=r"model\.adapter=.*layers\.[23]\..*model\.name"):
        probing.extract("model", TEXTS, adapter=adapter_directory)


@pytest.mark.parametrize(
    ("options", "type_name"),
    [
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3}, "PROMPT_TUNING"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 3}, "PREFIX_TUNING"),
        ({"peft_type": "LORA", "alora_invocation_tokens": [5]}, "activated LoRA"),
    ],
)
def test_unsupported_adapter_type_is_rejected(llama, options, type_name):
    peft_model = peft.get_peft_model(build_model(), peft.get_peft_config(options | {"task_type": "CAUSAL_LM"}))
    peft_model.save_pretrained("adapter")
    with pytest.raises(ProbingError, match=type_name):
        probing.extract(peft_model, TEXTS, tokenizer=build_tokenizer())
    with pytest.raises(ProbingError, match=type_name):
        probing.extract(llama, TEXTS, adapter="adapter")


def test_adapter_raises_if_peft_is_not_installed(monkeypatch):
    build_peft_model().save_pretrained(save_model("model"))
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    with pytest.raises(ProbingError, match=r"pip install .*\[peft\]"):
        probing.extract("model", TEXTS)
