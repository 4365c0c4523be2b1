"""Selection of a model's precision, and the effective precision that a run reports."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

import probing
from probing import ProbingError
from probing.models.loading.precision import choose_precision
from tests.helpers.tiny_models import (
    GEOGRAPHY,
    TEXTS,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
    save_model,
)

EXAMPLES = GEOGRAPHY[:60]
QUANTIZABLE_SIZES = {"hidden_size": 64, "intermediate_size": 128}


@pytest.mark.parametrize(
    ("checkpoint_dtype", "fits_in_fp32", "supports_bf16", "expected"),
    [
        ("float16", True, True, "fp16"),
        ("bfloat16", True, True, "bf16"),
        ("float32", True, True, "fp32"),
        (None, True, True, "fp32"),
        ("float32", False, True, "bf16"),
        ("bfloat16", True, False, "fp32"),
    ],
)
def test_auto_precision_on_gpu_prefers_checkpoint_dtype(
    checkpoint_dtype, fits_in_fp32, supports_bf16, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supports_bf16)
    config = LlamaConfig(dtype=checkpoint_dtype)
    assert choose_precision("auto", config, torch.device("cuda"), lambda: fits_in_fp32).setting == expected


@pytest.mark.parametrize("checkpoint_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.slow
def test_auto_precision_determines_activation_dtype(checkpoint_dtype, device):
    build_model().to(checkpoint_dtype).save_pretrained("model")
    build_tokenizer().save_pretrained("model")
    expected_dtype = torch.float32 if device == "cpu" else checkpoint_dtype
    assert probing.extract("model", TEXTS, accelerator=device).dtype == expected_dtype


@pytest.mark.parametrize(
    "requested", ["auto", *(pytest.param(setting, marks=pytest.mark.exhaustive) for setting in ("fp32", "nf4"))]
)
@pytest.mark.slow
def test_quantized_checkpoint_reports_its_quantization(requested):
    quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model_directory = save_model("model", **QUANTIZABLE_SIZES)
    model = AutoModelForCausalLM.from_pretrained(model_directory, quantization_config=quantization_config)
    model.save_pretrained("quantized")
    build_tokenizer().save_pretrained("quantized")
    for _ in ("cache miss", "cache hit"):
        result = probing.probe("quantized", EXAMPLES.text, EXAMPLES.label, precision=requested)
        assert result.summary["model"]["precision"] == result.card["precision"] == "nf4"
    probabilities = result.predict(result.predictions.text).probability
    assert probabilities.tolist() == pytest.approx(result.predictions.probability.tolist(), abs=0.02)
    with pytest.raises(ProbingError, match=r"precision=int8 .* nf4"):
        probing.extract("quantized", EXAMPLES.text, precision="int8")


@pytest.mark.parametrize("intermediate_size", [128, 48])
def test_nf4_computes_in_fp32_on_cpu_with_bf16_instructions(intermediate_size, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model_directory = save_model("model", hidden_size=64, intermediate_size=intermediate_size)
    quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        model_directory, quantization_config=quantization_config, device_map="cpu"
    )
    expected = compute_reference_activations(model.dequantize(), build_tokenizer()(TEXTS).input_ids)
    activations = probing.extract(model_directory, TEXTS, precision="nf4", accelerator="cpu")
    assert compute_relative_error(activations, expected) < 1e-4


def test_effective_precision_includes_dtype_of_unquantized_experts():
    model_directory = save_model("model", "mixtral", **QUANTIZABLE_SIZES)
    result = probing.probe(model_directory, EXAMPLES.text, EXAMPLES.label, precision="nf4", accelerator="cpu")
    assert result.summary["model"]["precision"] == "nf4+fp32"
    assert len(result.predict(EXAMPLES.text[:2])) == 2
