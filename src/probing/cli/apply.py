"""The `probing-apply` command."""

__lazy_modules__ = ["probing.cli.input_file", "probing.cli.scoring"]

import argparse
import sys
from pathlib import Path

from probing.cli.export import add_probe_arguments
from probing.cli.input_file import read_input_file
from probing.cli.process import disable_thread_spinning, limit_thread_count
from probing.cli.scoring import score_input_file
from probing.config.schema import DatasetConfig
from probing.config.validation import CHOICES
from probing.runtime.errors import ProbingError, exit_on_user_error
from probing.runtime.escaping import escape_control_characters
from probing.runtime.files import check_writable, write_atomically

_UNSUPPORTED_OUTPUT_SUFFIXES = (".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".gz", ".zip")


def apply_probes() -> None:
    """Score the texts of a file with a run's probes, as specified by `sys.argv`."""
    arguments = _build_parser().parse_args()
    disable_thread_spinning()
    with exit_on_user_error():
        if arguments.output is not None:
            _check_output_path(arguments.output)
        input_file = read_input_file(arguments)
        limit_thread_count()  # This is the first use of torch.

        output_chunks = score_input_file(arguments, input_file)
        if arguments.output is None:
            for content in output_chunks:
                if sys.stdout.isatty():  # A pipe or a file receives the texts unchanged.
                    content = escape_control_characters(content.decode()).encode()
                sys.stdout.buffer.write(content)
        else:
            with write_atomically(arguments.output) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(output_chunks)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("probing-apply", description="Score the texts of a file with a run's probes.")
    parser.add_argument("run", type=Path, metavar="RUN", help="run directory, or a file from probing-export")
    parser.add_argument("file", metavar="FILE", help="input file in any format of dataset=file; labels are optional")
    parser.add_argument(
        "-o", "--output", type=Path, help="output file, which must not exist (default: standard output)"
    )
    parser.add_argument("--tokens", action="store_true", help="score every token; writes HTML, or CSV with -o FILE.csv")
    add_probe_arguments(parser)
    parser.add_argument(
        "--label", metavar="COLUMN", help="label column to evaluate on (default: the run's, if present)"
    )
    parser.add_argument(
        "--group", metavar="COLUMN", help="group column for evaluation (default: the run's, if present)"
    )
    parser.add_argument("--text", metavar="COLUMN", help="text column (default: the run's, or else 'text')")
    parser.add_argument("--no-header", action="store_true", help="FILE has no header; columns are numbered from 1")
    parser.add_argument("--encoding", default=DatasetConfig.encoding, help="encoding of FILE (default: %(default)s)")
    parser.add_argument("--sheet", help="worksheet name, if FILE is an xlsx workbook")
    parser.add_argument(
        "--special-tokens",
        choices=CHOICES["dataset.special_tokens"],
        help="how to tokenize special tokens that occur in the texts (default: the run's setting)",
    )
    parser.add_argument("--model", help="name or directory of the model (default: the one recorded in the run)")
    parser.add_argument("--adapter", help="name or directory of the adapter (default: the one recorded in the run)")
    parser.add_argument("--revision", help="Hub revision of the model; another checkpoint requires --other-weights")
    parser.add_argument("--other-weights", action="store_true", help="allow a different model with the same shape")
    parser.add_argument("--device-map", help="device map of the model; 'auto' distributes it across GPUs")
    parser.add_argument(
        "--execution", choices=CHOICES["model.execution"], help="'streamed' loads one block at a time (default: auto)"
    )
    parser.add_argument("--max-memory-gb", type=float, metavar="GB", help="device memory that the model may use")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="token limit, if larger than the run's max_tokens")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow the model's custom code to run")
    return parser


def _check_output_path(path: Path) -> None:
    if path.exists() or not path.parent.is_dir():
        raise ProbingError(f"--output {path} must be a new file in an existing directory.")
    if path.suffix.lower() in _UNSUPPORTED_OUTPUT_SUFFIXES:
        raise ProbingError(f"--output {path} has the unsupported suffix {path.suffix}. Tables are written as .csv.")
    check_writable(path.parent, "Choose another --output.")
