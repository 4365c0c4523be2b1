"""Generation and extraction of responses, against batched `generate` followed by a hooked forward pass."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import Tensor

import probing
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row, time_interleaved
from probing.api.inputs import parse_texts
from probing.config.presets import build_config_from_options
from probing.config.schema import Config
from probing.extraction.extractor import ActivationExtractor
from probing.generation.generator import generate_responses
from probing.models.loading.loader import ModelLoader
from probing.tokenization.spec import ExtractionSpec

CITY_TEMPLATE = "Q: In which country is Lyon?\nA: France\nQ: In which country is {text}?\nA:"
_MAX_NEW_TOKENS = 5
_BATCH_SIZES = (32, 128)
_EXPECTED_CORRECT_FRACTION, _MIN_LOG_PROBABILITY_AUC = 0.77, 0.90

type Outputs = tuple[list[str], Tensor]  # The responses, and the activations at their last tokens.


def run_probing(model: Any, tokenizer: Any, prompts: Sequence[str]) -> Outputs:
    """Run the generation and extraction stages with a loaded model, which has no cache."""
    config = build_config_from_options(SMOLLM, {"generation": "greedy", "max_new_tokens": _MAX_NEW_TOKENS})
    examples = parse_texts(prompts, ["text"], "text")
    spec = ExtractionSpec.from_config(config, examples, strip=False)
    extractor = ActivationExtractor.from_config(ModelLoader(config, model, tokenizer), spec, config)
    examples = generate_responses(extractor, examples)
    return [response.text for response in examples.responses], extractor.extract_activations(examples).to_tensor()


@torch.inference_mode()
def run_baseline(model: Any, tokenizer: Any, prompts: Sequence[str], batch_size: int) -> Outputs:
    """Generate in length-sorted batches that end at a line break, then run the backbone with hooks."""
    prompt_ids = tokenizer(list(prompts)).input_ids
    # End-of-sequence IDs are faster than `stop_strings`, which preprocesses the vocabulary.
    stop_ids = [tokenizer.eos_token_id, *(index for token, index in tokenizer.get_vocab().items() if "Ċ" in token)]
    order = sorted(range(len(prompts)), key=lambda index: len(prompt_ids[index]))
    texts, sequences = [""] * len(prompts), [[]] * len(prompts)
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        inputs = tokenizer.pad(
            {"input_ids": [prompt_ids[index] for index in indices]}, padding_side="left", return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            max_new_tokens=_MAX_NEW_TOKENS,
            do_sample=False,
            eos_token_id=stop_ids,
            pad_token_id=tokenizer.pad_token_id,
        )
        for index, ids in zip(indices, output[:, inputs.input_ids.shape[1] :].tolist()):
            texts[index] = tokenizer.decode(ids, skip_special_tokens=True).partition("\n")[0]
            length = next(
                count for count in range(1, 1 + len(ids)) if tokenizer.decode(ids[:count]).startswith(texts[index])
            )
            sequences[index] = prompt_ids[index] + ids[:length]
    return texts, _extract_last_tokens(model, tokenizer, sequences, min(_BATCH_SIZES))


def _extract_last_tokens(model: Any, tokenizer: Any, sequences: list[list[int]], batch_size: int) -> Tensor:
    activations = torch.empty(model.config.num_hidden_layers, len(sequences), model.config.hidden_size)

    def record_output(layer: int, _module: Any, _inputs: Any, hidden_states: Tensor) -> None:
        activations[layer, indices] = hidden_states[
            range(len(indices)), [len(sequences[index]) - 1 for index in indices]
        ]

    handles = [
        block.register_forward_hook(partial(record_output, layer)) for layer, block in enumerate(model.model.layers)
    ]
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        inputs = tokenizer.pad(
            {"input_ids": [sequences[index] for index in indices]}, padding_side="right", return_tensors="pt"
        )
        model.model(input_ids=inputs.input_ids, use_cache=False)
    for handle in handles:
        handle.remove()
    return activations


def compare_speed(model: Any, tokenizer: Any, prompts: Sequence[str], repeat_count: int) -> tuple[float, float]:
    """Return the seconds of `probing` and of the fastest baseline, after checking that their results are equal."""
    baselines = [partial(run_baseline, model, tokenizer, prompts, batch_size) for batch_size in _BATCH_SIZES]
    (seconds, (texts, activations)), *results = time_interleaved(
        repeat_count, partial(run_probing, model, tokenizer, prompts), *baselines
    )
    for _, (expected_texts, expected_activations) in results:
        error = ((activations - expected_activations).norm(dim=-1) / expected_activations.norm(dim=-1)).max()
        if texts != expected_texts or not error < 1e-4:
            raise SystemExit(f"The responses or their activations differ from the baseline's (relative error {error}).")
    return seconds, min(baseline_seconds for baseline_seconds, _ in results)


def check_city_recipe(model: Any, tokenizer: Any, cities: pd.DataFrame) -> None:
    """Probe the correctness of the answers, and check the labels and the baseline against their known values."""
    result = probing.probe_responses(
        model,
        cities.city,
        cities.correct_country,
        tokenizer=tokenizer,
        template=CITY_TEMPLATE,
        max_new_tokens=_MAX_NEW_TOKENS,
        position="response_first",
        layers=[28],
        split="kfold",
        metric="auc",
    )
    responses, summary = result.responses, result.summary
    first_token_auc = roc_auc_score(responses.label, responses.first_log_probability)
    baseline_auc = summary["baselines"]["log_probability"]
    print_header("Correct answers on Cities, layer 28", "Correct", "Probe AUC", "Baseline AUC", "First-token AUC")
    print_row(float(responses.label.mean()), summary["peak"]["value"], baseline_auc, float(first_token_auc))
    print(f"\n{result!r}")
    if abs(responses.label.mean() - _EXPECTED_CORRECT_FRACTION) > 0.01 or baseline_auc < _MIN_LOG_PROBABILITY_AUC:
        raise SystemExit("The fraction of correct answers or the log-probability baseline is wrong.")


def load_inputs() -> tuple[Any, Any, pd.DataFrame, dict[str, list[str]]]:
    """Return the model, its tokenizer, one row per city, and the prompts of each workload."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, pad_token="<|endoftext|>")
    load_preset("cities", 10)  # Downloads the file.
    cities = pd.read_csv(Path(Config().data_dir, "cities.csv")).drop_duplicates("city")
    workloads = {
        "Cities, with a shared prefix": [CITY_TEMPLATE.format(text=city) for city in cities.city],
        "STSA, without one": list(load_preset("stsa", 160)[0].texts),
    }
    return model, tokenizer, cities, workloads


def run_benchmark(repeat_count: int) -> None:
    model, tokenizer, cities, workloads = load_inputs()
    check_city_recipe(model, tokenizer, cities)
    print_header("Generation and extraction", "Prompts", "Rows", "probing (s)", "generate + hooks (s)", "Speedup")
    for name, prompts in workloads.items():
        seconds, baseline_seconds = compare_speed(model, tokenizer, prompts, repeat_count)
        print_row(name, len(prompts), seconds, baseline_seconds, baseline_seconds / seconds)
