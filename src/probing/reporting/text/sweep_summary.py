"""The tables that summarize a sweep in the terminal, in a notebook, on its page and in its downloads."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from probing.analysis.metrics import get_metric_title
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.formatting import (
    MISSING_VALUE,
    format_estimate,
    format_inline_metric,
    format_number,
    format_score,
    truncate_label,
)
from probing.reporting.text.table_formats import TextTable
from probing.runs.record import Run
from probing.sweeps.contrasts import Contrast
from probing.sweeps.cosines import compute_mean_cosines
from probing.sweeps.results_table import LABEL_COLUMNS
from probing.sweeps.sections import PairedDifference
from probing.sweeps.seed_groups import group_by_key
from probing.sweeps.significance import DifferenceEstimate
from probing.sweeps.sweep import Sweep
from probing.sweeps.transfer import rank_transfer_scores

QUESTION_TITLES = {  # Indexed by `Question.name`. "RQ" marks the research questions of Jin et al. 2025.
    "map": "At which position is the concept decodable first?",
    "training": "Does training change the result?",
    "rq1": "RQ1. Do concepts differ in depth?",
    "rq2": "RQ2. Do larger models of a family encode the concept earlier?",
    "rq3": "RQ3. Do model families of similar size differ?",
    "weights": "Do models with the same architecture differ?",
    "models": "Do the models differ?",
    "noise": "Does a noise prefix change the result?",
    "precision": "Does a lower precision change the result?",
    "prompt": "Does the prompt change the result?",
    "setting": "Do the other settings change the result?",
}
_FINDING_TITLES = {  # Indexed by `Finding.kind`. For other kinds, the identifier is descriptive enough.
    "bag_of_words": "not above bag of words",
    "word_identity": "not above word identity",
    "log_probability": "not above log-probability",
    "untrained": "not above untrained model",
    "covariates": "not above covariates",
    "length": "length confound",
    "near_copies": "near-duplicates",
    "c_at_edge": "C at grid boundary",
}
_MAX_RESULT_ROWS = 40
_MAX_OTHER_ROWS = 8


def format_sweep_title(sweep: Sweep) -> str:
    """Name the model and the dataset of `sweep`, or count them if there are several."""
    parts = []
    for axis in ("model", "dataset"):
        labels = {group.labels[axis] for group in sweep.groups}
        parts.append(truncate_label(labels.pop()) if len(labels) == 1 else f"{len(labels)} {axis}s")
    return "Concept depth of {} on {}".format(*parts)


def format_run_labels(sweep: Sweep) -> dict[str, str]:
    """Return a label for each job: the caller's name, or else the settings that distinguish it from the other jobs."""
    labels = {job_name: sweep.get_run_name(job_name) for job_name in sweep.runs}  # Also covers duplicate runs.
    if sweep.names:
        return labels
    has_several_metrics = len({group.metric_title for group in sweep.groups}) > 1
    has_several_seeds = len({run.config.seed for run in sweep.runs.values()}) > 1
    for group in sweep.groups:
        parts = group.format_labels(sweep.varying_axes) + [group.metric_title] * has_several_metrics
        parts = [truncate_label(part) for part in parts or group.format_labels(["model", "dataset"])]
        for job_name, run in zip(group.job_names, group.runs):
            labels[job_name] = ", ".join(parts + [f"seed={run.config.seed}"] * has_several_seeds)
    counts = Counter(labels.values())  # Truncation can make two labels equal.
    return {job_name: label if counts[label] == 1 else f"{label} ({job_name})" for job_name, label in labels.items()}


def list_runs_without_signal(sweep: Sweep) -> list[str]:
    """Label the runs whose peak is not significantly above chance. The seeds of one setting share an item."""
    labels = format_run_labels(sweep)
    parts = [labels[job_name].partition(", seed=") for job_name in sweep.jobs_without_signal]
    return [
        "".join(items[0]) + "".join(f",{seed}" for _, _, seed in items[1:])
        for items in group_by_key(parts, lambda item: item[0])
    ]


def format_sweep_summary(sweep: Sweep) -> str:
    """Format `sweep` as plain text: the runs without signal, the results, the findings and the contrasts."""
    if not sweep.runs:
        return "No run has finished."
    blocks = [format_sweep_title(sweep)]
    if count := len(sweep.jobs_without_signal):
        heading = f"No signal in {count} of {len(sweep.runs)} runs (peak not significantly above chance):"
        blocks.append(_format_block(heading, list_runs_without_signal(sweep), _MAX_OTHER_ROWS))
    header, *rows = build_results_text_table(sweep, truncate_label).format_plain_text().splitlines()
    blocks.append(_format_block(header, rows, _MAX_RESULT_ROWS, indent=""))
    blocks.append("\n".join(filter(None, [_format_positive_classes(sweep), _format_finding_counts(sweep)])))

    tables = {QUESTION_TITLES[question.name]: _build_contrast_table(question.contrasts) for question in sweep.questions}
    tables |= {"Transfer to other datasets": _build_transfer_table(sweep)}
    tables |= {"Cosine similarity of mean-difference directions": build_mean_cosine_table(sweep)}
    for title, table in tables.items():
        if table.rows:
            blocks.append(_format_block(title, table.format_plain_text().splitlines(), _MAX_OTHER_ROWS + 1))
    if any(contrast.is_significant for question in sweep.questions for contrast in question.contrasts):
        blocks.append("* Significant at 5% after Holm's correction within the question.")
    elif sweep.questions:
        blocks.append("No difference is significant at 5% after Holm's correction within its question.")
    return "\n\n".join(filter(None, blocks))


