"""Tests for word-level labels: loading, extraction, the baseline, the control task and predictions."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probing
from probing import ProbingError
from probing.config.presets import build_config
from probing.config.schema import DatasetConfig
from probing.data.io.sources import read_table
from probing.data.preparation import prepare_data
from probing.extraction import executor
from tests.helpers import tiny_models
from tests.helpers.datasets import get_labels, load_dataset, sort_by_source_index, write_file
from tests.helpers.word_tokenizers import REFERENCE_POOLING, WORDS, tokenizer  # noqa: F401

SENTENCES = [text.rstrip(".").split() for text in tiny_models.GEOGRAPHY.text[:80]]
TAGS = [
    [
        "name" if word[0].isupper() and index else "short" if len(word) < 3 else "long"
        for index, word in enumerate(words)
    ]
    for words in SENTENCES
]
TREEBANK = """# newdoc id = a
# text = I don't #
1\tI\tI\tPRON\tPRP\tCase=Nom|Number=Sing\t2\tnsubj\t_\t_
2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
2\tdo\tdo\tAUX\tVBP\t_\t0\troot\t_\t_
3\tn't\tnot\tPART\tRB\t_\t2\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\t_\t_\t_\t_\t_\t_
4\t#\t#\tSYM\t"\t_\t2\tpunct\t_\t_

