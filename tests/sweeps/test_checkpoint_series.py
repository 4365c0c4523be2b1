"""Tests of comparisons between weights: checkpoints, adapters, untrained models and their directions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import probing
from probing.config.schema import ModelConfig
from probing.models.loading import loader
from probing.runtime.files import hash_json
from probing.sweeps.sweep import Sweep
from probing.sweeps.training_steps import parse_training_step
from tests.helpers import tiny_models
from tests.helpers.adapters import build_peft_model
from tests.helpers.synthetic import fit_synthetic_run

ROWS = tiny_models.GEOGRAPHY[:100]
FAST_OPTIONS = {"C": 1, "resamples": 100}


def get_plotted_section_names(sweep):
    return [section.name for section in sweep.sections if section.panels]


@pytest.mark.exhaustive
def test_checkpoint_heatmap_shows_concept_learned_in_training(run_command):
    """The label is the equality of two characters, which is not a linear function of their embeddings."""
    rng, tokenizer, model = (
        np.random.default_rng(0),
        tiny_models.build_tokenizer(),
        tiny_models.build_model(initializer_range=0.05),
    )
    letters = np.array(list("#$%&*+;@"))

    def sample_examples(row_count):
        first, is_same = rng.integers(8, size=row_count), rng.random(row_count) < 0.5
        second = np.where(is_same, first, (first + rng.integers(1, 8, size=row_count)) % 8)
        texts = ["".join([*rng.choice(letters, 2), *pair, "="]) for pair in zip(letters[first], letters[second])]
        return texts, is_same

    optimizer, steps = torch.optim.AdamW(model.parameters(), 3e-3), [0, 5, 100, 400]
    for step in range(steps[-1] + 1):
        if step in steps:
            model.save_pretrained(f"checkpoint-{step}")
            tokenizer.save_pretrained(f"checkpoint-{step}")
        texts, is_same = sample_examples(96)
        logits = model(torch.tensor(tokenizer(texts).input_ids)).logits[:, -1]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor(is_same) + 10).backward()
        optimizer.step()

    pd.DataFrame(dict(zip(("text", "label"), sample_examples(300)))).to_csv("pairs.csv")
    names = ",".join(f"checkpoint-{step}" for step in steps)
    run_command("train", "-m", f"model.name={names}", "dataset.path=pairs.csv", "probe.C=1", "hydra.sweep.dir=sweep")
    page = Path("sweep/report.html").read_text()
    assert 'id="training"' in page and 'id="rq2"' not in page
    assert sorted(pd.read_csv("sweep/summary.csv").step) == steps
    figure = probing.compare("sweep").plot()
    figure.draw_without_rendering()
    heatmap_axes = figure.axes[0]
    assert [label.get_text() for label in heatmap_axes.get_yticklabels()] == ["0", "5", "100", "400"]
    scores = heatmap_axes.images[0].get_array()
    assert scores[0].max() < 0.75 and scores[-1].max() > scores[0].max() + 0.15


def test_lora_adapter_and_merged_weights_give_equal_curves(llama):
    peft_model = build_peft_model()
    peft_model.save_pretrained("checkpoint-10")
    peft_model.merge_and_unload().save_pretrained("merged")
    tiny_models.build_tokenizer().save_pretrained("merged")
    labels = ROWS.text.str.len() > 36
    base, lora, merged = (
        probing.probe(name, ROWS.text, labels, ROWS.city, adapter=adapter, **FAST_OPTIONS)
        for name, adapter in ((llama, None), (llama, "checkpoint-10"), ("merged", None))
    )
    assert lora.layers.accuracy.tolist() == merged.layers.accuracy.tolist()
    np.testing.assert_allclose(lora.layers.objective, merged.layers.objective, rtol=1e-3)
    assert not np.allclose(lora.layers.objective, base.layers.objective, rtol=1e-2)
    sweep = probing.compare([merged, lora, base])._sweep
    assert [list(series) for series in sweep.checkpoint_series] == [["base", "10"]]
    assert get_plotted_section_names(sweep) == ["training", "weights"]


def make_run_with_weight_names(**names):
    run = fit_synthetic_run()
    model = ModelConfig(**{"name": "org/m", "id": "m", **names})
    return replace(run, config=replace(run.config, model=model), model=replace(run.model, revision=hash_json(names)))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"revision": "step143000"}, 143000),
        ({"revision": "stage1-step1000-tokens5B"}, 1000),
        ({"name": "/runs/epoch3/lr/global_step_20/"}, 20),
        ({"name": "out/ckpt_2k/hf"}, 2000),
        ({"name": "out/500"}, 500),
        ({"name": "out/checkpoint-5", "adapter": "lora/checkpoint-70"}, 70),
        ({"name": "/runs/step3/models/pythia-70m", "revision": "v1.10"}, None),
    ],
)
def test_parse_training_step_reads_most_specific_name(names, expected):
    step = parse_training_step(make_run_with_weight_names(**names))
    assert (step and step.number) == expected


def test_checkpoint_series_are_split_by_lineage_and_sorted_numerically():
    runs = {
        str(revision): make_run_with_weight_names(revision=revision)
        for revision in ("step1000", None, "step512", "step64")
    }
    runs |= {
        name: make_run_with_weight_names(name=name, id="x")
        for name in ("a/checkpoint-10", "a/checkpoint-9", "b/checkpoint-9", "b/final")
    }
    step_labels = sorted(map(list, Sweep(runs, {}).checkpoint_series))
    assert step_labels == [["64", "512", "1,000", "final"], ["9", "10"], ["9", "final"]]


@pytest.mark.parametrize(
    ("overrides", "section_name"),
    [
        ({"template": "So {text}"}, "prompt"),
        ({"chat_template": True}, "prompt"),
        ({"seed": 1}, "weights"),
        ({"num_hidden_layers": 4}, "rq2"),
    ],
)
def test_sweep_selects_section_for_varying_attribute(overrides, section_name):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = "<user>{{ messages[0].content }}</s>"
    model_options, options = ({}, overrides) if section_name == "prompt" else (overrides, {})
    results = [
        probing.probe(model, ROWS.text, ROWS.label, tokenizer=tokenizer, **FAST_OPTIONS, **run_options)
        for model, run_options in ((tiny_models.build_model(), {}), (tiny_models.build_model(**model_options), options))
    ]
    sweep = probing.compare(results)._sweep
    assert get_plotted_section_names(sweep) == [section_name]
    assert bool(sweep.sections.sizes.differences) == (section_name == "rq2")
    assert bool(sweep.sections.weights.differences) == (section_name == "weights")


@pytest.mark.exhaustive
@pytest.mark.drawn
def test_cosines_and_transfer_matrix_match_reference(llama):
    tables = {
        "truth": ROWS,
        "length": tiny_models.GEOGRAPHY[200:300].assign(label=lambda rows: rows.text.str.len() > 36),
    }
    for name, table in tables.items():
        table[["text", "label"]].to_csv(f"{name}.csv")
    truth, length = (
        probing.probe(
            llama, table.text, table.label, transfer=[f"{transfer_name}.csv"], **FAST_OPTIONS, **{"dataset.name": name}
        )
        for (name, table), transfer_name in zip(tables.items(), reversed(tables))
    )
    comparison = probing.compare([truth, length])
    pairs = [(truth.direction(layer).numpy(), length.direction(layer).numpy()) for layer in range(3)]
    expected = [first @ second / np.linalg.norm(first) / np.linalg.norm(second) for first, second in pairs]
    np.testing.assert_allclose(comparison.cosines.cosine, expected, atol=1e-6)

    title, matrix = comparison._sweep.transfer_matrices[0]
    transfer_auc = roc_auc_score(tables["length"].label, truth.predict(tables["length"].text).probability)
    assert title.startswith("AUC") and matrix["truth"]["length"] == pytest.approx([transfer_auc], abs=1e-3)
    assert matrix["truth"]["truth"] == pytest.approx(
        [roc_auc_score(truth.predictions.label, truth.predictions.probability)]
    )
    comparison.save("sweep")
    assert len(pd.read_csv("sweep/cosines.csv")) == 3 and 'id="cosines-figure"' in Path("sweep/report.html").read_text()


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.drawn
@pytest.mark.exhaustive
def test_untrained_baseline_matches_model_with_seeded_random_weights(loaded_model_names, is_loaded):
    model = tiny_models.build_model(seed=7) if is_loaded else tiny_models.save_model("model", seed=7)
    options = {
        "labels": ROWS.text.str.len() > 36,
        "tokenizer": tiny_models.build_tokenizer(),
        "seed": 3,
        "accelerator": "cpu",
        **FAST_OPTIONS,
    }
    rng_state = torch.random.get_rng_state()
    result = probing.probe(model, ROWS.text, untrained=True, mdl=True, **options)
    assert torch.equal(torch.random.get_rng_state(), rng_state)
    assert not (is_loaded and loader._model_cache)
    expected = probing.probe(tiny_models.build_model(seed=3), ROWS.text, **options)
    curve = expected.layers[expected.summary["metric"]].tolist()
    assert result.summary["baselines"]["untrained"] == result.layers.untrained.tolist() == curve
    margin = result.summary["peak"]["lead_over_untrained"]["value"]
    assert margin == pytest.approx(result.summary["peak"]["value"] - expected.summary["peak"]["value"])
    assert "untrained" in [finding["kind"] for finding in result.summary["findings"]], "the probed model is also random"
    assert "Untrained model" in result.plot().axes[0].get_legend_handles_labels()[1]
    assert probing.load(result.save("run")).summary == result.summary
    assert all(Path(f"run/figures/{name}.png").exists() for name in ("learning", "monitoring"))
