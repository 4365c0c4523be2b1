"""`probing-apply`, with `Result` as the reference."""

from pathlib import Path

import pandas as pd
import pytest

import probing
from probing.data.io.registry import READERS
from tests.helpers import tiny_models
from tests.runs.stored_runs import KINDS, KINDS_DIRECTORY, MODEL_DIRECTORY, get_run_directory, read_evaluation_data

ROWS = tiny_models.GEOGRAPHY[200:240]


@pytest.fixture
def apply_stored_run(run_command):
    """Return a function that applies a stored binary run to a file, and returns the predictions."""

    def apply_to_file(path, *flags):
        run_command("apply", get_run_directory("causal"), path, "--model", MODEL_DIRECTORY, "-o", "scores.csv", *flags)
        return pd.read_csv("scores.csv")

    return apply_to_file


def test_apply_escapes_formulas_and_rejects_invalid_flags(run_command, train):
    tiny_models.GEOGRAPHY[:60].rename(columns={"text": "claim"}).to_csv("claims.csv")
    train("dataset=file", "dataset.path=claims.csv", "dataset.text=claim")
    Path("new.csv").write_text("Text\n=2+2\nOslo is cold.\n")
    run_command("apply", "run", "new.csv", "--layer", "0", "-o", "scores.csv")
    scores = pd.read_csv("scores.csv")
    assert scores.text.tolist() == ["'=2+2", "Oslo is cold."]
    expected = probing.load("run").predict(["=2+2", "Oslo is cold."], layer=0)
    assert scores.probability.tolist() == pytest.approx(expected.probability.tolist())
    for arguments, message in [
        (["-o", "scores.csv"], "--output scores.csv"),
        (["-o", "scores.xlsx"], r"--output scores\.xlsx.*\.csv"),
        (["--tokens", "-o", "tokens.parquet"], r"--output tokens\.parquet.*\.csv"),
        (["--layer", "9"], "layer 9"),
        (["--text", "words"], "'words'.*--text"),
        (["--label", "answer"], "'answer'"),
        (["--group", "country"], "'country'"),
        (["--label", "text"], "'text'.*--label"),
        (["--model", tiny_models.save_model(Path("other"), seed=1)], "--other-weights"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command("apply", "run", "new.csv", *arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_apply_matches_result_predict_and_evaluate(run_command, capsys, kind):
    result, (texts, labels, groups) = probing.load(get_run_directory(kind)), read_evaluation_data(kind)
    input_path = KINDS_DIRECTORY / kind / "evaluation.jsonl"
    run_command("apply", get_run_directory(kind), input_path, "--model", MODEL_DIRECTORY, "-o", "scores.csv")
    printed = capsys.readouterr().out

    expected = result.predict(texts, model=MODEL_DIRECTORY)
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv")[expected.columns], expected, check_dtype=False, atol=1e-5)
    scores = result.evaluate(texts, labels, groups, model=MODEL_DIRECTORY)
    assert all(f"{score:.3f}" in printed for score in scores[result.summary["metric"]].abs())


def test_apply_reads_labelled_file_once(apply_stored_run, monkeypatch, capsys):
    read_csv, calls = READERS["csv"], []
    monkeypatch.setitem(READERS, "csv", lambda *args: calls.append(args) or read_csv(*args))
    ROWS.to_csv("new.csv")
    assert len(apply_stored_run("new.csv", "--group", "city")) == len(ROWS)
    assert len(calls) == 1 and "Accuracy" in capsys.readouterr().out


def test_unreadable_label_column_is_skipped_unless_requested(apply_stored_run, capsys):
    ROWS[["text", "label", "label"]].to_csv("new.csv")
    with pytest.raises(SystemExit, match="'label'"):
        apply_stored_run("new.csv", "--label", "label")
    assert apply_stored_run("new.csv").text.tolist() == ROWS.text.tolist()
    printed = capsys.readouterr()
    assert not printed.out and "'label'" in printed.err


def test_headerless_text_file_keeps_commas(apply_stored_run):
    texts = ["Oslo, Norway", "Lima, Peru"]
    Path("new.txt").write_text("\n".join(texts))
    assert apply_stored_run("new.txt", "--no-header").text.tolist() == texts
