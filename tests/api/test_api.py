"""The public functions and `Result`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import probing
from probing import ProbingError
from probing.models.loading.loader import clear_model_cache
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations

DATA = tiny_models.GEOGRAPHY[:200]
TEXTS, LABELS, CITIES = DATA.text.tolist(), DATA.label.astype(int).tolist(), DATA.city.tolist()


def test_probe_accepts_lists_arrays_and_pandas_objects(llama):
    expected = probing.probe(llama, TEXTS, LABELS, CITIES).layers
    reversed_index = DATA.set_axis(range(199, -1, -1))
    for texts, labels, groups in [
        (np.array(TEXTS), np.array(LABELS, float), np.array(CITIES)),
        (reversed_index.text, DATA.label.map({True: "yes", False: "no"}), DATA.city.astype("category")),
        (DATA, torch.tensor(LABELS), DATA[["city"]]),
        (TEXTS[::-1], LABELS[::-1], CITIES[::-1]),
    ]:
        pd.testing.assert_frame_equal(probing.probe(llama, texts, labels, groups).layers, expected)


def test_probe_and_fit_probes_match_command_line(llama, train):
    DATA.to_csv("data.csv")
    results = train("dataset=file", "dataset.path=data.csv", "dataset.group=city", "protocol=paper", "seed=3")
    options = {"protocol": "paper", "seed": 3}
    assert probing.probe(llama, TEXTS, LABELS, CITIES, **options).summary["layers"] == results["layers"]
    activations = probing.extract(llama, TEXTS, **options)
    assert (
        probing.fit_probes(activations, LABELS, CITIES, texts=TEXTS, **options).summary["layers"] == results["layers"]
    )


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {"site": "mlp_output"}),
        ([n % 9 == 0 for n in range(200)], {}),
        ([min(n % 12, 2) for n in range(200)], {}),
        ([2.0 ** len(text) for text in TEXTS], {"task": "regression", "scale": "rank"}),
        ([len(text) for text in TEXTS], {"task": "regression", "scale": "log"}),
        (
            [("=cmd", "NA", "007")[n % 3] for n in range(200)],
            {"position": "text_mean", "classes": ["=cmd", "NA", "007"]},
        ),
        ([len(text) / 3 for text in TEXTS], {"task": "regression", "template": "Q: {text}?", "layers": [0, 2]}),
    ],
)
@pytest.mark.slow
def test_loaded_probes_reproduce_run_predictions(llama, labels, options, device):
    result = probing.probe(llama, TEXTS, labels, precision="fp32", accelerator=device, **options)
    loaded = probing.load(result.save("run"))
    pd.testing.assert_frame_equal(loaded.predictions, result.predictions, check_dtype=False)
    assert (loaded.summary, loaded.points) == (result.summary, result.points)
    predictions = loaded.predict(loaded.predictions.text)
    pd.testing.assert_frame_equal(
        predictions,
        result.predictions[predictions.columns],
        rtol=1e-3 * (options.get("scale") == "rank") + 1e-5,
        atol=1e-4,
        check_dtype=False,
    )


@pytest.mark.exhaustive
def test_apply_subprocess_reproduces_predictions_csv(train):
    train("dataset.limit=200")
    expected = pd.read_csv("run/predictions.csv")
    expected[["text"]].to_csv("new.csv", index=False)
    script = Path(sys.executable).with_name("probing-apply")
    subprocess.run([script, "run", "new.csv", "-o", "scores.csv"], check=True)
    columns = ["text", "prediction", "probability"]
    scores = pd.read_csv("scores.csv")
    assert scores.pop("error").isna().all() and not scores.pop("truncated").any()
    pd.testing.assert_frame_equal(scores, expected[columns], atol=1e-5)


@pytest.mark.slow
def test_stored_weights_apply_to_unstandardized_activations(llama):
    result = probing.probe(llama, TEXTS, LABELS, precision="fp32")
    stored = load_file(result.save("run") / "probes.safetensors")
    activations = tiny_models.compute_reference_activations(
        tiny_models.build_model(), tiny_models.build_tokenizer()(TEXTS[:9]).input_ids
    )
    expected = (activations[1] @ stored["weight"][1, 0] + stored["bias"][1, 0]).sigmoid()
    np.testing.assert_allclose(result.predict(TEXTS[:9], layer=1).probability, expected, atol=1e-4)


@pytest.mark.slow
def test_predict_rejects_changed_model_in_memory_or_on_disk(tmp_path):
    model_directory, tokenizer = tiny_models.save_model(tmp_path / "model"), tiny_models.build_tokenizer()
    result = probing.probe(model_directory, TEXTS, LABELS, precision="fp32")
    expected, loaded_model = result.predict(TEXTS), tiny_models.build_model()
    pd.testing.assert_frame_equal(result.predict(TEXTS, model=loaded_model, tokenizer=tokenizer), expected, atol=1e-4)
    loaded_model.model.layers[0].self_attn.v_proj.weight.data *= 1.01
    with pytest.raises(ProbingError, match="differ"):
        result.predict(TEXTS, model=loaded_model, tokenizer=tokenizer)
    with pytest.raises(ProbingError, match=r"bf16.*fp32"):
        result.predict(TEXTS, model=tiny_models.build_model().bfloat16(), tokenizer=tokenizer)
    tiny_models.save_model(model_directory, seed=1)
    with pytest.raises(ProbingError, match="differ"):
        result.predict(TEXTS)


@pytest.mark.slow
def test_fingerprint_ignores_randomly_initialized_weights(tmp_path):
    model_directory = tiny_models.save_model(tmp_path / "bert", "bert")  # The checkpoint has no pooler weights.
    result = probing.probe(model_directory, TEXTS, LABELS, precision="fp32")
    clear_model_cache()
    predictions = result.predict(result.predictions.text)
    np.testing.assert_allclose(predictions.probability, result.predictions.probability, atol=1e-4)


def test_fit_probes_keeps_layer_indices_of_subset():
    activations, labels = make_planted_activations()
    result = probing.fit_probes(activations[1:3], labels, layers=[2, 5], depth=10)
    assert (result.layers.depth.tolist(), result.best_layer, result.points.jump_point) == ([0.2, 0.5], 5, None)


def test_predict_reuses_preloaded_model():
    result = probing.probe(tiny_models.build_model("gpt2"), TEXTS, LABELS, tokenizer=tiny_models.build_tokenizer())
    np.testing.assert_allclose(
        result.predict(result.predictions.text).probability, result.predictions.probability, atol=1e-5
    )


def test_zero_shot_baseline_matches_next_token_logits(llama):
    model, tokenizer = tiny_models.build_model(), tiny_models.build_tokenizer()
    options = {"question": "{text} So:", "classes": [1, 0], "answers": ["#", "%"], "precision": "fp32"}
    result = probing.probe(llama, TEXTS, LABELS, zero_shot=True, **options)
    positive_id, negative_id = tokenizer.convert_tokens_to_ids(["#", "%"])
    logits = [model(**tokenizer(f"{text} So:", return_tensors="pt")).logits[0, -1] for text in result.predictions.text]
    answers = np.array([bool(row[positive_id] > row[negative_id]) for row in logits])
    assert 0 < answers.mean() < 1
    assert result.summary["baselines"]["zero_shot"] == np.mean(answers == result.predictions.label)


def test_predict_on_activations_matches_predict_on_texts(llama):
    result = probing.probe(llama, TEXTS, LABELS, layers=[1, 2])
    for activations in (probing.extract(llama, TEXTS[:6]), probing.extract(llama, TEXTS[:6], layers=[1, 2]).numpy()):
        pd.testing.assert_frame_equal(
            result.predict(activations, layer=1), result.predict(TEXTS[:6], layer=1), atol=1e-5
        )


def test_dotted_column_name_selects_nested_key(llama):
    nested = pd.DataFrame({"item": [{"stem": text} for text in TEXTS[:4]]})
    assert probing.extract(llama, nested, text="item.stem").equal(probing.extract(llama, TEXTS[:4]))


@pytest.mark.slow
def test_save_does_not_overwrite_other_run_or_user_files():
    first, second = (probing.fit_probes(*make_planted_activations(seed=seed)) for seed in (0, 1))
    before = (first.save("run") / "results.json").read_text()
    with pytest.raises(ProbingError, match="different run"):
        second.save("run")
    assert (first.save("run") / "results.json").read_text() == before
    Path("predictions.csv").write_text("user data")
    with pytest.raises(ProbingError, match=r"predictions\.csv"):
        first.save(".")
    assert json.loads(before, parse_constant=pytest.fail)["format_version"] == 3


def test_notebook_repr_contains_score_curve():
    result = probing.fit_probes(*make_planted_activations())
    assert result.plot().axes[0].lines[0].get_ydata().tolist() == result.layers.accuracy.tolist()
    assert "data:image/png" in result._repr_html_() and "Concept depth" in result._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: probing.extract(model, ["a", ""]), "row 1: .*empty"),
        (lambda model: probing.extract(model, ["a", None]), "row 1: .*empty"),
        (lambda model: probing.extract(model, [[5, 6], [7]]), "row 0: .* token ids"),
        (lambda model: probing.extract(model, torch.tensor([5, 6])), "token ids"),
        (lambda model: probing.extract(model, tiny_models.build_tokenizer()(TEXTS)), "token ids"),
        (lambda model: probing.extract(model, ["a", b"b"]), "row 1: .*bytes"),
        (lambda model: probing.extract(model, [("It rains.", "It is wet.")]), "row 0: .*list"),
        (lambda model: probing.extract(model, [object()]), "row 0: .*object"),
        (lambda model: probing.extract(model, [[{"role": "user", "content": "a"}]]), "chat template"),
        (lambda model: probing.extract(model, ["a", "\ud83d"]), "row 1: .* surrogate"),
        (lambda model: probing.extract(model, []), "0 values"),
        (lambda model: probing.extract(model, TEXTS, layers=[3]), "layers.*0 to 2"),
        (lambda model: probing.extract(model, TEXTS, sede=1), "sede.*seed"),
        (lambda model: probing.extract(model, TEXTS, noise="loud"), "noise=loud.*half, none, paper"),
        (lambda model: probing.probe(model, TEXTS, LABELS[1:]), "labels.*199.*200"),
        (lambda model: probing.probe(model, TEXTS, [np.nan, *LABELS[1:]]), "row 0: .*label"),
        (lambda model: probing.fit_probes(torch.ones(200, 4), LABELS), r"\[layers, rows, features\]"),
        (lambda model: probing.fit_probes(torch.full((1, 200, 4), torch.inf), LABELS), "layer 0, row 0"),
        (lambda model: probing.probe(model, DATA, LABELS, group="city"), "groups= and split="),
        (lambda model: probing.probe(model, TEXTS, LABELS, [0, 1] * 100, limit=10), "limit.*group"),
        (lambda model: probing.load("nowhere"), "nowhere.*results.json"),
    ],
)
def test_invalid_input_raises_before_model_loads(llama, loaded_model_names, call, message):
    with pytest.raises(ProbingError, match=message):
        call(llama)
    assert not loaded_model_names
