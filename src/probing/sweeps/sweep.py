"""A collection of runs, with the groups, sections and tables that compare them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from probing.analysis.layers import ADJUSTED_SCORE
from probing.config.settings import get_settings
from probing.runs.directory import load_run
from probing.runs.manifest import RESULTS_FILE, UNFINISHED_FILE
from probing.runs.record import Run
from probing.runtime.errors import ProbingError
from probing.sweeps.checkpoint_series import find_checkpoint_series
from probing.sweeps.contrasts import Contrast
from probing.sweeps.cosines import build_cosine_table
from probing.sweeps.position_grids import PositionGrid, compare_positions, find_position_grids
from probing.sweeps.results_table import build_results_table
from probing.sweeps.run_names import read_run_names
from probing.sweeps.sections import NOISE_ABLATION, PRECISION_ABLATION, Panel, Sections, build_sections
from probing.sweeps.seed_groups import AXES, SeedGroup, build_seed_groups, find_varying_axes, partition_by_labels
from probing.sweeps.training_steps import parse_training_step
from probing.sweeps.transfer import TransferScores, find_transfer_matrices

_MAX_LABEL_SETTINGS = 4
_CONTRAST_COLUMNS = [
    *("axis", "baseline", "variant", "quantity"),
    *("difference", "difference_low", "difference_high", "p_adjusted", "significant"),
    *("question", "metric", "scope"),
]


class Question(NamedTuple):
    """The contrasts of one section, whose p-values are corrected as one family."""

    name: str
    axis: str
    contrasts: list[Contrast]


class Sweep:
    """The runs of a sweep, grouped for comparison.

    Attributes:
        runs: The finished runs, indexed by job name.
        failures: The reason why a job has no result, indexed by job name.
        names: The names that the caller of `probing.compare` gave, indexed by job name. Without them, runs that differ
            in too many settings for a readable label are named after their jobs.
        groups: The runs, grouped so that the runs of a group differ only in their seed.
        varying_axes: The axes on which the labels of `groups` differ.
        reference_groups: The groups that are not noise or precision ablations of another group. The paper's research
            questions are answered with these.
        final_groups: `reference_groups`, with each checkpoint series represented by its last checkpoint and its base
            model. Models and datasets are compared with these.
    """

    def __init__(
        self, runs: Mapping[str, Run], failures: Mapping[str, str], names: Mapping[str, str] | None = None
    ) -> None:
        self.runs, self.failures = runs, failures
        self.names = {job_name: name for job_name, name in (names or {}).items() if job_name in runs}
        self.groups = build_seed_groups(list(runs.values()), names=list(runs))
        if not self.names and any(
            label.count("=") > _MAX_LABEL_SETTINGS for group in self.groups for label in group.labels.values()
        ):
            self.names = {job_name: job_name for job_name in runs}
        if self.names:
            self.groups = [
                replace(group, name=", ".join(map(self.get_run_name, group.job_names))) for group in self.groups
            ]
        self.varying_axes = find_varying_axes(self.groups)
        self.reference_groups = [
            min(
                variants, key=lambda group: (NOISE_ABLATION.get_sort_key(group), PRECISION_ABLATION.get_sort_key(group))
            )
            for variants in partition_by_labels(self.groups, "model", "dataset", "prompt", "setting")
        ]
        self.checkpoint_series = find_checkpoint_series(self.reference_groups)
        intermediate_ids = {
            id(group) for series in self.checkpoint_series for step, group in [*series.items()][:-1] if step != "base"
        }
        self.final_groups = [group for group in self.reference_groups if id(group) not in intermediate_ids]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Load every run below `directory`. Unfinished and unreadable runs become failures."""
        runs, failures = {}, {}
        marker_files = [path for name in (RESULTS_FILE, UNFINISHED_FILE) for path in directory.rglob(name)]
        for run_directory in sorted({path.parent for path in marker_files}):
            job_name = run_directory.relative_to(directory).as_posix()
            try:
                if (run_directory / RESULTS_FILE).exists():
                    runs[job_name] = load_run(run_directory)
                else:
                    failures[job_name] = (run_directory / UNFINISHED_FILE).read_text("utf-8")
            except ProbingError as error:
                failures[job_name] = str(error)
        if not runs and not failures:
            raise ProbingError(
                f"There is no run in {directory}. Pass a directory that contains a {RESULTS_FILE} at any depth."
            )
        return cls(runs, failures, read_run_names(directory))

    @cached_property
    def sections(self) -> Sections:
        grids = [grid for _, grid in self.position_grids]
        return build_sections(self.groups, self.final_groups, self.checkpoint_series, grids, self.format_title)

    @cached_property
    def position_grids(self) -> list[tuple[str, PositionGrid]]:
        """The position-by-layer grids, as (title, grid). A title includes the settings only if it is ambiguous."""
        grids = find_position_grids(self.groups)
        titles = [self.format_title(grid.groups[0], "setting") for grid in grids]
        return [
            (title if titles.count(title) == 1 else self.format_title(grid.groups[0]), grid)
            for title, grid in zip(titles, grids)
        ]

    @cached_property
    def questions(self) -> list[Question]:
        """The questions that the sweep can answer, which are those with at least one contrast."""
        questions = [Question("map", "position", compare_positions([grid for _, grid in self.position_grids]))]
        questions += [Question(section.name, section.axis, section.contrasts) for section in self.sections]
        return [
            question._replace(contrasts=list(map(self._label_contrast, question.contrasts)))
            for question in questions
            if question.contrasts
        ]

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """The table of contrasts.csv: a row for each difference that is tested for one of `questions`."""
        rows = [
            (
                *(axis, contrast.baseline, contrast.variant, quantity),
                *(difference.value, *difference.interval, difference.p_value, difference.is_significant),
                *(question, contrast.pairs[0].variant.metric_title, contrast.scope),
            )
            for question, axis, contrasts in self.questions
            for contrast in contrasts
            for quantity, difference in contrast.differences.items()
        ]
        return pd.DataFrame(rows, columns=_CONTRAST_COLUMNS).astype({"significant": bool})

    @cached_property
    def results(self) -> pd.DataFrame:
        """The compact results table, with a row for each of `groups`."""
        return build_results_table(self.groups)

    @property
    def jobs_without_signal(self) -> list[str]:
        """The names of the jobs whose peak is not significantly above chance."""
        return [job_name for job_name, run in self.runs.items() if not run.peak.interval.low > run.chance]

    @cached_property
    def model_dataset_panels(self) -> list[Panel]:
        """A panel of all models and datasets for each combination of labels on the other axes."""
        partitions = partition_by_labels(self.final_groups, "prompt", "precision", "noise", "setting")
        if len(partitions) > 1 and all(len(partition) == 1 for partition in partitions) and self.position_grids:
            return []  # Each panel would repeat a single row of a position grid.
        return [Panel(self.format_title(partition[0], "model", "dataset"), partition) for partition in partitions]

    @cached_property
    def transfer_matrices(self) -> list[tuple[str, TransferScores]]:
        """The scores of each dataset's probes on each dataset, as (title, scores) for each model and metric."""
        return [
            (f"{matrix.metric_title}: {self.format_title(matrix.first_group, 'dataset', 'metric')}", matrix.scores)
            for matrix in find_transfer_matrices(self.groups)
        ]

    @cached_property
    def cosines(self) -> pd.DataFrame:
        """The table of cosines.csv."""
        return build_cosine_table(self.groups)

    @cached_property
    def reference_cosines(self) -> pd.DataFrame:
        """The cosine table of `reference_groups`."""
        has_ablations = len(self.reference_groups) < len(self.groups)
        return build_cosine_table(self.reference_groups) if has_ablations else self.cosines

    def get_run_name(self, job_name: str) -> str:
        """Return the caller's name for a job, or else `job_name`."""
        return self.names.get(job_name, job_name)

    def format_title(self, group: SeedGroup, *omitted: str) -> str:
        """Format the model and dataset of `group`, and the labels that distinguish it from the reference groups.

        `omitted` names the axes to leave out, and can include "metric".
        """
        axes = [
            axis
            for axis in AXES
            if axis in ("model", "dataset")
            or any(reference.labels[axis] != group.labels[axis] for reference in self.reference_groups)
        ]
        labels = group.format_labels(axis for axis in axes if axis not in omitted)
        if "metric" not in omitted and any(other.metric_title != group.metric_title for other in self.groups):
            labels.append(group.metric_title)
        return ", ".join(labels)

    def build_summary_table(self) -> pd.DataFrame:
        """Build the table of summary.csv: a row per job, with its results and each setting that varies among jobs."""
        results = pd.DataFrame([_build_summary_row(self.get_run_name(name), run) for name, run in self.runs.items()])
        settings = pd.DataFrame([get_settings(run.config) for run in self.runs.values()], dtype=object)
        varying_keys = [key for key in settings if key not in results and settings[key].map(repr).nunique() > 1]
        failures = pd.DataFrame({"run": list(self.failures), "error": list(self.failures.values())}, dtype=object)
        return pd.concat([results.astype(object).join(settings[varying_keys]), failures], ignore_index=True)

    def _label_contrast(self, contrast: Contrast) -> Contrast:
        """Label a contrast of one pair with the caller's names, if there are any. Otherwise, describe its scope."""
        pair_count, depth_count, (variant, baseline) = len(contrast.pairs), contrast.depth_pair_count, contrast.pairs[0]
        if pair_count == 1 and variant.name and baseline.name:
            return replace(contrast, variant=variant.name, baseline=baseline.name)
        compared_axes = find_varying_axes([group for pair in contrast.pairs for group in pair])
        parts = variant.format_labels(axis for axis in self.varying_axes if axis not in compared_axes)
        if pair_count > 1:
            depth_note = f" ({depth_count} for depth)" if 0 < depth_count < pair_count else ""
            parts.append(f"mean of {pair_count} pairs{depth_note}")
        return replace(contrast, scope=", ".join(parts))