def build_results_text_table(sweep: Sweep, format_label: Callable[[str], str] = str) -> TextTable:
    """Format the compact results table. If the caller named the runs, the names replace the other labels."""
    table = sweep.results
    label_columns = ["name"] if sweep.names else [column for column in LABEL_COLUMNS if column in table]
    depth_names = [column.removesuffix("_seeds") for column in table if column.endswith("_seeds")]
    has_several_metrics = table["metric"].nunique() > 1
    header = [
        *map(str.capitalize, label_columns),
        *("Seeds", "Metric", "Chance", "Bag of words"),
        "Peak (95% CI)" if has_several_metrics else f"Peak {format_inline_metric(sweep.groups[0].first_run)} (95% CI)",
        *(f"{name.replace('_', ' ').capitalize()} (95% CI)" for name in depth_names),
    ]
    has_several_seeds, has_bag_of_words = table["seeds"].max() > 1, table["bag_of_words"].notna().any()
    rows = [
        [
            *(format_label(row[column]) for column in label_columns),
            str(row["seeds"]) if has_several_seeds else "",
            row["metric"] if has_several_metrics else "",
            format_number(row["chance"]),
            format_number(row["bag_of_words"]) if has_bag_of_words else "",
            format_estimate(row["peak"], (row["peak_low"], row["peak_high"])),
            *(_format_depth(row, name) for name in depth_names),
        ]
        for row in table.to_dict("records")
    ]
    return TextTable(header, rows).drop_empty_columns()


def build_mean_cosine_table(sweep: Sweep) -> TextTable:
    """List the pairs by mean cosine. Reference groups take precedence, because a run always resembles its ablation."""
    table = sweep.cosines if sweep.reference_cosines.empty else sweep.reference_cosines
    rows = [
        [*map(truncate_label, (first, second, space)), f"{value:+.2f}", str(layer_count)]
        for space, first, second, value, layer_count in compute_mean_cosines(table)
    ]
    return TextTable(["First", "Second", "Model", "Mean cosine", "Layers above chance"], rows)


def get_finding_titles(run: Run) -> list[str]:
    """Return a short title for each kind of finding that `run` has."""
    kinds = dict.fromkeys(finding.kind for finding in run.findings)
    return [_FINDING_TITLES.get(kind, kind.replace("_", " ")) for kind in kinds]


def format_contrast_label(contrast: Contrast | PairedDifference) -> str:
    return f"{truncate_label(contrast.variant)} \N{MINUS SIGN} {truncate_label(contrast.baseline)}"


def sort_contrasts(contrasts: Iterable[Contrast]) -> list[Contrast]:
    """Move the significant contrasts to the front, and otherwise keep the order."""
    return sorted(contrasts, key=lambda contrast: not contrast.is_significant)


def _build_contrast_table(contrasts: list[Contrast]) -> TextTable:
    def format_difference(difference: DifferenceEstimate | None, format_spec: str) -> str:
        return format_score(difference, format_spec) + " *" * difference.is_significant if difference else MISSING_VALUE

    has_several_metrics = len({contrast.pairs[0].variant.metric_title for contrast in contrasts}) > 1
    rows = [
        [
            format_contrast_label(contrast),
            format_difference(contrast.depth, "+z.0%"),
            format_difference(contrast.peak, "+z.3f"),
            contrast.pairs[0].variant.metric_title if has_several_metrics else "",
            truncate_label(contrast.scope),
        ]
        for contrast in sort_contrasts(contrasts)
    ]
    return TextTable(["Difference", "Concept depth", "Peak", "Metric", "Scope"], rows).drop_empty_columns()


def _build_transfer_table(sweep: Sweep) -> TextTable:
    labels = format_run_labels(sweep)
    rows = [
        [
            labels[transfer.job_name],
            truncate_label(transfer.dataset),
            get_metric_title(transfer.metric),
            format_number(transfer.chance_level),
            format_score(transfer.score),
        ]
        for transfer in rank_transfer_scores(sweep.groups)
    ]
    return TextTable(["Probe", "Tested on", "Metric", "Chance", "Score"], rows)


def _format_depth(row: Mapping[str, Any], name: str) -> str:
    if math.isnan(row[name]):
        return MISSING_VALUE
    seed_count = row[f"{name}_seeds"]
    seed_note = f" in {seed_count} of {row['seeds']} seeds" if seed_count < row["seeds"] else ""
    return format_estimate(row[name], (row[f"{name}_low"], row[f"{name}_high"]), ".0%") + seed_note


def _format_positive_classes(sweep: Sweep) -> str:
    """Name each positive class once, with its datasets unless it applies to all runs."""
    binary_runs = [run for run in sweep.runs.values() if run.positive_class is not None]
    items = []
    for runs in group_by_key(binary_runs, lambda run: (get_class_names(run)[1], run.is_positive_class_guessed)):
        notes = ["guessed"] * runs[0].is_positive_class_guessed
        if len(runs) < len(sweep.runs):
            notes.insert(0, ", ".join(dict.fromkeys(truncate_label(run.dataset.name, 24) for run in runs)))
        items.append(truncate_label(get_class_names(runs[0])[1], 24) + (f" ({'; '.join(notes)})" if notes else ""))
    return f"Positive class: {', '.join(items)}" if items else ""


def _format_finding_counts(sweep: Sweep) -> str:
    counts = Counter(title for run in sweep.runs.values() for title in get_finding_titles(run))
    items = [f"{title} ({count})" for title, count in counts.most_common() if title != "no signal"]
    return f"Runs with findings: {', '.join(items)}" if items else ""


def _format_block(heading: str, lines: list[str], max_line_count: int, indent: str = "  ") -> str:
    if len(lines) > max_line_count + 1:
        lines = [*lines[:max_line_count], f"({len(lines) - max_line_count} more in the report)"]
    return "\n".join([heading, *(indent + line for line in lines)])
