"""The `probing-export` command."""

__lazy_modules__ = ["probing.inference.outputs", "probing.runs.directory", "probing.runs.exported"]

import argparse
from pathlib import Path

from probing.cli.process import disable_thread_spinning
from probing.inference.outputs import resolve_probe_layer
from probing.runs.directory import load_run
from probing.runs.exported import write_exported_probe
from probing.runtime.errors import exit_on_user_error
from probing.runtime.escaping import escape_control_characters


def export_probe() -> None:
    """Write one probe of a run to a file, as specified by `sys.argv`."""
    parser = argparse.ArgumentParser(
        "probing-export", description="Write one probe of a run to a file that contains none of the run's rows."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="run directory")
    parser.add_argument("file", type=Path, metavar="FILE", help="output file, ending with .safetensors")
    add_probe_arguments(parser)
    arguments = parser.parse_args()
    disable_thread_spinning()
    with exit_on_user_error():
        run, path, rate = (
            load_run(arguments.run.expanduser()),
            arguments.file.expanduser(),
            arguments.false_positive_rate,
        )
        layer = resolve_probe_layer(run, arguments.layer, rate, arguments.positive)
        write_exported_probe(run, path, layer, rate, arguments.positive is not None)
        print(escape_control_characters(f"Exported the probe of layer {layer} to {path}"))


def add_probe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select a probe and its threshold, which `probing-apply` has too."""
    parser.add_argument("--layer", type=int, help="layer whose probe is used (default: the run's best layer)")
    parser.add_argument(
        "--false-positive-rate",
        type=float,
        metavar="RATE",
        help="set the threshold so that this fraction of negatives is predicted as positive",
    )
    parser.add_argument(
        "--positive",
        metavar="CLASS",
        help="confirm the run's positive class; --false-positive-rate requires this if the run guessed that class",
    )
