"""`probing-apply` on files with extra columns, invalid rows and several chunks, with `Result` as the reference."""

import json
from pathlib import Path

import pandas as pd
import pytest

import probing
from probing import ProbingError
from probing.cli import input_file
from probing.inference.runner import ProbeRunner
from tests.helpers import tiny_models
from tests.helpers.conversations import make_conversation
from tests.runs.stored_runs import MODEL_DIRECTORY, get_run_directory, read_evaluation_data

TEXTS = tiny_models.GEOGRAPHY.text[200:207].tolist()


@pytest.fixture
def apply_in_chunks(run_command, monkeypatch):
    """Return a function that applies a stored run in chunks of 3 rows, and returns the output's cells as strings."""
    monkeypatch.setattr(input_file, "CHUNK_ROWS", 3)

    def apply_to_file(kind, path, *flags):
        Path("scores.csv").unlink(missing_ok=True)
        run_command("apply", get_run_directory(kind), path, "--model", MODEL_DIRECTORY, "-o", "scores.csv", *flags)
        return pd.read_csv("scores.csv", dtype=str, keep_default_na=False)

    return apply_to_file


def write_json_lines(rows):
    Path("new.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "new.jsonl"


def assert_probabilities_match(scores, kind, texts):
    expected = probing.load(get_run_directory(kind)).predict(texts, model=MODEL_DIRECTORY)
    assert scores.probability.astype(float).tolist() == pytest.approx(expected.probability.tolist(), abs=1e-5)
    assert scores.prediction.tolist() == list(map(str, expected.prediction))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_other_columns_are_kept_in_order(apply_in_chunks, suffix):
    table = pd.DataFrame({"id": ["007", "-1e-05"], "text": TEXTS[:2], "probability": ["a,\nb", ""]})
    getattr(table, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(f"new.{suffix}", index=False)
    scores = apply_in_chunks("causal", f"new.{suffix}")
    assert list(scores) == ["id", "text", "probability_input", "prediction", "probability", "truncated", "error"]
    assert scores.iloc[:, :3].to_numpy().tolist() == table.to_numpy().tolist()


def test_chunks_keep_row_order_late_keys_and_invalid_rows(apply_in_chunks, monkeypatch, capsys):
    rows = [{"id": index, "text": text} for index, text in enumerate([*TEXTS[:2], " ", None, "", {}, *TEXTS[2:4]])]
    rows[-1]["meta"] = {"tags": [1.5, "é\ud83d"]}
    batch_sizes, compute_logits = [], ProbeRunner.compute_logits
    with monkeypatch.context() as patch:
        patch.setattr(
            ProbeRunner, "compute_logits", lambda *args: batch_sizes.append(len(args[1])) or compute_logits(*args)
        )
        scores = apply_in_chunks("causal", write_json_lines(rows))
    assert batch_sizes == [2, 2] and scores.id.tolist() == list("01234567")
    assert json.loads(scores.meta[7]) == rows[-1]["meta"] and "4 of 8 rows" in capsys.readouterr().err
    assert all(f"row {index + 1}:" in scores.error[index] and not scores.prediction[index] for index in range(2, 6))
    assert_probabilities_match(scores[scores.error == ""], "causal", TEXTS[:4])
    assert apply_in_chunks("causal", "new.jsonl", "--tokens").row.unique().tolist() == list("0167")
    with pytest.raises(SystemExit, match=r"first 2 rows.*row 1: the text is empty"):
        apply_in_chunks("causal", write_json_lines(rows[2:4]))


def test_invalid_chats_do_not_abort_the_file(apply_in_chunks):
    chats = read_evaluation_data("conversations")[0][:3]
    cells = [chats[0], make_conversation("Hi", ""), '[{"role": "user", "con', chats[1], "plain text", [], chats[2]]
    pd.DataFrame({"messages": [cell if isinstance(cell, str) else json.dumps(cell) for cell in cells]}).to_csv(
        "new.csv"
    )
    scores = apply_in_chunks("conversations", "new.csv")
    assert scores.index[scores.error == ""].tolist() == [0, 3, 6]
    assert_probabilities_match(scores[scores.error == ""], "conversations", chats)


def test_word_rows_keep_their_sentence_index_and_tags(apply_in_chunks):
    sentences = [["Oslo", "is"], [], ["Lima"], ["in", "Peru"]]
    rows = [{"tokens": words, "lemmas": [word.lower() for word in words]} for words in sentences]
    scores = apply_in_chunks("words", write_json_lines(rows))
    assert scores.row.tolist() == list("001233") and scores.lemmas.tolist() == [
        "oslo",
        "is",
        "[]",
        "lima",
        "in",
        "peru",
    ]
    assert_probabilities_match(scores[scores.error == ""], "words", list(filter(None, sentences)))


@pytest.mark.exhaustive
def test_labels_of_valid_rows_are_evaluated_unless_the_file_is_large(apply_in_chunks, monkeypatch, capsys):
    rows = tiny_models.GEOGRAPHY[200:240]
    pd.concat([rows[:1].assign(text=""), rows]).to_csv("new.csv")
    expected = probing.load(get_run_directory("causal")).evaluate(
        rows.text, rows.label, rows.city, model=MODEL_DIRECTORY
    )
    monkeypatch.setattr(input_file, "_MAX_EVALUATED_ROWS", 40)
    apply_in_chunks("causal", "new.csv", "--group", "city")
    printed = capsys.readouterr().out
    assert all(f"{score:.3f}" in printed for score in expected.accuracy)
    monkeypatch.setattr(input_file, "CHUNK_ROWS", 30)
    assert len(apply_in_chunks("causal", "new.csv")) == 41
    printed = capsys.readouterr()
    assert not printed.out and "--label" in printed.err


@pytest.mark.exhaustive
def test_truncated_rows_are_flagged_and_max_tokens_can_increase(llama, run_command, capsys):
    rows, texts = tiny_models.GEOGRAPHY[:60], [TEXTS[0], " ".join(TEXTS)]
    result = probing.probe(llama, rows.text, rows.label, max_tokens=40, C=1, resamples=100)
    pd.DataFrame({"text": texts}).to_csv("new.csv")
    run_command("apply", result.save("run"), "new.csv", "-o", "short.csv")
    run_command("apply", "run", "new.csv", "-o", "long.csv", "--max-tokens", 400, "--execution", "streamed")
    short, long = pd.read_csv("short.csv"), pd.read_csv("long.csv")
    assert short.truncated.tolist() == [False, True] and not long.truncated.any()
    expected = result.predict(probing.extract(llama, texts)).probability.tolist()
    assert long.probability.tolist() == pytest.approx(expected, abs=1e-4) != short.probability.tolist()
    assert "one block at a time" in capsys.readouterr().err
    assert result.predict(texts, max_tokens=400).probability.tolist() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ProbingError, match=r"max_tokens=39.*40"):
        result.predict(texts, max_tokens=39)
    with pytest.raises(SystemExit, match="GB"):
        run_command("apply", "run", "new.csv", "--max-memory-gb", 1e-6)
