"""Tests of runs on generated responses, from Python and from the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import probing
from probing import ProbingError
from probing.analysis.token_scores import iter_response_records
from probing.config.settings import get_settings
from probing.generation.sequences import DecodingRules
from tests.helpers import tiny_models
from tests.helpers.tiny_models import build_model, build_tokenizer

CITIES = tiny_models.GEOGRAPHY.city.unique()[:60].tolist()
TEMPLATE = "The city of {text}"
OPTIONS = {"template": TEMPLATE, "max_new_tokens": 3, "C": 1, "resamples": 100, "layers": [1]}
OVERRIDES = ["generation.max_new_tokens=3", "probe.C=1", "resamples=100", "layers=[1]", f"dataset.template={TEMPLATE}"]


def grade_by_length(prompt, response, reference):
    return len(response) % 2 == 0


def get_findings(result):
    return {finding["kind"]: finding["text"] for finding in result.summary["findings"]}


@pytest.fixture(scope="module")
def model():
    return build_model(max_position_embeddings=512)


@pytest.fixture(scope="module")
def result(model):
    return probing.probe_responses(
        model, CITIES, grader=grade_by_length, metric="auc", tokenizer=build_tokenizer(), **OPTIONS
    )


@pytest.fixture(scope="module")
def questions(result):
    """Return prompts whose references accept the model's greedy response in about half of the rows."""
    responses = result.responses.response
    is_correct = (responses.index % 2 == 0) & responses.str.contains("[a-z]")
    references = [["zzz", text] if correct else "zzz" for text, correct in zip(responses, is_correct)]
    return pd.DataFrame({"text": CITIES, "answer": references, "is_correct": is_correct})


def test_responses_table_has_labels_and_log_probabilities(result, model):
    table, tokenizer = result.responses, build_tokenizer()
    assert table.prompt.tolist() == CITIES and table.row.tolist() == list(range(len(CITIES)))
    assert table.label.tolist() == [len(text) % 2 == 0 for text in table.response]
    ids, prompt_ids = table.token_ids[7], tokenizer(TEMPLATE.format(text=CITIES[7])).input_ids
    logits = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1].detach()
    values = logits.log_softmax(1)[range(len(ids)), ids]
    actual = table.loc[7, ["first_log_probability", "mean_log_probability", "min_log_probability"]]
    np.testing.assert_allclose(actual.astype(float), [values[0], values.mean(), values.min()], atol=1e-4)
    cut_off_count = (table.finish_reason == "length").sum()
    assert get_findings(result)["cut_off_responses"].startswith(f"{cut_off_count} of 60 ")
    assert result.summary["seconds"]["generate"] > 0 and result.card["position"] == "response_last"


def test_saved_run_keeps_responses_and_stored_names(result):
    loaded = probing.load(result.save("run"))
    pd.testing.assert_frame_equal(loaded.responses, result.responses)
    assert loaded.predictions.response.tolist() == result.responses.response[result.predictions.row].tolist()
    assert list(pd.read_csv("run/responses.csv")) == [
        *("row", "sample", "prompt", "response", "reference", "label"),
        *("first_log_probability", "mean_log_probability", "min_log_probability", "finish_reason", "token_ids"),
    ]
    expected_spec = {"max_new_tokens": 3, "stop": ["\n"], "temperature": 0.0, "sample_count": 1, "seed": 0}
    assert loaded.card["generation"] == expected_spec


def test_predict_generates_and_scores_responses(result):
    expected = result.predictions
    actual = result.predict(expected.text.set_axis(expected.row))
    assert actual.response.tolist() == expected.response.tolist() and actual.index.equals(pd.Index(expected.row))
    np.testing.assert_allclose(actual.probability, expected.probability, atol=1e-3)


def test_evaluate_grades_new_responses(result):
    prompts = tiny_models.GEOGRAPHY.city.unique()[50:90]
    scores, predictions = result.evaluate(prompts, None, grader=grade_by_length), result.predict(prompts)
    is_new = ~np.isin(prompts, np.delete(CITIES, result.predictions.row))
    labels = predictions.response.map(len) % 2 == 0
    assert scores.attrs["rows"] == is_new.sum() < len(prompts)
    assert scores.auc[0] == pytest.approx(roc_auc_score(labels[is_new], predictions.probability[is_new]), abs=1e-6)
    with pytest.raises(ProbingError, match="grader"):
        result.evaluate(prompts, prompts)


