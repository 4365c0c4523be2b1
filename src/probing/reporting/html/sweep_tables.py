"""The tables of a sweep's page."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from probing.analysis.bootstrap import ScoreWithInterval
from probing.analysis.depth.points import DepthEstimate
from probing.analysis.depth.published import find_published_result
from probing.reporting.html.components import Cell, Table
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.formatting import (
    format_inline_metric,
    format_row_counts,
    format_seed_values,
    truncate_label,
)
from probing.reporting.text.sweep_summary import (
    format_contrast_label,
    format_run_labels,
    get_finding_titles,
    sort_contrasts,
)
from probing.sweeps.ranking import rank_by_difficulty
from probing.sweeps.seed_groups import group_by_key
from probing.sweeps.seed_statistics import compute_seed_statistics
from probing.sweeps.significance import DifferenceEstimate
from probing.sweeps.sweep import Question, Sweep

type Row = dict[str, Cell | str]


class RunColumn(NamedTuple):
    key: str  # A column of summary.csv.
    title: str
    format_spec: str = ".3f"


OPTIONAL_COLUMNS = (  # The table of runs shows each one for which any run has a value.
    RunColumn("best_head", "Best head", ".0f"),
    RunColumn("loss_increase", "Loss increase"),
    RunColumn("erasure_layer", "Layer of largest increase", ".0f"),
    RunColumn("chance", "Chance"),
    RunColumn("bag_of_words", "Bag of words"),
    RunColumn("word_identity", "Word identity"),
    RunColumn("log_probability", "Log-probability"),
    RunColumn("covariates", "Covariates"),
    RunColumn("adjusted_score", "Adjusted score"),
    RunColumn("untrained", "Untrained model"),
    RunColumn("zero_shot", "Zero-shot"),
)


def build_run_table(sweep: Sweep, job_names: Sequence[str]) -> Table:
    """Build a row for each of `job_names`, with a link to its page."""
    labels, summary = format_run_labels(sweep), dict(zip(sweep.runs, sweep.build_summary_table().to_dict("records")))
    columns = [column for column in OPTIONAL_COLUMNS if any(row[column.key] is not None for row in summary.values())]
    has_several_metrics = len({run.metric_title for run in sweep.runs.values()}) > 1
    has_use_depth = any(run.config.causal for run in sweep.runs.values())
    has_findings = any(run.findings for run in sweep.runs.values())
    rows: list[Row] = []
    for job_name in job_names:
        run = sweep.runs[job_name]
        rows.append(
            {
                "Run": Cell(labels[job_name], link=f"{quote(job_name)}/report.html"),
                **({"Metric": run.metric_title} if has_several_metrics else {}),
                "Peak": _make_score_cell(run.peak),
                "Concept depth": _make_depth_cell(run.points.concept_depth),
                **({"Use depth": _make_depth_cell(run.use_depth)} if has_use_depth else {}),
                "Best layer": Cell(str(run.best_layer), f"of {run.model.layers}", run.best_layer),
                **{title: Cell.from_number(summary[job_name][key], None, spec) for key, title, spec in columns},
                **({"Findings": ", ".join(get_finding_titles(run))} if has_findings else {}),
            }
        )
    metric_note = "" if has_several_metrics else f"The metric is {format_inline_metric(run)}. "
    return Table("runs", rows, f"{metric_note}Small numbers are 95% intervals.", links={"Data": "summary.csv"})


def build_contrast_table(question: Question) -> Table:
    """Build a row for each contrast, in the order of `sort_contrasts`. Its link selects the contrast's runs."""
    has_several_metrics = len({contrast.pairs[0].variant.metric_title for contrast in question.contrasts}) > 1
    rows: list[Row] = [
        {
            "Contrast": Cell(format_contrast_label(contrast), truncate_label(contrast.scope, 90), link="#runs-figure"),
            **({"Metric": contrast.pairs[0].variant.metric_title} if has_several_metrics else {}),
            "Δ concept depth": _make_difference_cell(contrast.depth, "+z.0%"),
            "p (depth)": _make_p_value_cell(contrast.depth),
            "Δ peak": _make_difference_cell(contrast.peak, "+z.3f"),
            "p (peak)": _make_p_value_cell(contrast.peak),
        }
        for contrast in sort_contrasts(question.contrasts)
    ]
    return Table(f"{question.name}-contrasts", rows)


def build_paired_difference_table(sweep: Sweep) -> Table:
    """List the differences between two runs that the contrasts average, except those between datasets."""
    rows: list[Row] = [
        {
            "Pair": Cell(format_contrast_label(difference), truncate_label(difference.title, 90)),
            "Seed": Cell.from_number(difference.seed, format_spec="d"),
            "Δ concept depth": _make_score_cell(difference.concept_depth, "+z.0%"),
            "Δ peak": _make_score_cell(difference.peak, "+z.3f"),
        }
        for section in sweep.sections
        if section.axis != "dataset" and len(section.differences) > len(section.contrasts)
        for difference in section.differences
    ]
    return Table(
        "pairs", rows, "Both runs of a pair are scored on the same resamples. The intervals are not corrected."
    )


