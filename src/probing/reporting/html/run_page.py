"""The report page of one run."""

from collections.abc import Callable

from probing.config.settings import get_settings
from probing.reporting.figures.export import export_figures
from probing.reporting.html.components import PageSection
from probing.reporting.html.rendering import render_page
from probing.reporting.html.sections import analyses, covariates, erasure, overview, scores, selected_layer, units
from probing.reporting.html.sections.responses import build_responses_section
from probing.reporting.text.glossary import define_depth_metrics
from probing.reporting.text.summary import format_run_title
from probing.runs.record import Run

# The sections that follow the main curve and the selected layer, in order. A builder returns None if it has no data.
_SECTION_BUILDERS: tuple[Callable[[Run], PageSection | None], ...] = (
    scores.build_results_section,
    units.build_head_section,
    units.build_neuron_section,
    build_responses_section,
    covariates.build_covariate_section,
    covariates.build_subgroup_section,
    analyses.build_causal_section,
    erasure.build_erasure_section,
    scores.build_published_section,
    analyses.build_transfer_section,
    analyses.build_learning_section,
    analyses.build_monitoring_section,
    scores.build_layer_scores_section,
)


def render_run_report(run: Run, in_sweep: bool) -> dict[str, bytes]:
    """Render the page, its figures and their data, indexed by path relative to the run directory.

    If `in_sweep` is true, the page links to the sweep's report in the parent directory.
    """
    curve_section, layer_figures = overview.build_curve_section(run), selected_layer.build_layer_figures(run)
    sections = [section for build_section in _SECTION_BUILDERS if (section := build_section(run))]
    page = render_page(
        "run.html",
        run=run,
        title=format_run_title(run),
        in_sweep=in_sweep,
        key_numbers=overview.build_key_numbers(run),
        task=overview.describe_task(run),
        curve_section=curve_section,
        layer_figures=layer_figures,
        error_list=selected_layer.build_error_list(run),
        sections=sections,
        settings=_collect_settings(run),
        definitions=define_depth_metrics(run.config.points),
    )
    figures = [*layer_figures, *(figure for section in (curve_section, *sections) for figure in section.figures)]
    return {**export_figures(figures), "report.html": page.encode()}


def _collect_settings(run: Run) -> dict[str, object]:
    """Return the settings that have a value, the resolved model and data, and the package versions."""
    settings = {
        **get_settings(run.config),
        "effective precision": run.model.precision,
        "model revision": run.model.revision,
        "data hash": run.dataset.hash,
        **run.versions,
    }
    return {key: value for key, value in settings.items() if value not in (None, [], "")}
