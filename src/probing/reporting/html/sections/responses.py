"""The section of a run's page about the generated responses."""

from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.text.formatting import truncate_label
from probing.runs.record import Run
from probing.runs.response_table import RESPONSES_FILE

_MAX_EXAMPLE_LENGTH = 80


def build_responses_section(run: Run) -> PageSection | None:
    """Summarize the responses of each class, with an example, or of all rows in regression."""
    if run.responses is None:
        return None
    groups = run.responses.groupby("label") if run.dataset.classes else [("all", run.responses)]
    rows: list[dict[str, Cell | str]] = [
        {
            "Label": str(label),
            "Responses": Cell.from_number(len(table), format_spec=",d"),
            "Mean log-probability": Cell.from_number(table.mean_log_probability.mean()),
            "Empty": Cell.from_number((table.response.str.strip() == "").sum(), format_spec=",d"),
            "Cut off": Cell.from_number((table.finish_reason == "length").sum(), format_spec=",d"),
            "Example prompt": truncate_label(table.prompt.iloc[0], _MAX_EXAMPLE_LENGTH),
            "Its response": truncate_label(table.response.iloc[0], _MAX_EXAMPLE_LENGTH),
        }
        for label, table in groups
    ]
    caption = "The model's responses to the training and test prompts."
    return PageSection("Responses", [Table("responses", rows, caption, links={"All responses": RESPONSES_FILE})])
