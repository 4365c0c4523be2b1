"""The `Result` class, the Python interface to a finished run, and `load`."""

from functools import cached_property
from pathlib import Path
from typing import Any, cast

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from more_itertools import always_iterable

from probing.analysis.depth.points import DepthEstimate, DepthMetrics
from probing.analysis.subgroups import SUBGROUP_KEY_COLUMNS
from probing.api import inputs
from probing.api.activations import hash_rows, to_activation_tensor
from probing.api.columns import INPUT_SOURCE
from probing.api.editing import ActivationEditor
from probing.api.grading import get_grader_function
from probing.api.options import reject_model_options
from probing.api.types import ActivationsLike, Groups, Labels, ModelLike, PathLike, Texts
from probing.config.schema import DatasetConfig
from probing.data.prompts import get_field_names
from probing.inference.evaluation import build_evaluation_set, inherit_dataset_config
from probing.inference.outputs import ProbeOutputs, resolve_probe_layer, select_probed_layers
from probing.inference.responses import add_labelled_responses
from probing.pipeline.saving import save_run
from probing.reporting.figures import run_figures, style
from probing.reporting.html.rendering import render_page
from probing.reporting.text.summary import format_run_title
from probing.reporting.text.summary_table import format_summary_table
from probing.runs.directory import load_run
from probing.runs.exported import write_exported_probe
from probing.runs.serialization import build_layer_table, serialize_summary
from probing.runs.stored import Json
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.escaping import escape_control_characters
from probing.tokenization.positions import get_span_columns

logger = get_logger(__name__)

_LABEL_OPTIONS = ("positive", "classes", "skip_unlabelled")


