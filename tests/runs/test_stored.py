"""Tests that runs stored by earlier releases still load. Never regenerate a directory in tests/stored."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load, save
from tokenizers import processors

import probing
from probing.models.wrapper import ModelWrapper
from probing.runs.migrations import format_1_probes
from tests.helpers import tiny_models
from tests.runs.stored_runs import flatten_json

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(STORED_DIRECTORY.glob("format*")), ids=lambda directory: directory.name)
def stored_directory(request):
    return shutil.copytree(request.param, Path("stored"))


def load_format_1_run(model, overrides):
    """Load the format 1 run with the fingerprint of `model`, and with `overrides` applied to its probe metadata."""
    path = shutil.copytree(STORED_DIRECTORY / "format1" / "run", Path("run")) / "probes.safetensors"
    results = json.loads(Path("run/results.json").read_text())
    results["model"]["fingerprint"] = format_1_probes.compute_sampled_fingerprint(ModelWrapper(model))
    Path("run/results.json").write_text(json.dumps(results))
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {key: json.dumps(value) for key, value in overrides.items()}
    path.write_bytes(save(load(path.read_bytes()), metadata))
    return probing.load("run")


def test_load_matches_stored_tables(stored_directory):
    result = probing.load(stored_directory / "run")
    pd.testing.assert_frame_equal(result.layers, pd.read_csv(stored_directory / "run" / "layers.csv"))
    assert (result.predictions.prediction == result.predictions.label).mean() == result.summary["peak"]["value"]


def test_report_renders_run_and_parent_directory(stored_directory, run_command):
    peak = f"{probing.load(stored_directory / 'run').summary['peak']['value']:.3f}"
    for directory in (stored_directory / "run", stored_directory):
        run_command("report", directory)
        assert peak in (directory / "report.html").read_text()


def test_apply_reproduces_stored_probabilities(stored_directory, run_command):
    run_command(
        "apply",
        stored_directory / "run",
        stored_directory / "run" / "predictions.csv",
        "--model",
        stored_directory / "model",
        "-o",
        "scores.csv",
    )
    expected = pd.read_csv(stored_directory / "run" / "predictions.csv").probability
    pd.testing.assert_series_equal(pd.read_csv("scores.csv").probability, expected, atol=1e-4)


def test_bootstrap_samples_reproduce_stored_intervals(stored_directory):
    result = probing.load(stored_directory / "run")
    assert result._run.curve.peak.compute_interval().tolist() == result.summary["peak"]["interval"]
    assert result._run.curve.scores.compute_interval()[:, 0].tolist() == pytest.approx(
        result.layers.accuracy_low.tolist()
    )


def test_load_rejects_newer_format_version(stored_directory):
    results = stored_directory / "run" / "results.json"
    results.write_text(json.dumps(json.loads(results.read_text()) | {"format_version": 99}))
    with pytest.raises(probing.ProbingError, match="format_version=99"):
        probing.load(stored_directory / "run")


def test_format_2_preserves_all_results():
    run = STORED_DIRECTORY / "format2" / "run"
    expected, loaded = json.loads((run / "results.json").read_text()), probing.load(run).summary
    assert all(expected[name] for name in ("causal", "transfer", "learning_curve", "findings"))
    del expected["format_version"]
    assert flatten_json(expected).items() <= flatten_json(loaded).items()


def test_format_2_preserves_directions_training_hashes_and_held_out_logits():
    result, directory = probing.load(STORED_DIRECTORY / "format2" / "run"), STORED_DIRECTORY / "format2" / "model"
    arrays = load((STORED_DIRECTORY / "format2" / "run" / "probes.safetensors").read_bytes())
    assert result.direction(1).tolist() == arrays["mean_difference"][1, 0].tolist()

    texts = tiny_models.GEOGRAPHY.text[:160:2]  # The rows of the stored run.
    attrs = result.evaluate(texts, [True, False] * 40, model=directory).attrs
    assert (attrs["rows"], attrs["rows_left_out"]) == (32, 48)

    threshold = result.predict(texts, model=directory, false_positive_rate=0.1).threshold[0]
    assert threshold == pytest.approx(0.729843, abs=1e-6)  # The output of release 0.2.0.


@pytest.mark.parametrize(
    ("family", "overrides", "changed_setting"),
    [
        ("llama", {"site": "mlp_output"}, None),
        ("gemma2", {"site": "mlp_input"}, None),
        ("gemma2", {"site": "mlp_output"}, "site=mlp_output"),
        ("granite", {"site": "attention_output"}, "site=attention_output"),
        ("llama", {"position": "text_last", "template": "{city}: {text}"}, None),
        ("llama", {"position": "text_last", "template": "{text} {city}"}, "position=text_last"),
        ("llama", {"position": "text_mean", "template": "{city}: {text}"}, "position=text_mean"),
        ("llama", {"chat_template": "<user>{{ messages[0].content | trim }}</s>"}, None),
        ("llama", {"chat_template": "[INST] {{ messages[0].content | trim }} [/INST]"}, "chat template"),
        ("llama", {"chat_template": "{{ strftime_now('%Y') }}{{ messages[0].content }}"}, "chat template"),
    ],
)
def test_format_1_predict_rejects_changed_extraction(family, overrides, changed_setting):
    model, tokenizer = tiny_models.build_model(family, hidden_size=16), tiny_models.build_tokenizer()
    tokenizer.chat_template = overrides.get("chat_template")
    result = load_format_1_run(model, overrides | {"chat_template": "chat_template" in overrides})
    with (
        pytest.raises(probing.ProbingError, match=rf"0\.1\.0.*{changed_setting}") if changed_setting else nullcontext()
    ):
        assert len(result.predict(tiny_models.GEOGRAPHY[:2], model=model, tokenizer=tokenizer)) == 2


@pytest.mark.parametrize(("position", "text"), [("text_last", "Oslo "), ("text_mean", "in  Oslo")])
def test_format_1_predict_rejects_whitespace_only_token(position, text):
    model, tokenizer = tiny_models.build_model(hidden_size=16), tiny_models.build_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)  # As in RoBERTa.
    result = load_format_1_run(model, {"position": position, "template": "{text}"})
    assert len(result.predict(["The city"], model=model, tokenizer=tokenizer)) == 1
    with pytest.raises(probing.ProbingError, match=rf"0\.1\.0.*position={position}.*whitespace-only"):
        result.predict([text], model=model, tokenizer=tokenizer)


def test_predict_rejects_model_with_different_weights(stored_directory):
    with pytest.raises(probing.ProbingError, match="its weights"):
        probing.load(stored_directory / "run").predict(["A text."], model=tiny_models.save_model("other", seed=5))
