"""The effect of an STSA steering vector on the sentiment of SmolLM2-135M's text, rated by an independent classifier."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import transformers

import probing
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row

SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LAYER, STRENGTH = 15, 3.0
_PROMPTS = ["I thought the film was", "This movie is", "The acting in it was", "My opinion of the play: it is"]


def load_model_and_tokenizer() -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM, pad_token="<|endoftext|>")


def measure_positive_fraction(
    model: Any, tokenizer: Any, classifier: Any, intervention: AbstractContextManager[Any], samples_per_prompt: int
) -> float:
    """Generate continuations of `_PROMPTS` under `intervention`, and return the fraction classified as positive."""
    batch = tokenizer(_PROMPTS * samples_per_prompt, padding=True, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    with intervention:
        output_ids = model.generate(
            **batch, do_sample=True, top_k=20, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id
        )
    predictions = classifier(tokenizer.batch_decode(output_ids, skip_special_tokens=True))
    return sum(prediction["label"] == "POSITIVE" for prediction in predictions) / len(predictions)


def measure_steering_effects(
    row_count: int, samples_per_prompt: int, random_direction_count: int
) -> list[tuple[float, float]]:
    """Return the fractions of positive continuations at -STRENGTH and +STRENGTH, as one pair per direction.

    The first direction is fitted on STSA reviews. The others are random directions with the same norm.
    """
    model, tokenizer = load_model_and_tokenizer()
    classifier = transformers.pipeline("text-classification", SENTIMENT_CLASSIFIER, device="cpu")
    reviews = load_preset("stsa", row_count)[0]
    result = probing.probe(model, reviews.texts, reviews.targets, position="text_mean", layers=[LAYER])

    def steer_randomly(strength: float, seed: int) -> Any:
        direction = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(seed))
        steering_vector = strength * direction / direction.norm() * result.direction().norm()
        return model.model.layers[LAYER].register_forward_hook(lambda _, __, output: output + steering_vector)

    def measure_direction(strength: float, seed: int | None) -> float:
        intervention = result.steer(model, strength) if seed is None else steer_randomly(strength, seed)
        return measure_positive_fraction(model, tokenizer, classifier, intervention, samples_per_prompt)

    seeds = [None, *range(random_direction_count)]
    return [(measure_direction(-STRENGTH, seed), measure_direction(STRENGTH, seed)) for seed in seeds]


@torch.no_grad()
def measure_ablation_losses(row_count: int, held_out_count: int) -> dict[str, float]:
    """Return the next-token loss on held-out reviews without an edit, and with each of two directions ablated.

    The control direction is fitted on shuffled labels. If ablating it raises the loss, the edit is not specific.
    """
    model, tokenizer = load_model_and_tokenizer()
    reviews = load_preset("stsa", row_count + held_out_count)[0]
    order = np.random.default_rng(0).permutation(len(reviews.targets))
    texts, labels = np.array(reviews.texts)[order].tolist(), reviews.targets[order][held_out_count:]
    batch = tokenizer(texts[:held_out_count], padding=True, return_tensors="pt")
    target_ids = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    losses = {"none": model(**batch, labels=target_ids).loss.item()}
    for name, targets in (("STSA", labels), ("shuffled labels", np.random.default_rng(1).permutation(labels))):
        result = probing.probe(model, texts[held_out_count:], targets, position="text_mean", layers=[LAYER])
        with result.ablate(model):
            losses[name] = model(**batch, labels=target_ids).loss.item()
    return losses


def run_benchmark(repeat_count: int) -> None:
    title = f"Fraction of 100 continuations classified as positive, steered at layer {LAYER}"
    print_header(title, "Direction", "Strength -3", "Strength 3")
    for index, fractions in enumerate(
        measure_steering_effects(row_count=1000, samples_per_prompt=25, random_direction_count=5)
    ):
        print_row(f"random {index}" if index else "STSA", *fractions)
    print_header(f"Next-token loss on 50 held-out reviews, ablated at layer {LAYER}", "Direction", "Loss")
    for name, loss in measure_ablation_losses(row_count=300, held_out_count=50).items():
        print_row(name, loss)