def test_log_probability_baseline_reads_confidence_and_grader_enters_identity(result, model):
    table = result.responses
    is_confident = dict(zip(table.prompt, table.mean_log_probability > table.mean_log_probability.median()))
    confidence_result = probing.probe_responses(
        model,
        CITIES,
        grader=lambda prompt, *_: is_confident[prompt],
        metric="auc",
        tokenizer=build_tokenizer(),
        **OPTIONS,
    )
    summary = confidence_result.summary
    baseline, margin = summary["baselines"]["log_probability"], summary["peak"]["lead_over_log_probability"]
    assert baseline > 0.9 > result.summary["baselines"]["log_probability"]
    assert margin["value"] == pytest.approx(summary["peak"]["value"] - baseline)
    assert "log-probability baseline" in get_findings(confidence_result)["log_probability"]
    assert get_settings(confidence_result._run.config) == get_settings(result._run.config)
    assert summary["dataset"]["hash"] == result.summary["dataset"]["hash"]
    assert summary["identity"] != result.summary["identity"]


def test_scan_shares_responses_and_keeps_samples_in_one_group(model, monkeypatch):
    built_responses, build_response = [], DecodingRules.build_response
    monkeypatch.setattr(
        DecodingRules, "build_response", lambda *arguments: built_responses.append(1) or build_response(*arguments)
    )
    prompt_result, response_result = probing.scan(
        model,
        CITIES[:30],
        position=["prompt_last", "response_all"],
        grader=lambda prompt, response, reference: "a" in response,
        generation="sample",
        sample_count=3,
        tokenizer=build_tokenizer(),
        **OPTIONS,
    ).results
    assert len(built_responses) == 90 and prompt_result.responses.equals(response_result.responses)
    assert set(prompt_result.predictions.groupby("row").size()) == {3}
    assert (prompt_result.predictions.groupby("row").probability.nunique() == 1).all()
    assert "conflicting_labels" not in get_findings(prompt_result)
    predictions = response_result.predict(pd.Series(CITIES[:2], ["a", "b"]))
    assert predictions.index.tolist() == list("aaabbb")
    assert predictions.response.tolist() == response_result.responses.response[:6].tolist()
    assert (response_result.save("run") / "report.html").exists()


@pytest.mark.exhaustive
def test_text_baselines_see_response_only_up_to_probed_token(model, monkeypatch):
    from probing.pipeline import sections

    visible_texts, score_baselines = [], sections.score_baselines
    monkeypatch.setattr(
        sections,
        "score_baselines",
        lambda *arguments: visible_texts.append(arguments[2]) or score_baselines(*arguments),
    )
    tokenizer, cities = build_tokenizer(), CITIES[:20]
    comparison = probing.scan(
        model,
        cities,
        [0, 1] * 10,
        position=["prompt_last", "response_first"],
        generation="greedy",
        tokenizer=tokenizer,
        **OPTIONS,
    )
    table = comparison.results[0].responses
    assert table.label.tolist() == [0, 1] * 10 and set(visible_texts[0].texts) == set(cities)
    assert set(visible_texts[1].texts) == {
        f"{city} {tokenizer.decode(ids[0])}".rstrip() for city, ids in zip(cities, table.token_ids)
    }


@pytest.mark.exhaustive
def test_chat_model_responds_after_generation_prompt(model):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<user>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
    )
    conversations = [[{"role": "user", "content": city}] for city in CITIES[:20]]
    options = {"tokenizer": tokenizer, "generation": "greedy", **OPTIONS, "template": "{text}"}
    chat_result = probing.probe(model, conversations, [0, 1] * 10, **options)
    inputs = tokenizer.apply_chat_template(conversations[3], add_generation_prompt=True, return_tensors="pt")
    assert chat_result.responses.token_ids[3] == model.generate(**inputs, max_new_tokens=3)[0, -3:].tolist()
    assert chat_result.card["generation"]["stop"] == []
    with pytest.raises(ProbingError, match="row 0: the conversation ends with an assistant message"):
        chat_result.predict([[*conversations[0], {"role": "assistant", "content": "Denmark"}]])


