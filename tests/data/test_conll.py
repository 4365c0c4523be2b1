"""Tests for CoNLL-U surface text and documents, CoNLL column files, and the labels of words."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import probing
from probing import ProbingError
from probing.config.presets import build_config
from probing.config.schema import DatasetConfig
from probing.data.io.sources import read_table
from probing.data.transfer import LabelSchema, build_transfer_set, load_transfer_source
from tests.helpers import tiny_models
from tests.helpers.datasets import get_labels, load_dataset, sort_by_source_index, write_file
from tests.runs.stored_runs import MODEL_DIRECTORY, get_run_directory

NO_SPACE = "SpaceAfter=No"
FRENCH_TOKENS = [
    ("1", "L'", "DET", NO_SPACE),
    ("2", "eau", "NOUN", "_"),
    ("3-4", "du", "_", "_"),
    ("3", "de", "ADP", "_"),
    ("4", "le", "DET", "_"),
    ("4.1", "elided", "VERB", "_"),
    ("5", "jour", "NOUN", f"Gloss=day|{NO_SPACE}"),
    ("6", ".", "PUNCT", "_"),
]
NAMED_ENTITIES = (
    "-DOCSTART- -X- O\n\nEU NNP B-ORG\nrejects VBZ O\n\n# # O\n_ _ O\n\n-DOCSTART- -X- O\n\n#Peter NNP B-PER\n"
)


def format_sentence(tokens, *comments):
    lines = ["\t".join([token_id, form, "_", tag, *"_____", misc]) for token_id, form, tag, misc in tokens]
    return "\n".join([*comments, *lines]) + "\n\n"


def format_words(words, *comments):
    """Format `words` as a CoNLL-U sentence with a final period that follows no space."""
    tokens = [
        (str(word_id), word, "NAME" if word.istitle() else "OTHER", NO_SPACE if word_id == len(words) else "_")
        for word_id, word in enumerate([*words, "."], 1)
    ]
    return format_sentence(tokens, *comments)


def load_words(content, name="treebank.conllu", **settings):
    return sort_by_source_index(load_dataset(write_file(content, name), **settings))


@pytest.mark.parametrize(
    ("comments", "expected"),
    [
        ([], "L'eau du jour."),
        (["# text = L'eau\u00a0du  jour."], "L'eau\u00a0du  jour."),
        (["# text = The water of the day."], "L'eau du jour."),
        (["# text = L'eau du jour. Encore"], "L'eau du jour."),
    ],
)
def test_conllu_prompt_is_surface_text(comments, expected):
    examples = load_words(format_sentence(FRENCH_TOKENS, *comments))
    assert set(examples.texts) == {expected}
    assert examples.get_span_texts().tolist() == ["L'", "eau", "du", "du", "jour", "."]
    assert get_labels(examples) == ["DET", "NOUN", "ADP", "DET", "NOUN", "PUNCT"]


def test_words_that_concatenate_to_multiword_token_have_own_spans():
    tokens = [("1-2", "Don't", "_", NO_SPACE), ("1", "do", "AUX", "_"), ("2", "n't", "PART", "_"), ("3", "!", "X", "_")]
    examples = load_words(format_sentence(tokens))
    assert (examples.texts[0], examples.spans.tolist()) == ("Don't!", [[0, 2], [2, 5], [5, 6]])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text("aé北#_", min_size=1, max_size=3), st.booleans()), min_size=1, max_size=6))
def test_surface_spans_select_each_word(words):
    tokens, text, spans = [], "", []
    for word_id, (form, has_space) in enumerate(words, 1):
        tokens.append((str(word_id), form, "X", "_" if has_space else NO_SPACE))
        spans.append([len(text), len(text) + len(form)])
        text += form + " " * has_space
    for comments in ([], [f"# text = {text}"]):
        examples = load_words(format_sentence(tokens, *comments))
        assert (examples.texts[0], examples.spans.tolist()) == (text.rstrip(), spans)


def test_treebank_prompts_equal_text_comments_without_reading_them(find_paper_data):
    lines = Path(find_paper_data("en_ewt-ud-dev.conllu"), "en_ewt-ud-dev.conllu").read_text("utf-8").split("\n")
    name = write_file("\n".join(line for line in lines if not line.startswith("# text")), "treebank.conllu")
    texts = [sentence.text for sentence in read_table(name, ["text"], DatasetConfig(), ".").text]
    comments = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    assert texts == [" ".join(comment.split()) for comment in comments]


@pytest.mark.parametrize("token_range", ["3-9", "4-5", "2-4"])
def test_multiword_token_with_invalid_range_is_rejected(token_range):
    with pytest.raises(ProbingError, match=f"row 1: the multiword token {token_range}"):
        load_words(format_sentence(FRENCH_TOKENS).replace("3-4", token_range))


def test_word_spacing_spaces_joins_words():
    assert load_words(format_sentence(FRENCH_TOKENS), word_spacing="spaces").texts[0] == "L' eau de le jour ."


@pytest.mark.parametrize(
    ("training_name", "expected"), [("training.conllu", "L'eau du jour."), ("training.conll", "L' eau de le jour .")]
)
def test_transfer_uses_word_spacing_of_training_rows(training_name, expected):
    rows = load_words(format_words(["Oslo"]) if training_name.endswith("u") else NAMED_ENTITIES, training_name)
    dataset = DatasetConfig(path=write_file(format_sentence(FRENCH_TOKENS), "transfer.conllu"))
    assert set(load_transfer_source(dataset, rows, build_config({})).rows.texts) == {expected}


def test_format_2_probes_join_conllu_words_with_spaces(run_command):
    run_directory, words = get_run_directory("words"), ["Oslo", "is", "in", "Norway"]
    name = write_file(format_words(words), "new.conllu")
    run_command("apply", run_directory, name, "--model", MODEL_DIRECTORY, "-o", "scores.csv")
    scores = pd.read_csv("scores.csv")
    expected = probing.load(run_directory).predict([[*words, "."]], model=MODEL_DIRECTORY)
    assert set(scores.text) == {"Oslo is in Norway ."}
    assert scores.probability.tolist() == pytest.approx(expected.probability.tolist(), abs=1e-4)


def test_surface_probes_reproduce_their_test_predictions(train, run_command):
    sentences = [text.rstrip(".").split() for text in tiny_models.GEOGRAPHY.text[:40]]
    name = write_file("".join(map(format_words, sentences)), "treebank.conllu")
    train("dataset=file", f"dataset.path={name}", "probe.C=1")
    run_command("apply", "run", name, "-o", "scores.csv")
    result, scores = probing.load("run"), pd.read_csv("scores.csv")
    assert result.card["word_spacing"] == "surface" and set(scores.text) == set(tiny_models.GEOGRAPHY.text[:40])
    expected = result.predictions.probability.tolist()
    assert scores.probability[result.predictions.row].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("comment", ["# newdoc", "#newdoc", "# newdoc id = {}", "# newdoc_id = {}"])
def test_newdoc_comment_starts_document_that_other_files_do_not_share(comment):
    for name in ("train", "test"):
        sentences = [
            format_words([f"{name}{index}"], *[comment.format(f"{name}{index}")] * (index in (2, 3)))
            for index in range(5)
        ]
        write_file("".join(sentences), f"{name}.conllu")
    examples = sort_by_source_index(load_dataset(["train.conllu", "test.conllu"], group="document"))
    assert pd.factorize(examples.group_names)[0][::2].tolist() == [0, 0, 1, 2, 2, 3, 3, 4, 5, 5]


@pytest.mark.parametrize(
    "content",
    [
        NAMED_ENTITIES,
        NAMED_ENTITIES.replace(" ", "\t").replace("\n\n", "\n\t\n\n"),
        "\ufeff" + NAMED_ENTITIES.replace(" ", "   ").replace("\n", " \r\n"),
        NAMED_ENTITIES.replace("-DOCSTART- -X- O\n\n", "# newdoc\n# sent_id = 1\n").rstrip(),
    ],
)
def test_conll_reader_loads_words_labels_and_documents(content):
    examples = load_words(content, "entities.conll", group="document")
    assert examples.texts.tolist() == ["EU rejects"] * 2 + ["# _"] * 2 + ["#Peter"]
    assert get_labels(examples) == ["B-ORG", "O", "O", "O", "B-PER"]
    assert pd.factorize(examples.group_names)[0].tolist() == [0, 0, 0, 0, 1]
    assert get_labels(load_words(content, "entities.txt", format="conll", label="2")) == ["NNP", "VBZ", "#", "NNP"]


def test_conll_reader_selects_numbered_columns_and_keeps_spaces_between_tabs():
    examples = load_words("1\tNew York\tLOC\t-\n2\t_\tO\t-\n", "entities.conll", text="2", label="3")
    assert (examples.get_span_texts().tolist(), get_labels(examples)) == (["New York", "_"], ["LOC", "O"])


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a O\nNew York LOC\n", {}, "line 2: expected 2 fields .* got 3"),
        ("a O\n\nb\n", {}, "line 3: expected 2 fields .* got 1"),
        ("a O\n-DOCSTART- O\n", {}, "line 2: insert a blank line"),
        ("a\nb\n", {}, "no column 'label'"),
        ("a O\n", {"label": "3"}, "no column '3'"),
        ("O a\n", {"text": "2"}, "same column"),
        ("1 a O\n2 b O\n", {}, "word IDs.*dataset.text=2"),
        ("\n\n", {}, "0 rows"),
    ],
)
def test_invalid_conll_error_names_cause(content, settings, message):
    with pytest.raises(ProbingError, match=message):
        load_words(content, "entities.conll", **settings)


def test_tags_are_case_sensitive():
    content = "a Nc\nb NC\nc nc\nd V\ne V.\n"
    assert get_labels(load_words(content, "tags.conll")) == ["Nc", "NC", "nc", "V", "V."]
    assert get_labels(load_words(content, "tags.conll", classes=["NC", "V"])) == ["NC", "V"]
    schema = LabelSchema(by_word=True, classes=("NC", "V"), has_positive=False, has_excluded_classes=True)
    transfer_set = build_transfer_set(DatasetConfig(), load_words(content, "tags.conll"), schema)
    assert transfer_set.rows.get_span_texts().tolist() == ["b", "d"]


@pytest.mark.parametrize(("tags", "class_count"), [("1 1.0 2", 2), ("Yes yes no", 2), ("TRUE true x", 2)])
def test_numeric_and_boolean_tags_are_normalized(tags, class_count):
    assert len(load_words("".join(f"a {tag}\n" for tag in tags.split()), "tags.conll").classes) == class_count


@pytest.mark.parametrize("tags", [["0", "1"], ["B", "O"]])
def test_ignore_index_marks_word_without_label(tags):
    content = f"a {tags[0]}\nb -100\nc {tags[1]}\nd -100.0\ne _\n"
    examples = load_words(content, "tags.conll")
    assert (examples.get_span_texts().tolist(), examples.unlabelled_count) == (["a", "c"], 3)
    assert examples.texts[0] == "a b c d e"
    assert len(load_words(content, "tags.conll", classes=[*tags, "-100"])) == 4
    with pytest.raises(ProbingError, match="row 7: the label 'NA' looks missing"):
        load_words(f"{content}\nf NA\n", "tags.conll")


def test_ignore_index_is_valid_regression_target():
    assert load_words("a 5\nb -100\n", "tags.conll", task="regression").targets.tolist() == [5, -100]