class Result(ActivationEditor):
    """A finished run: its per-layer scores, its depth metrics and its trained probes.

    `probing.probe`, `probing.fit_probes` and `probing.load` return instances. A notebook displays one as its summary
    table and its plot.

    It inherits `Predictor.predict`, `Predictor.score_tokens`, `Predictor.monitor`, `Predictor.best_layer` and
    `Predictor.card`.
    """

    @cached_property
    def summary(self) -> Json:
        """The contents of `results.json`."""
        return serialize_summary(self._run)

    @property
    def layers(self) -> pd.DataFrame:
        """The scores and their confidence intervals, with one row per layer, as in `layers.csv`."""
        return build_layer_table(self._run)

    @property
    def heads(self) -> pd.DataFrame:
        """The scores and their confidence intervals, with one row per attention head, as in `heads.csv`.

        Raises:
            ProbingError: If the run's site is not `"attention_heads"`.
        """
        if self._run.heads is None:
            raise ProbingError(f'heads requires site="attention_heads", but this run has site="{self._run.spec.site}".')
        return self._run.heads.to_table()

    @property
    def points(self) -> DepthMetrics:
        """The depth metrics: `concept_depth`, `jump_point`, `converging_point` and `settling_point`.

        Each is None if no layer qualifies. Otherwise it has a `layer`, a relative `depth`, and their confidence
        intervals `layer_interval` and `interval`. See docs/reading-results.md for the definitions.
        """
        return self._run.points

    @property
    def use_depth(self) -> DepthEstimate | None:
        """The depth from which the model uses the concept, in the same form as each of `Result.points`.

        It is None without `causal=True`, or if no layer qualifies. See docs/causal.md.
        """
        return self._run.use_depth

    @property
    def predictions(self) -> pd.DataFrame:
        """The label and the prediction of each test row, as in `predictions.csv`."""
        return self._run.predictions

    @property
    def subgroups(self) -> pd.DataFrame:
        """The scores with one row per subgroup and layer, as in `subgroups.csv`. It is empty without `subgroups=`."""
        table = self._run.subgroups
        return pd.DataFrame(columns=SUBGROUP_KEY_COLUMNS) if table is None else table.copy()

    @property
    def responses(self) -> pd.DataFrame | None:
        """Each response with its label and log-probabilities, as in `responses.csv`. It is None without generation."""
        return self._run.responses

    def plot(self, ax: Axes | None = None, metric: str | None = None) -> Figure:
        """Plot the score of each layer, with its 95% interval.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure is created, which also has the run's causal
                curve, if any.
            metric: A metric of `layers`, such as `"auc"`. Defaults to the main score. Only the main score is drawn
                with baselines and depth metrics.

        Returns:
            The matplotlib figure.

        Raises:
            ProbingError: If `ax` is not one `Axes`, or the run has no values of `metric`.
        """
        return run_figures.plot_run(self._run, ax, metric)

    def save(self, folder: PathLike) -> Path:
        """Write the run directory that the command line would write, including the report.

        Args:
            folder: The output directory. It is created if necessary.

        Returns:
            The path of the directory, which `probing.load` accepts.

        Raises:
            ProbingError: If the directory is not writable, or a different run or a user's file would be overwritten.
        """
        directory = Path(folder).expanduser()
        save_run(self._run, directory)
        return directory

    def export_probe(
        self,
        path: PathLike,
        layer: int | None = None,
        *,
        false_positive_rate: float | None = None,
        positive: object = None,
    ) -> Path:
        """Write the probe of one layer to a file for `probing.load_probe` and `probing-apply`.

        The file has no dataset rows, no hashes of them and no local paths. It has the settings that prediction
        requires, including the class names, the template and the system prompt. See docs/monitors.md.

        Args:
            path: The output file, ending with `.safetensors`. It may replace only another exported probe.
            layer: The layer whose probe is exported. Defaults to `best_layer`.
            false_positive_rate: As for `Predictor.predict`. It sets the default threshold of the exported probe.
            positive: As for `Predictor.predict`.

        Returns:
            The path of the file.

        Raises:
            ProbingError: If an argument is invalid, or the file cannot be written.
        """
        path, layer = Path(path).expanduser(), resolve_probe_layer(self._run, layer, false_positive_rate, positive)
        write_exported_probe(self._run, path, layer, false_positive_rate, positive is not None)
        return path

    @use_full_precision()
    def evaluate(
        self,
        texts: Texts | ActivationsLike,
        labels: Labels | None,
        groups: Groups | None = None,
        model: ModelLike | None = None,
        **options: object,
    ) -> pd.DataFrame:
        """Score the probe of every layer on new labelled rows. Rows that overlap with the training rows are excluded.

        Args:
            texts: Texts or activations, as for `Predictor.predict`.
            labels: One label per row, or one list of labels per list of words. If the run graded responses, pass the
                reference answers instead.
            groups: One group ID per row. Groups that occur in the training rows are excluded, and the bootstrap
                resamples whole groups.
            model: A preset name, Hub ID, directory or loaded model. Defaults to the run's model.
            **options: The model options of `Predictor`, which require texts, and these:

                - `positive`: the positive class, if `labels` uses other class names than the run.
                - `classes`: the classes whose rows are scored.
                - `skip_unlabelled`: whether to skip rows without a label.
                - `span`: as for `Predictor.predict`.
                - `grader`: the grader function, if the run used one.

        Returns:
            A DataFrame with one row per layer. Its columns are `layer`, `depth`, `other_weights`, each metric, and the
            metric's 95% interval in `METRIC_low` and `METRIC_high`. Its `attrs` has `rows`, `rows_left_out`,
            `positive_class` and `findings`.

        Raises:
            ProbingError: If an argument is invalid, `labels` does not match the run's classes, or `model` differs from
                the run's model and `other_weights` is not set.
        """
        run = self._run
        label_options: dict[str, Any] = {name: options.pop(name) for name in _LABEL_OPTIONS if name in options}
        if label_options.get("classes") is not None:
            label_options["classes"] = list(map(str, always_iterable(label_options["classes"])))
        dataset = inherit_dataset_config(
            run, DatasetConfig(name=INPUT_SOURCE, text=run.spec.text_column, **label_options)
        )
        if self._is_activation_input(texts):
            activations = select_probed_layers(run, to_activation_tensor(cast(ActivationsLike, texts)))
            reject_model_options(model, options)
            no_fields = pd.DataFrame(index=range(activations.shape[1]))
            columns = inputs.parse_labelled_columns(no_fields, labels, groups, [], dataset, {})
            evaluation_set = build_evaluation_set(run, columns, dataset, hash_rows(activations))
            outputs = ProbeOutputs.from_activations(run, activations)
        else:
            dataset.span, dataset.tools = get_span_columns(run.spec), run.spec.tools
            field_names = get_field_names(dataset.template)
            grader_function = get_grader_function(options)
            if grader_function:
                del options["grader"]
            columns = inputs.parse_labelled_columns(
                cast(Texts, texts),
                labels,
                groups,
                field_names,
                dataset,
                options,
                run.spec.conversation_version,
                is_graded=run.config.grades_responses,
            )
            runner = self._create_runner(model, options)
            columns = add_labelled_responses(run, runner, columns, grader_function)
            evaluation_set = build_evaluation_set(run, columns, dataset)
            outputs = ProbeOutputs.from_examples(runner, columns.examples, run.probes.layers)
        evaluation = outputs.evaluate(evaluation_set)
        for finding in evaluation.findings:
            logger.info(f"! {finding.text}")
        return evaluation.to_table(run)

    def __repr__(self) -> str:
        lines = [format_run_title(self._run), format_summary_table(self._run)]
        return escape_control_characters("\n".join(lines + [f"! {finding.text}" for finding in self._run.findings]))

    def _repr_png_(self) -> bytes:
        return style.render_png(self.plot())

    def _repr_html_(self) -> str:
        return render_page("notebook.html", text=repr(self), png=self._repr_png_())


@use_full_precision()
def load(run_dir: PathLike) -> Result:
    """Load a saved run.

    Args:
        run_dir: A directory that `probing-train` or `Result.save` wrote.

    Returns:
        The run's `Result`. The model is loaded only when a method such as `predict` needs it.

    Raises:
        ProbingError: If `run_dir` contains no finished run, or its files are corrupt.
    """
    return Result(load_run(Path(run_dir).expanduser()))