def test_uneven_labels_and_empty_responses_are_reported(model):
    options = {"tokenizer": build_tokenizer(), **OPTIONS}
    with pytest.raises(ProbingError, match=r"60 of 60 responses have the label False, for example row 0: .* 'zzz'"):
        probing.probe_responses(model, CITIES, ["zzz"] * 60, **options)
    uneven = probing.probe_responses(
        model, CITIES, grader=lambda prompt, *_: prompt in CITIES[:3], stop=list(" aeiou"), **options
    )
    findings, empty_count = get_findings(uneven), (uneven.responses.response.str.strip() == "").sum()
    assert findings["dominant_label"].startswith("57 of 60 responses have the label False, for example row")
    assert empty_count and findings["empty_responses"].startswith(f"{empty_count} of 60 ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"references": None}, "requires references"),
        ({"references": ["Peru"] * 59 + [None]}, "row 59: the reference '' has no word"),
        ({"grader": "numeric"}, "row 0: the reference 'Peru' has no number"),
        ({"grader": "custom"}, "requires a function"),
        ({"grader": "similar"}, "is not one of"),
        ({"generation": "none"}, "generation=greedy"),
        ({"temperature": 0.5}, "requires generation=sample"),
        ({"stop": [""]}, "non-empty string"),
        ({"noise": "half"}, "cannot be combined with noise"),
        ({"task": "regression"}, "needs numbers"),
        ({"metric": "r2"}, "metric=r2 is invalid"),
        ({"position": "answer_last"}, "text or prompt or response"),
    ],
)
def test_invalid_options_raise_before_weights_load(llama, loaded_model_names, options, message):
    with pytest.raises(ProbingError, match=re.escape(message)):
        probing.probe_responses(llama, CITIES, **{"references": ["Peru"] * 60, **options})
    assert not loaded_model_names


def test_encoder_raises_before_weights_load(loaded_model_names):
    with pytest.raises(ProbingError, match="requires a causal language model"):
        probing.probe_responses(tiny_models.save_model("bert", "bert"), CITIES, ["Peru"] * 60)
    assert not loaded_model_names


def test_commands_grade_transfer_and_apply(questions, train, run_command, llama, loaded_model_names, capsys):
    questions[:40].to_json("train.jsonl", orient="records", lines=True)
    questions[40:].to_json("new.jsonl", orient="records", lines=True)
    overrides = ["dataset.path=train.jsonl", "dataset.reference=answer", "transfer=[new.jsonl]", *OVERRIDES]
    with pytest.raises(SystemExit, match="Add generation=greedy"):
        train(*overrides[:2])
    overrides += ["generation=greedy", "generation.grader=exact"]
    run_command("extract", f"model.name={llama}", *overrides)
    results = train(*overrides)
    assert results["cache_hit"] and len(loaded_model_names) == 1
    assert probing.load("run").responses.label.tolist() == questions.is_correct[:40].tolist()
    assert re.search(r"Log-probability +[\d.]+ +the probe (beats|does not beat) it", capsys.readouterr().out)
    assert 'id="responses-table"' in Path("run/report.html").read_text()

    run_command("apply", "run", "new.jsonl", "-o", "scores.csv")
    scores = pd.read_csv("scores.csv")
    expected_auc = roc_auc_score(questions.is_correct[40:], scores.probability)
    assert results["transfer"][0]["auc"]["scores"][0] == pytest.approx(expected_auc, abs=1e-6)
    assert f"{expected_auc:.3f}" in capsys.readouterr().out and "response" in scores