def _build_summary_row(name: str, run: Run) -> dict[str, object]:
    step = parse_training_step(run)
    return {
        "run": name,
        "model": run.config.model.id,
        "dataset": run.dataset.name,
        "precision": run.model.precision,
        "noise": run.config.noise.name,
        "protocol": run.config.protocol,
        "seed": run.config.seed,
        "metric": run.metric,
        "scale": run.scale,
        "chance": run.chance,
        "best_layer": run.best_layer,
        "peak": run.peak.value,
        "peak_low": run.peak.interval.low,
        "peak_high": run.peak.interval.high,
        **{key: estimate.depth if estimate else None for key, estimate in run.points.to_dict().items()},
        "use_depth": run.use_depth.depth if run.use_depth else None,
        "loss_increase": run.erasure.peak.value if run.erasure else None,
        "erasure_layer": run.layers[run.erasure.peak_index].layer if run.erasure else None,
        **vars(run.baselines),
        "untrained": run.untrained_peak,
        "findings": " ".join(finding.kind for finding in run.findings),
        "position": run.spec.position,
        "site": run.spec.site,
        "step": step.number if step else None,
        "positive_class": run.positive_class,
        "best_head": run.best_head,
        ADJUSTED_SCORE: run.layers[run.probes.layers.index(run.best_layer)].scores.get(ADJUSTED_SCORE),
    }