1\tNew York\t_\tPROPN\tNNP\tNumber=Plur\t0\troot\t_\t_
2\t_\t_\tSYM\tNFP\t_\t1\tpunct\t_\t_
"""


def write_jsonl(name="words.jsonl", sentences=SENTENCES, tags=TAGS):
    pd.DataFrame({"tokens": sentences, "label": tags}).to_json(name, orient="records", lines=True)
    return name


@pytest.mark.parametrize(
    "content", [TREEBANK, "\ufeff" + TREEBANK.replace("\n", "\r\n"), TREEBANK.replace("\n\n", "\n")]
)
def test_conllu_reader_loads_words_labels_and_groups(content):
    name = write_file(content, "treebank.conllu")
    examples = sort_by_source_index(load_dataset(name))
    assert examples.get_span_texts().tolist() == ["I", "do", "n't", "#", "New York", "_"]
    assert examples.texts.tolist() == ["I don't #"] * 4 + ["New York _"] * 2
    assert get_labels(examples) == ["PRON", "AUX", "PART", "SYM", "PROPN", "SYM"]
    assert len(set(examples.groups)) == 2 and len(set(load_dataset(name, group="document").groups)) == 1
    assert get_labels(load_dataset(name, label="deprel")) == ["nsubj", "root", "advmod", "punct", "root", "punct"]
    number_examples = sort_by_source_index(load_dataset(name, label="feats.Number"))
    assert (get_labels(number_examples), number_examples.unlabelled_count, number_examples.texts[0]) == (
        ["Sing", "Plur"],
        4,
        "I don't #",
    )


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (TREEBANK, "feats.Numbr", "no column 'feats.Numbr'.*feats.Number"),
        (TREEBANK.replace("2\tdo\tdo", "2 do do"), "upos", "line 5: .*10 .*fields, got 8"),
        (TREEBANK.replace("3\tn't", "5\tn't"), "upos", "line 6: .*ID 3 .*'5'"),
        (TREEBANK.replace("3\tn't", "x\tn't"), "upos", "line 6: .*'x'"),
        (TREEBANK.replace("2-3", "3-2"), "upos", "line 4: .*'3-2'"),
        (TREEBANK.replace("advmod", "advmod\t_"), "upos", "line 6: .*10 .*fields, got 11"),
        (TREEBANK.replace("\n\n", "\n\n\n").replace("New York", ""), "upos", "row 11: word 1 is empty"),
    ],
)
def test_invalid_conllu_error_names_line_or_column(content, label, message):
    with pytest.raises(ProbingError, match=message):
        load_dataset(write_file(content, "treebank.conllu"), label=label)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("id", [["1", "2", "3", "4"], ["1", "2"]]),
        ("head", [["2", "0", "2", "2"], ["0", "1"]]),
        ("feats", [["Case=Nom|Number=Sing", None, None, None], ["Number=Plur", None]]),
        ("misc.SpaceAfter", [[None] * 4, ["No", None]]),
        ("newdoc id", ["a", None]),
        ("document", ["a", "a"]),
    ],
)
def test_conllu_reader_returns_fields_and_comments_as_strings(column, expected):
    content = TREEBANK.replace("Plur\t0\troot\t_\t_", "Plur\t0\troot\t_\tSpaceAfter=No")
    table = read_table(write_file(content, "treebank.conllu"), [column], DatasetConfig(), ".")
    assert table[column].tolist() == expected


def test_conllu_multiword_token_starts_sentence_without_blank_line():
    tokens = [("1", "Go"), ("1-2", "don't"), ("1", "do"), ("2", "n't")]
    content = "".join(f"{token_id}\t{form}" + "\t_" * 8 + "\n" for token_id, form in tokens)
    table = read_table(write_file(content, "treebank.conllu"), ["form"], DatasetConfig(), ".")
    assert table.form.droplevel(0).to_dict() == {1: ["Go"], 2: ["do", "n't"]}


def test_per_word_group_column_is_rejected():
    with pytest.raises(ProbingError, match=r"lemma.* word"):
        load_dataset(write_file(TREEBANK, "treebank.conllu"), group="lemma")


def test_word_lists_hash_identically_across_formats():
    datasets = pytest.importorskip("datasets")
    names, expected = ["short", "name", "long"], load_dataset(write_jsonl())
    assert get_labels(expected) == [tag for tags in TAGS for tag in tags]
    pd.DataFrame({"text": SENTENCES, "label": TAGS}).to_parquet("words.parquet")
    Path("words.json").write_text(json.dumps({"words": SENTENCES, "label": TAGS}))
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "label": datasets.List(datasets.ClassLabel(names=names)),
    }
    columns = {"tokens": SENTENCES, "label": [list(map(names.index, tags)) for tags in TAGS]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk("hub")
    write_jsonl("reversed.jsonl", SENTENCES[::-1], TAGS[::-1])
    for examples in (
        *map(load_dataset, ("words.parquet", "words.json", "reversed.jsonl")),
        load_dataset("hub", format="hub"),
    ):
        assert examples.content_hash == expected.content_hash
    pd.DataFrame({"text": SENTENCES, "label": TAGS}).to_csv("words.csv")
    with pytest.raises(ProbingError, match=r"row 2: .*JSON Lines"):
        load_dataset("words.csv")


@settings(max_examples=10)
@given(st.lists(WORDS, min_size=1, max_size=3), st.sampled_from(list(REFERENCE_POOLING)))
def test_word_activations_match_reference_at_word_offsets(tokenizer, sentences, pooling):
    model, expected = tiny_models.build_model("bert", vocab_size=len(tokenizer), hidden_size=8), []
    for words in sentences:
        encoded, start = tokenizer("Q: " + " ".join(words), return_offsets_mapping=True), 3
        hidden = tiny_models.compute_reference_activations(model, [encoded.input_ids], pool=lambda hidden: hidden)[:, 0]
        for word in words:
            token_indices = [
                index
                for index, (token_start, token_end) in enumerate(encoded.offset_mapping)
                if max(token_start, start) < min(token_end, start + len(word))
            ]
            if pooling == "first" and encoded.tokens()[token_indices[0]] == "▁":
                token_indices = token_indices[1:] or token_indices
            expected.append(hidden[:, REFERENCE_POOLING[pooling](token_indices)].mean(1))
            start += len(word) + 1
    activations = probing.extract(model, sentences, tokenizer=tokenizer, position=pooling, template="Q: {text}")
    assert tiny_models.compute_relative_error(activations.transpose(0, 1), torch.stack(expected)) < 1e-4


@pytest.mark.parametrize("noise", ["none", "paper"])
def test_each_sentence_is_forwarded_once(monkeypatch, noise):
    forwarded_ids, prepare_batch = [], executor.prepare_batch
    monkeypatch.setattr(
        executor,
        "prepare_batch",
        lambda *args: forwarded_ids.extend({bytes(item.ids) for item in args[1]}) or prepare_batch(*args),
    )
    activations = probing.extract(
        tiny_models.build_model("bert"),
        SENTENCES,
        tokenizer=tiny_models.build_tokenizer(),
        noise=noise,
        token_budget=99,
    )
    assert len(forwarded_ids) == len(SENTENCES) and activations.shape[1] == sum(map(len, SENTENCES))


def test_word_probe_baseline_and_control_match_scikit_learn(llama):
    rng = np.random.default_rng(0)
    tags = [[tag if rng.random() < 0.9 else "long" for tag in sentence_tags] for sentence_tags in TAGS]
    result = probing.probe(llama, SENTENCES, tags, C=1)
    config = build_config({"dataset": {"path": write_jsonl(tags=tags)}})
    data = prepare_data(load_dataset("words.jsonl"), config)
    examples, (split,) = data.rows, data.splits
    assert sorted(examples.source_indices[split.test]) == result.predictions.row.tolist()
    assert not set(examples.sentence_indices[split.train]) & set(examples.sentence_indices[split.test])

    words, training_targets = (
        np.array([word.lower() for word in examples.get_span_texts()]),
        examples.targets[split.train],
    )
    class_counts_by_word, class_counts = defaultdict(Counter), Counter(training_targets)
    for word, target in zip(words[split.train], training_targets):
        class_counts_by_word[word][target] += 1
    baseline_predictions = [
        max(class_counts, key=lambda target: (class_counts_by_word[word][target], class_counts[target]))
        for word in words[split.test]
    ]
    assert result.summary["baselines"]["word_identity"] == pytest.approx(
        np.mean(baseline_predictions == examples.targets[split.test])
    )

    control = pd.Series(
        training_targets[np.r_[split.control_indices, split.test_control_indices]],
        words[np.r_[split.train, split.test]],
    )
    assert (control.groupby(level=0).nunique() == 1).all() and control.nunique() == 3
    activations = probing.extract(llama, SENTENCES)[1, examples.source_indices].numpy()
    for column, (train_targets, test_targets) in {
        "accuracy": (training_targets, examples.targets[split.test]),
        "control_accuracy": np.split(control.to_numpy(), [len(training_targets)]),
    }.items():
        reference_model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=999))
        score = reference_model.fit(activations[split.train], train_targets).score(
            activations[split.test], test_targets
        )
        assert result.layers[column][1] == pytest.approx(score, abs=1.01 / len(test_targets))

    refitted = probing.fit_probes(probing.extract(llama, SENTENCES), tags, texts=SENTENCES, C=1)
    assert refitted.layers.control_accuracy.tolist() == result.layers.control_accuracy.tolist()


@pytest.mark.parametrize("split", ["holdout", "kfold", ["test"] * 20 + ["train"] * 60])
def test_rare_word_classes_are_excluded_and_reported(llama, split):
    first_tag_overrides = {0: "rare0", 1: "rare1", 4: "tested", 5: "tested", 6: "tested"}
    tags = [
        [first_tag_overrides.get(index, sentence_tags[0]), *sentence_tags[1:]]
        for index, sentence_tags in enumerate(TAGS)
    ]
    result = probing.probe(llama, SENTENCES, tags, split=split, C=1, layers=[0])
    (finding,) = [entry["text"] for entry in result.summary["findings"] if entry["kind"] == "rare_classes"]
    assert "rare0, rare1" in finding and ("tested" in finding) == ("tested" not in result.card["classes"])
    class_count, word_count = (3, 5) if "tested" in finding else (2, 2)
    assert re.search(rf"\b{class_count} .*\b{word_count} words", finding)


@pytest.mark.parametrize(
    ("words", "tags", "options", "message"),
    [
        (["a", "b"], ["x"], {}, "row 80: .*2 words.* 1 labels"),
        (["a", "b"], "x", {}, "row 80: .*2 words.* no list"),
        (["a", " "], ["long"] * 2, {}, "row 80: word 2 is empty"),
        ([], [], {}, "row 80: the sentence is empty"),
        (["is"] * 99, ["long"] * 99, {"max_tokens": 60}, "row 80: .*max_tokens"),
        (["a"], ["long"], {"position": -2}, "position=-2"),
    ],
)
def test_invalid_word_input_error_names_row(llama, words, tags, options, message):
    with pytest.raises(ProbingError, match=message):
        probing.probe(llama, [*SENTENCES, words], [*TAGS, tags], **options)


def test_word_run_supports_transfer_and_prediction(train, run_command):
    transfer_sentences = [text.rstrip(".").split()[3:] for text in tiny_models.GEOGRAPHY.text[100:120]]
    write_jsonl(
        "other.jsonl",
        transfer_sentences,
        [["new", *["short"] * (len(words) - 2), "name"] for words in transfer_sentences],
    )
    results = train("dataset=file", f"dataset.path={write_jsonl()}", "transfer=[other.jsonl]", "probe.C=1")
    assert results["dataset"]["sentences"] == 80 and results["baselines"]["bag_of_words"] is None
    assert results["transfer"][0]["rows"] == sum(map(len, transfer_sentences)) - 20
    assert "Word identity" in Path("run/report.html").read_text()

    result, all_words = probing.load("run"), [word for words in SENTENCES for word in words]
    run_command("apply", "run", "words.jsonl", "-o", "scores.csv")
    joined_sentences = pd.Series([" ".join(words) for words in SENTENCES], range(5, 85))
    for scores in (pd.read_csv("scores.csv"), result.predict(SENTENCES), result.predict(joined_sentences)):
        predictions = result.predictions
        assert (
            scores.word.tolist() == all_words
            and scores.word.iloc[predictions.row].tolist() == predictions.word.tolist()
        )
        assert scores.probability.iloc[predictions.row].tolist() == pytest.approx(
            predictions.probability.tolist(), abs=1e-4
        )
    assert scores.index[-1] == 84


def test_word_lists_load_from_array_or_tokens_column(llama, run_command):
    words, tags = (np.array([sentence[:5] for sentence in lists]) for lists in (SENTENCES, TAGS))
    table = pd.DataFrame({"id": range(80), "tokens": words.tolist()})
    result, table_result = (probing.probe(llama, texts, tags, C=1, layers=[0]) for texts in (words, table))
    assert result.summary["identity"] == table_result.summary["identity"]
    table.assign(text="Not these.").to_json("both.jsonl", orient="records", lines=True)
    run_command("apply", result.save("run"), "both.jsonl", "-o", "scores.csv")
    for scores in (pd.read_csv("scores.csv"), result.predict(table.assign(text="Not these."))):
        assert scores.word.tolist() == words.ravel().tolist()


def test_word_regression_has_baseline_and_control(llama):
    result = probing.probe(llama, SENTENCES, [[len(word) for word in words] for words in SENTENCES], task="regression")
    assert 0 < result.summary["baselines"]["word_identity"] < 1
    assert result.layers.control_r2.notna().all()


def test_word_extraction_and_probing_match_across_devices(device):
    model, options = (
        tiny_models.build_model("bert"),
        {"tokenizer": tiny_models.build_tokenizer(), "C": 0.1, "resamples": 100},
    )
    activations = probing.extract(model, SENTENCES, tokenizer=tiny_models.build_tokenizer())
    hidden = tiny_models.compute_reference_activations(
        model, [tiny_models.build_tokenizer()(" ".join(SENTENCES[0])).input_ids], pool=lambda hidden: hidden
    )[:, 0]
    assert torch.cdist(activations[:, : len(SENTENCES[0])].double(), hidden.double()).amin(2).max() < 1e-3
    cpu_result = probing.probe(model, SENTENCES, TAGS, **options)
    assert (
        tiny_models.compute_relative_error(
            probing.extract(model.to(device), SENTENCES, tokenizer=tiny_models.build_tokenizer()), activations
        )
        < 1e-4
    )
    result = probing.probe(model, SENTENCES, TAGS, **options)
    assert result.layers.objective.tolist() == pytest.approx(cpu_result.layers.objective.tolist(), rel=1e-3)
