"""The console scripts, which exit without the interpreter's teardown."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.runs.stored_runs import KINDS_DIRECTORY, MODEL_DIRECTORY, get_run_directory


def run_python(code, *arguments):
    """Run `code` in a new interpreter whose standard output is a buffered pipe."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )


def run_as_command(function_body, module_code=""):
    """Run a function with the body `function_body` in the way that the console scripts run a command."""
    function = f"def main():\n{textwrap.indent(function_body, '    ')}\n"
    Path("example_command.py").write_text(f"import atexit, sys\n{module_code}\n{function}")
    return run_python("from probing.cli.scripts import _run_command; _run_command('example_command:main')")


@pytest.mark.parametrize(
    ("statement", "exit_status", "last_error_lines"),
    [
        ("pass", 0, []),
        ("sys.exit()", 0, []),
        ("sys.exit(0)", 0, []),
        ("sys.exit(2)", 2, []),
        ("sys.exit(130)", 130, []),
        ("sys.exit('Error: invalid value')", 1, ["Error: invalid value"]),
        ("raise RuntimeError('unexpected')", 1, ["RuntimeError: unexpected"]),
    ],
)
def test_exit_status_and_error_output_match_command_outcome(statement, exit_status, last_error_lines):
    process = run_as_command(statement)
    assert (process.returncode, process.stderr.splitlines()[-1:]) == (exit_status, last_error_lines)


@pytest.mark.parametrize("last_statement", ["pass", "sys.exit(2)", "raise RuntimeError"])
def test_exit_handlers_run_and_output_is_flushed(last_statement):
    process = run_as_command(
        "atexit.register(print, 'call handler', end=';')\n"
        "atexit.register(sys.stderr.write, 'no newline')\n"
        f"print('output', end=';')\n{last_statement}",
        module_code="atexit.register(print, 'import handler', end=';')",
    )
    assert process.stdout == "output;call handler;import handler;"
    assert process.stderr.endswith("no newline")


def test_interpreter_teardown_is_skipped():
    module_code = "import os\nclass Resource:\n    def __del__(self, write=os.write): write(1, b'finalized')\n"
    assert run_as_command("pass", f"{module_code}resource = Resource()").stdout == ""
    assert run_python("import example_command").stdout == "finalized"


def test_scripts_module_imports_no_library_without_lazy_imports():
    """On Python 3.12 all imports are eager. A library imported this early would lose its exit handlers."""
    process = run_python(
        "import sys; sys.set_lazy_imports_filter(lambda *args: False); import probing.cli.scripts; print(*sys.modules)"
    )
    modules = set(process.stdout.split())
    assert "probing.cli.scripts" in modules and not modules & {"torch", "logging", "multiprocessing"}


@pytest.mark.parametrize("name", ["train", "extract", "report", "apply", "export"])
def test_script_resolves_its_command(name):
    process = run_python(f"from probing.cli.scripts import run_{name}; run_{name}()", "--help")
    assert (process.returncode, process.stderr) == (0, "") and process.stdout


@pytest.mark.exhaustive
def test_real_command_prints_nothing_at_exit():
    code = (
        "import sys; from probing.cli.scripts import run_apply\nrun_apply(); print('command returned', file=sys.stderr)"
    )
    input_path = KINDS_DIRECTORY / "kfold" / "evaluation.jsonl"
    process = run_python(code, get_run_directory("kfold"), input_path, "--model", MODEL_DIRECTORY)
    assert process.returncode == 0 and process.stderr.endswith("command returned\n")
    assert len(process.stdout.splitlines()) == 1 + len(input_path.read_text().splitlines())
