"""The sections of a run's page for attention heads and MLP neurons."""

from probing.reporting.figures.charts import HeatMap, ReportFigure
from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.text.formatting import truncate_label
from probing.runs.record import Run

_LISTED_HEAD_COUNT = 10


def build_head_section(run: Run) -> PageSection | None:
    if not run.heads:
        return None
    names = {run.metric: "score", f"{run.metric}_low": "low", f"{run.metric}_high": "high"}
    heads = run.heads.to_table().rename(columns=names)[["layer", "head", *names.values(), "rank"]]
    best_heads = heads["layer"].map({result.layer: result.best_head for result in run.layers})
    chart = HeatMap(
        table=heads.assign(marked=heads["head"] == best_heads),
        y="head",
        y_title="Head",
        value_title=run.metric_title,
        mark_title="Best head",
        details=["rank"],
    )
    caption = "One probe per head. A high score does not show that the model uses the head."
    rows = [
        {
            "Rank": Cell.from_number(head["rank"], format_spec="d"),
            "Layer": Cell.from_number(head["layer"], format_spec="d"),
            "Head": Cell.from_number(head["head"], format_spec="d"),
            run.metric_title: Cell.from_number(head["score"], (head["low"], head["high"])),
        }
        for head in heads.nsmallest(_LISTED_HEAD_COUNT, "rank").to_dict("records")
    ]
    table_caption = "The heads with the lowest cross-validated loss on the training rows."
    table = Table("heads", rows, table_caption, links={"All heads": "heads.csv"})
    return PageSection("Attention heads", [ReportFigure("heads", caption, [chart], column_count=1), table])


def build_neuron_section(run: Run) -> PageSection | None:
    if not run.neurons:
        return None
    rows = [
        {
            "Neuron": Cell.from_number(neuron.neuron, format_spec="d"),
            "Standardized weight": Cell.from_number(neuron.weight, format_spec="+.3g"),
            **({} if neuron.label is None else {"Toward class": Cell(truncate_label(neuron.label, 40))}),
        }
        for neuron in run.neurons
    ]
    caption = (
        f"The largest weights of the probe at layer {run.best_layer}. Correlated neurons share their weight, so it "
        "does not measure a neuron's importance."
    )
    return PageSection("Neurons", [Table("neurons", rows, caption)])
