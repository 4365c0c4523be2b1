"""The summaries that the commands print to the terminal."""

import math
import shlex
from pathlib import Path

import numpy as np

from probing.analysis.metrics import get_metric_title
from probing.reporting.text.formatting import format_estimate, format_row_counts, truncate_label
from probing.reporting.text.summary import format_run_title
from probing.reporting.text.summary_table import format_summary_table
from probing.reporting.text.sweep_summary import format_sweep_summary
from probing.runs.evaluation_result import EvaluationResult
from probing.runs.record import Run, RunSummary
from probing.runtime.console import PlainTextConsole, console
from probing.sweeps.sweep import Sweep

_BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"
_CHART_HEIGHT = 6  # In lines of text.
# Smoothing would shift each curve toward later layers. The Time Series and Scalars tabs each have a parameter for it.
_TENSORBOARD_URL = "http://localhost:6006/?smoothing=0#timeseries&_smoothingWeight=0"

_stdout = PlainTextConsole()


def print_run(run: Run, directory: Path) -> None:
    """Print the score curve, the summary table and the findings of `run`, which is saved in `directory`."""
    _stdout.print(f"\n{format_run_title(run)}", style="bold")
    _stdout.print(format_row_counts(run) + "\n")
    if _stdout.encoding.startswith("utf"):
        _stdout.print(_render_bar_chart(run) + "\n", style="cyan")
    _stdout.print(format_summary_table(run))
    if run.findings:
        _stdout.print("".join(f"\n! {finding.text}" for finding in run.findings), style="yellow")
    print_paths(directory)


def print_job(run: RunSummary) -> None:
    """Report that a job of a sweep has finished. Its results are printed with those of the sweep."""
    _stdout.print(f"Finished {format_run_title(run)}")


def print_sweep(sweep: Sweep, directory: Path) -> None:
    """Print the results and contrasts of `sweep`, which is saved in `directory`."""
    _stdout.print(f"\n{format_sweep_summary(sweep)}")
    print_paths(directory)


def print_evaluation(run: RunSummary, evaluation: EvaluationResult, to_stderr: bool) -> None:
    """Print the scores of a run's probes on new data, to stderr if the predictions are written to stdout."""
    output = console if to_stderr else _stdout
    curves = {name: evaluation.scores[name] for name in (run.metric, "auc" if run.dataset.classes else "spearman")}
    output.print(f"Scores on {evaluation.row_count:,} labelled rows, with 95% intervals", style="bold")
    if run.positive_class is not None:
        output.print(f"The positive class is {truncate_label(run.positive_class, 24)}.")
    output.print("Layer  " + "".join(f"{get_metric_title(name):<27}" for name in curves).rstrip())
    for index, layer in enumerate(evaluation.layers):
        cells = [f"{format_estimate(curve.scores[index], curve.intervals[index]):<27}" for curve in curves.values()]
        output.print(f"{layer:<7}{''.join(cells)}{'best layer' if layer == run.best_layer else ''}".rstrip())
    for finding in evaluation.findings:
        output.print(f"! {finding.text}", style="yellow")


def print_paths(directory: Path) -> None:
    """Print the path of the report in `directory`, and the command that opens its TensorBoard events."""
    display_path = directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory
    _stdout.print(f"\n{'Report':<12} {display_path / 'report.html'}")
    _stdout.print(f"{'TensorBoard':<12} tensorboard --logdir {shlex.quote(str(display_path))}")
    _stdout.print(f"{'':<12} then open {_TENSORBOARD_URL}")


def _render_bar_chart(run: RunSummary) -> str:
    """Render each layer's main score as a bar of block characters, with a resolution of one eighth of a line."""
    scores = np.nan_to_num(run.get_scores(run.metric), nan=run.chance).tolist()
    low, high = min(*scores, run.chance), max(scores)
    heights = [1 + round((score - low) / ((high - low) or 1) * (8 * _CHART_HEIGHT - 1)) for score in scores]
    bar_width = max(1, min(6, 64 // len(scores)))
    y_labels = {0: f"{low:6.3f} ┤", _CHART_HEIGHT - 1: f"{high:6.3f} ┤"}
    lines = [run.metric_title]
    for line_index in reversed(range(_CHART_HEIGHT)):
        bars = [_BLOCK_CHARACTERS[min(8, max(0, height - 8 * line_index))] * bar_width for height in heights]
        lines.append(y_labels.get(line_index, f"{'│':>8}") + "".join(bars))
    tick_stride = math.ceil(5 / bar_width) if bar_width > 2 else 5
    ticks = "".join(f"{layer.layer:<{tick_stride * bar_width}}" for layer in run.layers[::tick_stride])
    return "\n".join([*lines, f" layer  {ticks}".rstrip()])
