"""Streamed weights and layer-major execution, compared with resident execution and plain forward passes."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
import transformers as hf

import probing
from probing import ProbingError
from probing.extraction import executor
from probing.extraction.execution.layer_major import LayerMajorPass
from probing.models.execution.streaming import WeightStream
from probing.models.loading import loader
from probing.models.loading.deferred import DeferredLoader
from tests.helpers import tiny_models
from tests.helpers.adapters import build_peft_model
from tests.helpers.tiny_models import GEOGRAPHY, compute_relative_error

TEXTS = GEOGRAPHY.text[:60].tolist()
OPTIONS = {"token_budget": 64, "accelerator": "cpu"}


def extract_both(directory, texts=TEXTS, **options):
    """Return the streamed and the resident activations, from separate caches."""
    return [
        probing.extract(directory, texts, execution=execution, cache_dir=execution, **OPTIONS | options)
        for execution in ("streamed", "resident")
    ]


@pytest.fixture
def loaded_modules(monkeypatch):
    """The name of each streamed module, every time that it is read."""
    names, load_module = [], DeferredLoader.load_module
    monkeypatch.setattr(DeferredLoader, "load_module", lambda self, name: names.append(name) or load_module(self, name))
    loader.clear_model_cache()
    return names


@pytest.fixture
def layer_major_layers(monkeypatch):
    """The layer of each call of `run_layer`, with the number of batches."""
    calls, run_layer = [], LayerMajorPass.run_layer

    def record_call(self, layer):
        calls.append((layer, len(self._batches)))
        run_layer(self, layer)

    monkeypatch.setattr(LayerMajorPass, "run_layer", record_call)
    return calls


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt2", "bloom", "mixtral", "mamba", "lfm2", "bert", "t5", "llava"]
)
def test_streamed_activations_equal_plain_passes(family, device, layer_major_layers):
    model, tokenizer = tiny_models.build_model(family), tiny_models.build_tokenizer()
    directory = tiny_models.save_model("model", family)
    activations = probing.extract(directory, TEXTS, execution="streamed", token_budget=64, accelerator=device)
    expected = tiny_models.compute_reference_activations(model, tokenizer(TEXTS).input_ids)
    assert compute_relative_error(activations, expected) < 1e-4
    assert max(batch_count for _, batch_count in layer_major_layers) > 3


@pytest.mark.parametrize(
    "options",
    [
        {"site": "attention_output"},
        {"site": "mlp_input", "layers": [1]},
        {"position": "text_mean", "layers": [0, 2]},
        {"precision": "bf16"},
        {"precision": "nf4"},
        {"precision": "int8"},
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_streamed_options_equal_resident_execution(options, device):
    directory = tiny_models.save_model("model", "gemma2", hidden_size=64, intermediate_size=128, head_dim=16)
    streamed, resident = extract_both(directory, TEXTS[:12], accelerator=device, **options)
    assert compute_relative_error(streamed, resident) < 1e-4


@pytest.mark.parametrize("layout", ["shards", "pickle", "prequantized"])
@pytest.mark.exhaustive
def test_streaming_reads_each_checkpoint_layout(layout):
    model = tiny_models.build_model(hidden_size=64, intermediate_size=128)
    model.save_pretrained("model", max_shard_size="50KB" if layout == "shards" else "1GB")
    directory = "model"
    if layout == "pickle":
        Path("model/model.safetensors").unlink()
        torch.save(model.state_dict(), "model/pytorch_model.bin")
    if layout == "prequantized":
        config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        directory = "quantized"
        hf.AutoModelForCausalLM.from_pretrained("model", quantization_config=config, device_map="cpu").save_pretrained(
            directory
        )
    tiny_models.build_tokenizer().save_pretrained(directory)
    assert compute_relative_error(*extract_both(directory, TEXTS[:12])) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "options"), [("LORA", {}), ("LORA", {"use_dora": True}), ("LN_TUNING", {})])
@pytest.mark.exhaustive
def test_streamed_adapter_equals_peft_model(kind, options, llama):
    peft_model = build_peft_model(kind, **options)
    peft_model.save_pretrained("adapter")
    activations = probing.extract(llama, TEXTS, adapter="adapter", execution="streamed", **OPTIONS)
    expected = probing.extract(peft_model, TEXTS, tokenizer=tiny_models.build_tokenizer())
    assert compute_relative_error(activations, expected) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_streaming_rejects_adapter_that_modifies_base_weights(llama):
    build_peft_model(init_lora_weights="pissa").save_pretrained("adapter")
    with pytest.raises(ProbingError, match=r"model.execution=streamed.*pissa"):
        probing.extract(llama, TEXTS, adapter="adapter", execution="streamed")


@pytest.mark.parametrize("precision", ["fp32", "nf4", "int8"])
@pytest.mark.exhaustive
def test_streamed_run_has_identity_and_fingerprint_of_resident_run(precision, device):
    directory = tiny_models.save_model("model", hidden_size=64, intermediate_size=128)
    options = {"precision": precision, "accelerator": device, "layers": [1], "C": 1, "resamples": 100}
    streamed, resident = (
        probing.probe(directory, TEXTS[:20], GEOGRAPHY.label[:20], execution=name, cache_dir=name, **options)
        for name in ("streamed", "resident")
    )
    assert streamed.summary["model"] == resident.summary["model"]
    assert streamed.summary["identity"] == resident.summary["identity"]
    predictions = resident.predict(resident.predictions.text, execution="streamed")
    assert predictions.probability.tolist() == pytest.approx(resident.predictions.probability.tolist(), abs=1e-3)


def test_streamed_model_answers_question(llama):
    options = {"question": "{text} So:", "answers": ["the", "in"], "classes": ["true", "false"], "zero_shot": True}
    streamed, resident = (
        probing.probe(llama, TEXTS, GEOGRAPHY.label[:60], execution=name, cache_dir=name, C=1, **options, **OPTIONS)
        for name in ("streamed", "resident")
    )
    assert streamed.summary["baselines"] == resident.summary["baselines"]


def test_streaming_reads_later_blocks_once_and_holds_two(loaded_modules, monkeypatch):
    directory, counts, load_weights = (
        tiny_models.save_model("model", num_hidden_layers=8),
        [],
        WeightStream.load_weights,
    )

    def count_loaded_blocks(self, module):
        load_weights(self, module)
        counts.append(sum(not next(block.parameters()).isnan().any() for block in self._blocks))

    monkeypatch.setattr(WeightStream, "load_weights", count_loaded_blocks)
    probing.probe(directory, TEXTS, GEOGRAPHY.label[:60], execution="streamed", C=1, **OPTIONS)
    assert [loaded_modules.count(f"model.layers.{layer}") for layer in range(2, 8)] == [1] * 6, "including the hash"
    assert max(counts) == 2 and "lm_head" not in loaded_modules


def test_auto_streams_only_model_that_exceeds_memory(loaded_modules, layer_major_layers):
    directory = tiny_models.save_model("model", num_hidden_layers=24)  # 0.85 MB, of which a block has 0.03
    resident = probing.extract(directory, TEXTS, max_memory_gb=0.002, cache_dir="resident", **OPTIONS)
    assert not loaded_modules
    streamed = probing.extract(directory, TEXTS, max_memory_gb=0.0005, **OPTIONS)
    assert compute_relative_error(streamed, resident) < 1e-4
    assert sum(layer == 23 for layer, _ in layer_major_layers) > 1, "the hidden states do not fit in one chunk"


def test_model_that_neither_fits_nor_streams_is_rejected(llama):
    with pytest.raises(ProbingError, match=r"GB is free.*Streaming its weights requires"):
        probing.extract(llama, TEXTS, max_memory_gb=1e-5)
    with pytest.raises(ProbingError, match="GB is free"):
        probing.extract(llama, TEXTS, max_memory_gb=1e-4, execution="resident")


def test_streaming_names_missing_weight():
    model = tiny_models.build_model()
    state_dict = {key: value for key, value in model.state_dict().items() if "layers.2.mlp.up_proj" not in key}
    model.save_pretrained("model", state_dict=state_dict)
    tiny_models.build_tokenizer().save_pretrained("model")
    with pytest.raises(ProbingError, match=r"layers\.2\.mlp\.up_proj\.weight"):
        probing.extract("model", TEXTS, execution="streamed")


def test_streaming_rejects_preloaded_model_and_device_map(llama):
    with pytest.raises(ProbingError, match="execution"):
        probing.extract(tiny_models.build_model(), TEXTS, tokenizer=tiny_models.build_tokenizer(), execution="streamed")
    with pytest.raises(ProbingError, match=r"model\.device_map"):
        probing.extract(llama, TEXTS, execution="streamed", device_map="auto")


def test_chunk_is_halved_after_running_out_of_memory(llama, monkeypatch):
    run_layer = LayerMajorPass.run_layer

    def run_at_most_three_batches(self, layer):
        if layer == 1 and len(self._batches) > 3:
            raise torch.OutOfMemoryError
        run_layer(self, layer)

    monkeypatch.setattr(LayerMajorPass, "run_layer", run_at_most_three_batches)
    assert compute_relative_error(*extract_both(llama)) < 1e-4


def test_interrupted_streaming_resumes_after_last_chunk(llama, monkeypatch, layer_major_layers):
    monkeypatch.setattr(executor, "get_max_chunk_tokens", lambda _: 140)
    start_pass, pass_sizes = executor.BatchExecutor._start_pass, []

    def interrupt_second_pass(self, batches):
        pass_sizes.append(sum(len(batch.indices) for batch in batches))
        if len(pass_sizes) == 2:
            raise KeyboardInterrupt
        return start_pass(self, batches)

    monkeypatch.setattr(executor.BatchExecutor, "_start_pass", interrupt_second_pass)
    with pytest.raises(KeyboardInterrupt):
        probing.extract(llama, TEXTS, execution="streamed", cache_dir="streamed", **OPTIONS)
    assert compute_relative_error(*extract_both(llama)) < 1e-4
    assert pass_sizes[0] + sum(pass_sizes[2:]) == len(TEXTS)


def extract_until_killed(model_directory, cache_directory):
    """Stream chunks of 140 tokens, and send SIGKILL to this process in the middle of the third one."""
    run_layer, layers = LayerMajorPass.run_layer, []

    def run_layer_or_kill(self, layer):
        layers.append(layer)
        if layers.count(1) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        run_layer(self, layer)

    LayerMajorPass.run_layer, executor.get_max_chunk_tokens = run_layer_or_kill, lambda _: 140
    probing.extract(model_directory, TEXTS, execution="streamed", cache_dir=cache_directory, **OPTIONS)


@pytest.mark.exhaustive
def test_killed_streaming_resumes_from_cache(llama, tmp_path, monkeypatch):
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=extract_until_killed, args=(llama, tmp_path / "streamed"))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    row_counts, start_pass = [], executor.BatchExecutor._start_pass

    def count_rows(self, batches):
        row_counts.extend(len(batch.indices) for batch in batches)
        return start_pass(self, batches)

    monkeypatch.setattr(executor.BatchExecutor, "_start_pass", count_rows)
    assert compute_relative_error(*extract_both(llama)) < 1e-4
    assert 0 < sum(row_counts) < len(TEXTS)
