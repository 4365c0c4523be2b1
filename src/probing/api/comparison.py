"""The `Comparison` class, the Python interface to a set of runs, and `compare`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from more_itertools import always_iterable

from probing.api.result import Result, load
from probing.api.types import PathLike
from probing.config.naming import format_run_name, make_target_directory_names
from probing.config.settings import get_settings
from probing.pipeline.saving import save_sweep
from probing.reporting.figures import style
from probing.reporting.figures.drawing import plot_figure
from probing.reporting.figures.sweep_figures import select_main_figure
from probing.reporting.html.rendering import render_page
from probing.reporting.text.sweep_summary import format_sweep_summary
from probing.runs.manifest import RESULTS_FILE
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError
from probing.runtime.escaping import escape_control_characters
from probing.sweeps.sweep import Sweep


class Comparison:
    """The tables and figures that compare several runs, as in a sweep's report.

    `probing.compare`, `probing.scan` and `probing.probe_targets` return instances. A notebook displays one as its
    summary tables and its plot.

    Args:
        results: The runs to compare.
        names: One name per result, for the tables, the legends and the report. If omitted, the runs are labelled
            with the settings in which they differ.

    Attributes:
        results: The list of `Result` objects.
    """

    def __init__(self, results: Sequence[Result], names: Sequence[str] | None = None) -> None:
        self.results = list(results)
        runs = [result._run for result in results]
        if names:
            names_by_job = dict(zip(make_target_directory_names(list(names)), names))
            self._sweep = Sweep(dict(zip(names_by_job, runs)), failures={}, names=names_by_job)
        else:
            runs_by_job = {format_run_name(get_settings(run.config), run.identity): run for run in runs}
            self._sweep = Sweep(runs_by_job, failures={})

    @property
    def table(self) -> pd.DataFrame:
        """The settings, scores and depths of the runs, with one row per run, as in `summary.csv`."""
        return self._sweep.build_summary_table().drop(columns="error").infer_objects()

    @property
    def contrasts(self) -> pd.DataFrame:
        """The differences in peak and concept depth between runs, with adjusted p-values, as in `contrasts.csv`."""
        return self._sweep.contrasts.copy()

    @property
    def cosines(self) -> pd.DataFrame:
        """The per-layer cosine similarities between the directions of runs on the same model, as in `cosines.csv`."""
        return self._sweep.cosines.copy()

    def plot(self) -> Figure:
        """Plot the main figure of the comparison.

        Returns:
            A matplotlib figure. It is a heat map by layer if the runs differ in position or in training step.
            Otherwise it has the score curve of each run.
        """
        return plot_figure(select_main_figure(self._sweep))

    def save(self, folder: PathLike) -> Path:
        """Write a sweep directory, with one subdirectory per run and the report.

        Args:
            folder: The output directory. It is created if necessary.

        Returns:
            The path of the directory.

        Raises:
            ProbingError: If the directory is not writable, or a different run or a user's file would be overwritten.
        """
        directory = Path(folder).expanduser()
        save_sweep(self._sweep, directory)
        return directory

    def __repr__(self) -> str:
        return escape_control_characters(format_sweep_summary(self._sweep))

    def _repr_png_(self) -> bytes:
        return style.render_png(self.plot())

    def _repr_html_(self) -> str:
        return render_page("notebook.html", text=repr(self), png=self._repr_png_())


@use_full_precision()
def compare(results: Result | PathLike | Iterable[Result | PathLike] | Mapping[str, Result | PathLike]) -> Comparison:
    """Compare finished runs.

    Args:
        results: `Result` objects, or directories that are searched recursively for saved runs. To name the runs in
            tables and legends, pass a mapping from each name to one run.

    Returns:
        A `Comparison` of the runs.

    Raises:
        ProbingError: If `results` is empty, an element is neither a `Result` nor a path, a directory contains no
            finished run, or a value of a mapping contains several runs.
    """
    names = None
    if isinstance(results, Mapping):
        names, results = list(map(str, results)), list(results.values())
    loaded_results: list[Result] = []
    for item in always_iterable(results):
        if isinstance(item, Result):
            loaded_results.append(item)
        elif isinstance(item, str | os.PathLike):
            run_directories = [file.parent for file in sorted(Path(item).expanduser().rglob(RESULTS_FILE))]
            loaded_results += map(load, run_directories or [Path(item)])
        else:
            raise ProbingError(f"compare takes Result objects or run directories, not {type(item).__name__}.")
    if not loaded_results:
        raise ProbingError("compare takes at least one Result or run directory, but results is empty.")
    if names and len(names) != len(loaded_results):
        raise ProbingError(
            f"compare takes one run per key, but results has {len(names)} keys and {len(loaded_results)} runs. "
            "Pass the directories as a list."
        )
    return Comparison(loaded_results, names)
