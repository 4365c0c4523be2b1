"""The files that are exported for each figure of a page."""

from collections.abc import Sequence

from probing.reporting.figures.charts import ReportFigure
from probing.reporting.figures.drawing import plot_figure
from probing.reporting.figures.style import render_figure_files
from probing.runtime.spreadsheet import to_csv_bytes


def export_figures(figures: Sequence[ReportFigure]) -> dict[str, bytes]:
    """Render each figure as PNG, PDF and CSV. The result is indexed by path, relative to the page's directory."""
    files = render_figure_files({figure.name: plot_figure(figure) for figure in figures})
    return files | {f"figures/{figure.name}.csv": to_csv_bytes(figure.to_table()) for figure in figures}