@pytest.mark.exhaustive
def test_sweep_compares_positions_and_pools_seeds(questions, run_command, llama):
    questions.to_json("train.jsonl", orient="records", lines=True)
    overrides = ["dataset.path=train.jsonl", "dataset.reference=answer", "generation=greedy", *OVERRIDES]
    axes = ["position=prompt_last,response_first", "seed=0,1", "hydra.sweep.dir=sweep"]
    run_command("train", "-m", f"model.name={llama}", *overrides, *axes)
    results = [json.loads(path.read_text()) for path in Path("sweep").glob("*/results.json")]
    shards = [json.loads(path.read_text()) for path in Path("cache/responses").rglob("*.json")]
    assert len(results) == 4 and sum(map(len, shards)) == len(questions)
    assert pd.read_csv("sweep/summary.csv").log_probability.notna().all()
    assert "Log-probability" in Path("sweep/report.html").read_text()


@pytest.mark.exhaustive
def test_samples_work_with_regression_subgroups_erasure_and_untrained_baseline(llama):
    is_long = pd.Series([len(city) > 7 for city in CITIES], name="is_long")
    options = {"generation": "sample", "sample_count": 2, "position": "response_first", **OPTIONS}
    analyses = {"covariates": is_long, "subgroups": is_long, "erasure": True, "untrained": True, "split": "kfold"}
    result = probing.probe_responses(
        llama, CITIES, grader=lambda prompt, response, _: len(response), task="regression", **options, **analyses
    )
    assert result.responses.label.tolist() == result.responses.response.map(len).tolist()
    assert sorted(result.subgroups.rows) == sorted(2 * is_long.value_counts())
    assert np.isfinite([*result.summary["erasure"]["loss_increase"], *result.summary["baselines"]["untrained"]]).all()


@pytest.mark.parametrize(("position", "sample_count"), [("prompt_all", 1), ("response_all", 2)])
def test_score_tokens_pools_the_same_tokens_as_predict(model, position, sample_count):
    options = {"generation": "sample", "sample_count": sample_count, "position": position, "search_folds": 2, **OPTIONS}
    pooled_result = probing.probe(model, CITIES[:30], [0, 1] * 15, tokenizer=build_tokenizer(), **options)
    table, expected = pooled_result.score_tokens(CITIES[30:33]), pooled_result.predict(CITIES[30:33])
    sequences = table.groupby(["row", "sample"] if sample_count > 1 else "row")
    assert table.row.unique().tolist() == [0, 1, 2] and ("sample" in table) == (sample_count > 1)
    np.testing.assert_allclose(sequences.sequence_probability.first(), expected.probability, atol=1e-4)
    np.testing.assert_allclose(sequences.contribution.sum(), 1, atol=1e-5)
    assert not table.contribution[(table.part == "response") != (position == "response_all")].any()


def test_token_page_shows_and_marks_the_response(llama, run_command):
    options = {"generation": "greedy", "position": "last", "search_folds": 2, **OPTIONS}
    last_result, text = probing.probe(llama, CITIES[:30], [0, 1] * 15, **options), CITIES[0]
    table, response_ids = last_result.score_tokens(text), last_result.responses.token_ids[0]
    prompt_ids = build_tokenizer()(TEMPLATE.format(text=text)).input_ids
    assert (table.part == "response").tolist() == [False] * len(prompt_ids) + [True] * len(response_ids)
    assert table.probability.iloc[-1] == pytest.approx(last_result.predict(text).probability[0], abs=1e-4)

    last_result.save("run")
    pd.DataFrame({"text": [text]}).to_csv("new.csv")
    run_command("apply", "run", "new.csv", "--tokens", "-o", "tokens.html")
    marked_indices = re.findall(r'data-token="(\d+)" class="[^"]*probed"', Path("tokens.html").read_text("utf-8"))
    assert marked_indices == [str(len(table) - 1)]


def test_each_token_of_a_multibyte_character_covers_that_character():
    prefix_texts = [" S", " S\ufffd", " Sã", " São", " São"]
    records = list(iter_response_records(0, 10, prefix_texts, ["ĠS", "Ã", "£", "o", "<pad>"]))
    assert [record.token for record in records] == [" S", "ã", "ã", "o", "<pad>"]
    assert [(record.start, record.end) for record in records] == [(0, 2), (2, 3), (2, 3), (3, 4), (4, 4)]
    assert [record.prompt_end for record in records] == [12, 13, 13, 14, 14]
