"""The section of a run's page for the erasure curve."""

from probing.reporting.figures.charts import ReportFigure
from probing.reporting.figures.run_figures import build_erasure_chart
from probing.reporting.html.components import PageSection
from probing.runs.record import Run

_LOSS_NAMES = {
    "cross_entropy": "the model's cross-entropy",
    "kl_divergence": "the KL divergence from the unedited next-token distribution",
    "mixed": "the cross-entropy, or the KL divergence where no token follows",
}


def build_erasure_section(run: Run) -> PageSection | None:
    erasure = run.erasure
    if not erasure:
        return None
    caption = (
        f"The label is erased at one layer in {erasure.rows:,} test rows, and the loss is {_LOSS_NAMES[erasure.loss]}, "
        "in nats. A small increase does not rule out use, and a large one may come from correlated features."
    )
    return PageSection(
        "Erasure", [ReportFigure("erasure", caption, [build_erasure_chart(run, erasure)], column_count=1)]
    )
