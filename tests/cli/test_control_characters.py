"""Control characters in the user's data must not reach the terminal."""

import sys

import numpy as np
import pandas as pd
import pytest

import probing
from probing.reporting.terminal import print_job, print_run
from probing.runtime.console import get_logger
from probing.runtime.errors import exit_on_user_error
from probing.runtime.escaping import escape_control_characters
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations

SEQUENCES = "\x1b]0;title\x07\x9b2J"
ESCAPED_SEQUENCES = r"\x1b]0;title\x07\x9b2J"


def assert_escaped(output):
    assert ESCAPED_SEQUENCES in output and not set(output) & set("\x1b\x07\x9b")


def fit_result(name):
    activations, labels = make_planted_activations(100)
    class_names = np.array(["ok", f"{SEQUENCES}error"])[labels]
    return probing.fit_probes(activations, class_names, C=1, dataset={"name": SEQUENCES + name})


def test_escape_control_characters_preserves_layout_and_other_text():
    assert escape_control_characters("é\t👩‍🔬\r\na\rb\x00\x7f\\") == "é\t👩‍🔬\na\\x0db\\x00\\x7f\\"


def test_run_and_sweep_summaries_are_escaped(tmp_path, capsys, run_command):
    results = [fit_result(name) for name in "ab"]
    assert_escaped(repr(results[0]))
    print_run(results[0]._run, tmp_path / SEQUENCES)
    print_job(results[0]._run)
    assert_escaped(capsys.readouterr().out)
    comparison = probing.compare(results)
    assert_escaped(repr(comparison))
    failed_directory = comparison.save("sweep") / "failed"
    failed_directory.mkdir()
    (failed_directory / "unfinished.txt").write_text(SEQUENCES, "utf-8")
    run_command("report", "sweep")
    for output in capsys.readouterr():
        assert_escaped(output)


def test_log_and_error_messages_are_escaped(capsys):
    get_logger("probing.example").warning("label %s", SEQUENCES)
    assert_escaped(capsys.readouterr().err)
    assert_escaped(str(probing.ProbingError(SEQUENCES)))
    with pytest.raises(SystemExit) as error, exit_on_user_error():
        raise OSError(SEQUENCES)
    assert_escaped(str(error.value))


def test_apply_escapes_texts_only_for_a_terminal(llama, run_command, capsys, monkeypatch):
    rows = tiny_models.GEOGRAPHY[:60]
    probing.probe(llama, rows.text, rows.label, C=1).save("run")
    pd.DataFrame({"text": [f"{SEQUENCES} Oslo"]}).to_csv("new.csv", index=False)
    run_command("apply", "run", "new.csv")
    assert SEQUENCES in capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run_command("apply", "run", "new.csv")
    assert_escaped(capsys.readouterr().out)
