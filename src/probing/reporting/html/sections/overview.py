"""The top of a run's page: the key numbers, the description of the task, and the main curve."""

from probing.analysis.diagnostics.findings import format_layer_ranges
from probing.reporting.figures.charts import ReportFigure
from probing.reporting.figures.run_figures import build_score_chart
from probing.reporting.html.components import KeyNumber, PageSection
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.formatting import describe_position, format_row_counts, truncate_label
from probing.reporting.text.summary import format_run_title
from probing.reporting.text.summary_table import SummaryRow, build_summary_rows
from probing.runs.record import Run

_MAX_LEAD_WORDS = 60
_MAX_KEY_NUMBERS = 6
_KEY_ROW_PREFIXES = ("Concept depth", "Peak", "Best layer", "Use depth", "Chance", "Bag of words", "Word identity")


def select_key_rows(run: Run) -> list[SummaryRow]:
    """Return the summary rows that open the page. The others are in the table of further results."""
    return [row for row in build_summary_rows(run) if row.name.startswith(_KEY_ROW_PREFIXES)][:_MAX_KEY_NUMBERS]


def build_key_numbers(run: Run) -> list[KeyNumber]:
    return [
        KeyNumber(row.name, row.value, "\n".join(filter(None, [row.interval and f"95% CI {row.interval}", row.note])))
        for row in select_key_rows(run)
    ]


def describe_task(run: Run) -> str:
    """Describe the probes' task and data in at most 60 words."""
    names = [f"“{truncate_label(name, 24)}”" for name in get_class_names(run)]
    task = f"one of {len(names)} classes" if names else "a number"
    if len(names) == 2:
        task = f"{names[1]} or {names[0]}"
    layers = "each layer" if len(run.layers) == run.model.layers else format_layer_ranges(run.probes.layers)
    source = f" from {describe_position(run.spec)}" if run.model.name else ""
    text = f"Probes on {truncate_label(layers, 32)} predict {task}{source}. {format_row_counts(run)}."
    if run.dataset.has_groups and all(finding.kind != "shared_across_split" for finding in run.findings):
        text += f" No {truncate_label(run.config.dataset.group or 'group', 24)} is in both training and test."
    example = run.predictions["text"].iloc[0]
    if isinstance(example, str) and example:
        text_with_example = f"{text} Example: “{truncate_label(example, 80)}”"
        return text_with_example if len(text_with_example.split()) <= _MAX_LEAD_WORDS else text
    return text


def build_curve_section(run: Run) -> PageSection:
    caption = "Test scores with 95% intervals. Click a layer to select it. Probes measure decodability, not use."
    is_plain_run = run.spec.site == "block_output" and not (run.spec.is_token_pooled or run.spec.generation)
    if is_plain_run and not run.config.causal and len(run.dataset.classes) == 2 and run.model.name:
        caption += " Set causal=true to test use."
    figure = ReportFigure("curve", caption, [build_score_chart(run, run.metric)], 1, format_run_title(run))
    return PageSection(f"{run.metric_title} by layer", [figure])
