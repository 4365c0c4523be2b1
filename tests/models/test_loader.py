"""Model loading, and the error messages for models that cannot be loaded."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

import probing
from probing import ProbingError
from probing.models.loading import loader, placement, repository
from tests.helpers.tiny_models import TEXTS, build_model, compute_relative_error, save_model


def test_missing_directory_error_names_setting():
    with pytest.raises(ProbingError, match=r"no/such/directory.*model\.name"):
        probing.extract("./no/such/directory", TEXTS)


def test_gated_model_error_names_login_command(monkeypatch):
    def raise_gated_error(*args, **kwargs):
        raise GatedRepoError("Access is restricted.", response=Mock(status_code=403, headers={}))

    monkeypatch.setattr(repository, "hf_hub_download", raise_gated_error)
    with pytest.raises(ProbingError, match=r"google/gemma-2b is gated.*hf auth login"):
        probing.extract("gemma2b", TEXTS)


def test_remote_code_runs_only_with_trust_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model_directory, marker_path = tmp_path / "custom", tmp_path / "executed"
    save_model(model_directory)
    (model_directory / "custom.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(marker_path)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text()) | {"model_type": "custom", "auto_map": auto_map}
    config_path.write_text(json.dumps(config))
    with pytest.raises(ProbingError, match="trust_remote_code=true"):
        probing.extract(model_directory, TEXTS)
    assert not marker_path.exists()
    assert probing.extract(model_directory, TEXTS, trust_remote_code=True).shape == (3, len(TEXTS), 32)
    assert marker_path.exists()


def test_checkpoint_with_missing_weight_is_rejected(tmp_path):
    weights_path = Path(save_model(tmp_path / "model"), "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(weights_path).items() if "1.mlp.up_proj" not in name}
    save_file(weights, weights_path)
    with pytest.raises(ProbingError, match=r"weight .*1\.mlp\.up_proj"):
        probing.extract(weights_path.parent, TEXTS)


def test_directory_without_tokenizer_is_rejected():
    build_model("qwen2").save_pretrained("model")
    with pytest.raises(ProbingError, match="tokenizer"):
        probing.extract("model", TEXTS)


def test_memory_error_lists_precisions_that_fit(llama, monkeypatch):
    loader.clear_model_cache()
    monkeypatch.setattr(placement, "get_free_bytes", lambda device: 3.1 * build_model().num_parameters())
    with pytest.raises(ProbingError, match=r"Use precision=bf16 .*precision=int8 .*precision=nf4 .*device_map=auto"):
        probing.extract(llama, TEXTS, precision="fp32", execution="resident")


@pytest.mark.parametrize("end_offset", [0, 5, 5000, -10])
@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
def test_truncated_weight_file_raises(filename, end_offset):
    model_directory = Path(save_model("model"))
    weights_path = model_directory / filename
    if filename.endswith(".bin"):
        torch.save(load_file(model_directory / "model.safetensors"), weights_path)
        (model_directory / "model.safetensors").unlink()
    weights_path.write_bytes(weights_path.read_bytes()[:end_offset])
    with pytest.raises(ProbingError, match=r"truncated or corrupt|files are complete"):
        probing.extract(model_directory, TEXTS)


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json"])
def test_truncated_json_file_raises(filename):
    path = Path(save_model("model"), filename)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ProbingError, match="files are complete"):
        probing.extract("model", TEXTS)


@pytest.mark.parametrize("model_name", ["empty_directory", "organization/model-GGUF"])
def test_repository_without_config_raises(model_name, monkeypatch):
    Path("empty_directory").mkdir()
    error = RemoteEntryNotFoundError("Not found.", response=Mock(status_code=404, headers={}))
    monkeypatch.setattr(repository, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(ProbingError, match=rf"{model_name} .*config\.json"):
        probing.extract(model_name, TEXTS)


def test_device_map_does_not_change_activations(llama, device):
    options = {"precision": "fp32", "accelerator": device}
    activations = probing.extract(llama, TEXTS, device_map="auto", cache_dir="device_map_cache", **options)
    assert compute_relative_error(activations, probing.extract(llama, TEXTS, **options)) < 1e-5