def build_dataset_table(sweep: Sweep) -> Table:
    """Describe each dataset by one of its runs. A reference run takes precedence, because its texts have no noise."""
    rows: list[Row] = []
    for groups in group_by_key([*sweep.reference_groups, *sweep.groups], lambda group: group.labels["dataset"]):
        run = groups[0].first_run
        text = run.predictions["text"].iloc[0]
        row: Row = {
            "Dataset": Cell(truncate_label(groups[0].labels["dataset"]), format_row_counts(run)),
            "Classes": truncate_label(", ".join(get_class_names(run))) or "regression",
        }
        if run.positive_class is not None:
            row["Positive class"] = Cell(
                truncate_label(get_class_names(run)[1], 24), "guessed" * run.is_positive_class_guessed
            )
        if isinstance(text, str) and text:
            prompt = f"Prompt: {truncate_label(run.spec.template, 120)}" if run.model.name else ""
            row["Example"] = Cell(truncate_label(text, 100), prompt)
        rows.append(row)
    return Table("datasets", rows)


def build_difficulty_tables(sweep: Sweep) -> list[Table]:
    """Rank the datasets of each panel that has several, from easiest to hardest."""
    tables = []
    for index, (title, groups) in enumerate(sweep.model_dataset_panels):
        sort_field, datasets = rank_by_difficulty(groups)
        sort_title = {"zero_shot_auc": "Zero-shot AUC", "zero_shot": "Zero-shot"}.get(sort_field, "Normalized gain")
        rows: list[Row] = [
            {
                "Dataset": Cell(truncate_label(dataset.name), truncate_label(dataset.category or "", 24)),
                sort_title: Cell.from_number(getattr(dataset, sort_field)),
                "Peak": Cell.from_number(dataset.peak),
                "Concept depth": Cell.from_number(compute_seed_statistics(dataset.concept_depths).mean, None, ".0%"),
            }
            for dataset in datasets
        ]
        caption = "Datasets from easiest to hardest. Values are means over the models that ran on all of them."
        if len(rows) > 1:
            tables.append(Table(f"difficulty-{index}", rows, f"{title}. {caption}" if title else caption))
    return tables


def build_transfer_tables(sweep: Sweep) -> list[Table]:
    """Build a matrix of training dataset by test dataset for each model and metric."""
    tables = []
    for index, (title, matrix) in enumerate(sweep.transfer_matrices):
        test_datasets = sorted({name for scores in matrix.values() for name in scores})
        rows: list[Row] = [
            {
                "Trained on": Cell(truncate_label(train_dataset)),
                **{f"On {name}": _make_seed_cell(scores[name]) if name in scores else "" for name in test_datasets},
            }
            for train_dataset, scores in matrix.items()
        ]
        tables.append(Table(f"transfer-{index}", rows, f"{title}. Each probe is that of its best layer."))
    return tables


def build_published_table(sweep: Sweep) -> Table:
    """Compare each reference group with the result that Jin et al. 2025 published for its model and dataset."""
    rows: list[Row] = [
        {
            "Run": Cell(truncate_label(group.name or sweep.format_title(group))),
            "Peak": _make_seed_cell(group.peaks),
            "Published peak": Cell.from_number(published.peak_accuracy),
            "Settling point": _make_seed_cell(group.settling_depths, ".0%"),
            "Published settling point": Cell.from_number(published.plotted_converging_depth, None, ".0%"),
        }
        for group in sweep.reference_groups
        if (published := find_published_result(group.first_run.config, group.first_run.metric))
    ]
    caption = "As in the paper, the settling point counts layers from 1. At 100%, a curve never settled."
    return Table("published", rows, caption)


def _make_score_cell(score: ScoreWithInterval | None, format_spec: str = ".3f") -> Cell:
    return Cell.from_number(score.value, score.interval, format_spec) if score else Cell.from_number(None)


def _make_depth_cell(estimate: DepthEstimate | None) -> Cell:
    return Cell.from_number(estimate.depth, estimate.interval, ".0%") if estimate else Cell.from_number(None)


def _make_difference_cell(difference: DifferenceEstimate | None, format_spec: str) -> Cell:
    cell = _make_score_cell(difference, format_spec)
    return cell._replace(text=f"{cell.text} *") if difference and difference.is_significant else cell


def _make_p_value_cell(difference: DifferenceEstimate | None) -> Cell:
    cell = Cell.from_number(difference.p_value if difference else None)
    return cell._replace(text="< 0.001") if difference and difference.p_value < 0.001 else cell


def _make_seed_cell(values: np.ndarray, format_spec: str = ".3f") -> Cell:
    return Cell(format_seed_values(values, format_spec), sort_key=compute_seed_statistics(values).mean)
