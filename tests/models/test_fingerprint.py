"""Stored probes accept the model that they were trained on, however it is loaded, and reject every other model."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
    RobertaConfig,
)

import probing
from probing import ProbingError
from probing.models.fingerprint import find_changed_entry, get_config_entries, hash_tokenizer
from probing.models.weight_hash import get_weights_info
from probing.models.wrapper import ModelWrapper
from tests.helpers.tiny_models import GEOGRAPHY, build_model, build_tokenizer, save_model

EXAMPLES = GEOGRAPHY[:60]


@pytest.mark.parametrize("family", ["gpt2", "bert", "mixtral"])
@torch.no_grad()
def test_weight_hash_depends_on_every_parameter(family):
    model = build_model(family)
    previous_hashes = {get_weights_info(ModelWrapper(model)).hash}
    for name, weight in model.base_model.named_parameters():
        weight.view(-1)[7] += 1e-6
        weight_hash = get_weights_info(ModelWrapper(model)).hash
        assert weight_hash not in previous_hashes, name
        previous_hashes.add(weight_hash)


@pytest.mark.parametrize(
    "options",
    [{"load_in_8bit": True}, {"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}],
)
@torch.no_grad()
def test_quantized_weight_hash_depends_on_weights_but_not_on_forward_pass(options):
    model_directory = save_model("model", hidden_size=64, intermediate_size=128)
    model = AutoModelForCausalLM.from_pretrained(
        model_directory, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    )
    original_hash = get_weights_info(ModelWrapper(model)).hash
    logits = model(torch.tensor([[5, 6]])).logits
    assert get_weights_info(ModelWrapper(model)).hash == original_hash
    assert torch.equal(model(torch.tensor([[5, 6]])).logits, logits)
    model.model.layers[1].mlp.up_proj.weight.data.view(-1)[9] ^= 1
    assert get_weights_info(ModelWrapper(model)).hash != original_hash


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(
            pytest.param(family, marks=pytest.mark.exhaustive)
            for family in ("gemma2", "gpt2", "bert", "t5", "llava", "mixtral")
        ),
    ],
)
@pytest.mark.slow
def test_fingerprint_is_independent_of_loading_method(family):
    result = probing.probe(save_model("model", family), EXAMPLES.text, EXAMPLES.label, precision="fp32")
    tokenizer = AutoTokenizer.from_pretrained("model")
    tokenizer(["padded", "and truncated"], padding=True, truncation=True, max_length=2)  # mutates the backend's state
    expected = pytest.approx(result.predictions.probability.tolist(), abs=1e-3)
    for model in (build_model(family), AutoModel.from_pretrained("model")):
        model.config.use_cache, model.config.pad_token_id = False, 1
        predictions = result.predict(result.predictions.text, model=model, tokenizer=tokenizer)
        assert predictions.probability.tolist() == expected


@pytest.mark.parametrize(("config_class", "shifts_positions"), [(RobertaConfig, True), (LlamaConfig, False)])
def test_pad_token_id_affects_fingerprint_only_if_it_shifts_positions(config_class, shifts_positions):
    first, second = (get_config_entries(config_class(pad_token_id=token_id)) for token_id in (1, 2))
    assert bool(find_changed_entry(first, second)) == shifts_positions


@pytest.mark.parametrize("change", ["normalizer", "no bos", "merges", "added token"])
def test_tokenizer_hash_detects_change(change):
    tokenizer = build_tokenizer()
    if change == "normalizer":
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    elif change == "no bos":
        tokenizer.backend_tokenizer.post_processor = None
    elif change == "added token":
        tokenizer.add_tokens(["Bruges"])
    else:
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        del state["model"]["merges"][-1]
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer.from_str(json.dumps(state)))
    assert hash_tokenizer(tokenizer) != hash_tokenizer(build_tokenizer())


@pytest.mark.parametrize(
    "component",
    [
        "tokenizer",
        pytest.param("chat template", marks=pytest.mark.exhaustive),
        pytest.param("rope_parameters.rope_theta", marks=pytest.mark.exhaustive),
    ],
)
def test_changed_model_directory_is_rejected_by_train_and_predict(run_command, component):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "<user>{{ messages[0].content }}"
    tokenizer.save_pretrained(save_model("model"))
    arguments = "model.name=model", "model.chat_template=true", "dataset.limit=60", "hydra.run.dir=run"
    run_command("train", *arguments)
    if component == "tokenizer":
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    elif component == "chat template":
        tokenizer.chat_template += "</s>"
    else:
        config_path = Path("model/config.json")
        config_path.write_text(config_path.read_text().replace("10000.0", "500.0"))
    tokenizer.save_pretrained("model")
    with pytest.raises(SystemExit, match="different run"):
        run_command("train", *arguments)
    with pytest.raises(ProbingError, match=f"differ.* {component}"):
        probing.load("run").predict(["A text."])
