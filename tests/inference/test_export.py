"""Exported probes, with the `Result` that they come from as the reference."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import probing
from probing import ProbingError
from probing.runtime.checksums import load_and_verify, serialize_with_checksum
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations
from tests.runs.stored_runs import KINDS, MODEL_DIRECTORY, get_run_directory, read_evaluation_data

ROWS, NEW_TEXTS = tiny_models.GEOGRAPHY[:60], tiny_models.GEOGRAPHY.text[60:70].tolist()


@pytest.fixture(scope="module")
def result(llama):
    labels = ROWS.label.map({True: "safe", False: "unsafe"})
    return probing.probe(llama, ROWS.text, labels, ROWS.city, template="Claim: {text}", C=1, resamples=100)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_exported_probe_of_stored_run_predicts_like_the_run(kind):
    result, texts = probing.load(get_run_directory(kind)), read_evaluation_data(kind)[0][:4]
    layer = result.card["layers"][0]
    probe = probing.load_probe(result.export_probe("probe.safetensors", layer))
    assert probe.best_layer == layer and probe.card["layers"] == [layer]
    pd.testing.assert_frame_equal(
        probe.predict(texts, model=MODEL_DIRECTORY), result.predict(texts, layer, model=MODEL_DIRECTORY)
    )


def test_file_has_no_rows_hashes_or_paths(result, llama):
    model = result._run.model
    fingerprint = replace(model.fingerprint_parts, config={"vision_tower": json.dumps(llama), "hidden_size": "32.0"})
    content = (
        probing.Result(replace(result._run, model=replace(model, fingerprint_parts=fingerprint)))
        .export_probe("probe.safetensors")
        .read_bytes()
    )
    summary = result.summary
    private = [*ROWS.city, *Path(llama).parts[-3:-1], summary["identity"], summary["dataset"]["hash"]]
    assert [value for value in private if value.encode() in content] == []
    assert not any(key.tobytes() in content for key in result._run.arrays.trained)
    with safe_open("probe.safetensors", "np") as file:
        assert sorted(file.keys()) == ["bias", "held_out_negatives", "weight"]
        assert (np.diff(file.get_tensor("held_out_negatives")) >= 0).all()
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
    # These names are part of the stored format.
    assert (
        metadata.items()
        >= {
            "file_type": "concept-depth exported probe",
            "format_version": 3,
            "model": None,
            "template": "Claim: {text}",
            "classes": ["unsafe", "safe"],
            "layer_count": 3,
            "hidden_size": 32,
            "is_positive_class_guessed": True,
            "false_positive_rate": None,
            "threshold": None,
        }.items()
    )


@pytest.mark.parametrize(("revision", "expected"), [("a" * 40, "org/model"), ("a" * 32, None), (None, None)])
def test_only_a_hub_id_is_exported(result, revision, expected):
    model = replace(
        result._run.model, name="org/model", revision=revision, adapter="/home/me/lora", adapter_revision="b" * 32
    )
    probe = probing.load_probe(probing.Result(replace(result._run, model=model)).export_probe("probe.safetensors"))
    assert (probe.card["model"], probe.card["adapter"]) == (expected, None)
    with pytest.raises(ProbingError, match="adapter=" if expected else "model="):
        probe.predict(NEW_TEXTS)


def test_exported_probe_keeps_threshold_and_verifies_model(result, llama, run_command):
    with pytest.raises(ProbingError, match="positive="):
        result.export_probe("probe.safetensors", false_positive_rate=0.2)
    run_command("export", result.save("run"), "probe.safetensors", "--false-positive-rate", 0.2, "--positive", "safe")
    expected = result.predict(NEW_TEXTS, false_positive_rate=0.2, positive="safe")
    shutil.rmtree("run")
    probe, moved_model = probing.load_probe("probe.safetensors"), shutil.copytree(llama, "moved")
    pd.testing.assert_frame_equal(probe.predict(NEW_TEXTS, model=moved_model), expected)
    assert probe.card["threshold"] == pytest.approx(expected.threshold[0])
    assert probe.predict(NEW_TEXTS, model=llama, false_positive_rate=0.5).threshold[0] < expected.threshold[0]
    pd.testing.assert_frame_equal(probe.score_tokens(NEW_TEXTS, model=llama), result.score_tokens(NEW_TEXTS))

    pd.DataFrame({"text": NEW_TEXTS, "label": "safe"}).to_csv("new.csv", index=False)
    run_command("apply", "probe.safetensors", "new.csv", "--model", llama, "-o", "scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv")[expected.columns], expected, atol=1e-5)
    run_command("apply", "probe.safetensors", "new.csv", "--model", llama, "--tokens", "-o", "tokens.html")
    assert "safe" in Path("tokens.html").read_text()
    with pytest.raises(SystemExit, match="--label"):
        run_command("apply", "probe.safetensors", "new.csv", "--model", llama, "--label", "label")

    other_model, tokenizer = tiny_models.build_model(seed=1), tiny_models.build_tokenizer()
    with pytest.raises(ProbingError, match="weights"):
        probe.predict(NEW_TEXTS, model=other_model, tokenizer=tokenizer)
    with pytest.raises(ProbingError, match="weights"), probe.monitor(other_model, tokenizer=tokenizer):
        pass


def test_probe_on_activations_keeps_rank_scale_without_their_hash():
    activations, _ = make_planted_activations(100)
    result = probing.fit_probes(
        activations, activations[2, :, 0].exp().numpy(), task="regression", scale="rank", C=1, resamples=100
    )
    probe = probing.load_probe(result.export_probe("probe.safetensors"))
    assert result.card["revision"] and probe.card["revision"] is None
    pd.testing.assert_frame_equal(probe.predict(activations), result.predict(activations))


def test_invalid_files_are_rejected_and_never_overwritten(result):
    path = result.export_probe("probe.safetensors")
    content, (arrays, metadata) = path.read_bytes(), load_and_verify(path, has_checksum=True)
    for invalid_content, message in [
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (content[:100], "corrupted"),
        (serialize_with_checksum(arrays, {**metadata, "format_version": "4"}), "Upgrade"),
        ((get_run_directory("kfold") / "probes.safetensors").read_bytes(), "not an exported probe"),
    ]:
        path.write_bytes(invalid_content)
        with pytest.raises(ProbingError, match=message):
            probing.load_probe(path)
        with pytest.raises(ProbingError, match="exists"):
            result.export_probe(path)
        assert path.read_bytes() == invalid_content
    with pytest.raises(ProbingError, match="no file"):
        probing.load_probe(".")
