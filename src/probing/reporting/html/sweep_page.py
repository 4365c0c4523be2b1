"""The report page, figures and tables of a sweep."""

from collections.abc import Mapping, Sequence

from probing.reporting.figures.charts import ReportFigure
from probing.reporting.figures.export import export_figures
from probing.reporting.figures.sweep_figures import build_curve_table, build_overlay_figure, build_sweep_figures
from probing.reporting.html import sweep_tables
from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.html.rendering import render_page
from probing.reporting.text.summary import describe_depth_rule
from probing.reporting.text.sweep_summary import (
    QUESTION_TITLES,
    build_mean_cosine_table,
    build_results_text_table,
    format_sweep_title,
    list_runs_without_signal,
    sort_contrasts,
)
from probing.runtime.spreadsheet import to_csv_bytes
from probing.sweeps.sweep import Question, Sweep

_INITIAL_SELECTION_SIZE = 6
_RESULTS_PATHS = {
    "CSV": "figures/results_table.csv",
    "Markdown": "figures/results_table.md",
    "LaTeX": "figures/results_table.tex",
}
_CURVE_FIGURE_TITLES = {
    "peaks": "Peak and concept depth by model and dataset",
    "rq1": "Curves by dataset",
    "rq2": "Curves by model size",
    "rq3": "Curves by model family",
    "weights": "Curves by weights",
    "models": "Curves by model",
    "noise": "Curves by noise",
    "precision": "Curves by precision",
    "prompt": "Curves by prompt",
    "setting": "Curves by setting",
    "rest": "Curves of runs without a counterpart",
}
_DIFFERENCE_DEFINITION = "The variant's {} minus the baseline's, with an uncorrected 95% interval."
_P_VALUE_DEFINITION = "The two-sided bootstrap p-value, after Holm's correction for all tests of the question."
_CONTRAST_DEFINITIONS = {
    "Contrast": "A comparison of two values of one setting, averaged over the pairs of runs that have both.",
    "Δ concept depth": _DIFFERENCE_DEFINITION.format("concept depth") + " The unit is percentage points.",
    "Δ peak": _DIFFERENCE_DEFINITION.format("peak"),
    "p (depth)": _P_VALUE_DEFINITION,
    "p (peak)": _P_VALUE_DEFINITION,
}


def render_sweep_report(sweep: Sweep, name: str) -> dict[str, bytes]:
    """Render the page, its figures and its tables, indexed by path relative to the sweep directory called `name`."""
    files = {"summary.csv": to_csv_bytes(sweep.build_summary_table())}
    if not sweep.runs:
        return files | {"report.html": render_page("sweep.html", title=name, sweep=sweep).encode()}
    figures, results = build_sweep_figures(sweep), build_results_text_table(sweep)
    files |= export_figures(list(figures.values()))
    files[_RESULTS_PATHS["CSV"]] = to_csv_bytes(sweep.results)
    files[_RESULTS_PATHS["Markdown"]] = results.format_markdown().encode()
    files[_RESULTS_PATHS["LaTeX"]] = results.format_latex().encode()
    named_runs = {sweep.get_run_name(job_name): run for job_name, run in sweep.runs.items()}
    files["figures/curves.csv"] = to_csv_bytes(build_curve_table(named_runs))
    for path, table in {"contrasts.csv": sweep.contrasts, "cosines.csv": sweep.cosines}.items():
        if not table.empty:
            files[path] = to_csv_bytes(table)
    results_table = Table("preview", results.to_records())
    return files | {"report.html": _render_sweep_page(sweep, figures, results_table).encode()}


def _render_sweep_page(sweep: Sweep, figures: Mapping[str, ReportFigure], results_table: Table) -> str:
    # Each seed's runs are consecutive, so that the first rows, which are selected initially, have different settings.
    grouped_jobs = [job_name for group in sweep.groups for job_name in group.job_names]
    job_names = sorted(dict.fromkeys([*grouped_jobs, *sweep.runs]), key=lambda name: sweep.runs[name].config.seed)
    return render_page(
        "sweep.html",
        title=format_sweep_title(sweep),
        sweep=sweep,
        labels_without_signal=list_runs_without_signal(sweep),
        run_table=sweep_tables.build_run_table(sweep, job_names),
        selected_indices=range(_INITIAL_SELECTION_SIZE),
        overlay=build_overlay_figure(sweep, job_names),
        questions=[
            (question.name, QUESTION_TITLES[question.name], sweep_tables.build_contrast_table(question))
            for question in sweep.questions
        ],
        contrast_run_indices=_list_contrast_run_indices(sweep.questions, job_names),
        pair_table=sweep_tables.build_paired_difference_table(sweep),
        results_table=results_table,
        results_paths=_RESULTS_PATHS,
        curve_figures={title: figures[name] for name, title in _CURVE_FIGURE_TITLES.items() if name in figures},
        sections=_build_sections(sweep, figures),
        definitions=_build_definitions(sweep),
    )


def _list_contrast_run_indices(questions: Sequence[Question], job_names: Sequence[str]) -> list[list[int]]:
    """Return the indices in `job_names` of each contrast's runs, in the order of the contrasts on the page."""
    indices = {job_name: index for index, job_name in enumerate(job_names)}
    return [
        [indices[job_name] for pair in contrast.pairs for group in pair for job_name in group.job_names]
        for question in questions
        for contrast in sort_contrasts(question.contrasts)
    ]


def _build_sections(sweep: Sweep, figures: Mapping[str, ReportFigure]) -> list[PageSection]:
    """Return the sections after the contrasts and the results table, without those that would be empty."""
    published_table = sweep_tables.build_published_table(sweep)
    cosine_rows: list[dict[str, Cell | str]] = [
        {**row, "Mean cosine": Cell(row["Mean cosine"], sort_key=float(row["Mean cosine"]))}
        for row in build_mean_cosine_table(sweep).to_records()
    ]
    cosine_table = Table("cosines", cosine_rows, links={"Data": "cosines.csv"})
    blocks_by_title: dict[str, Sequence[ReportFigure | Table | None]] = {
        "Positions": [figures.get("map")],
        "Checkpoints": [figures.get("training")],
        "Erasure": [figures.get("erasure")],
        "Transfer": sweep_tables.build_transfer_tables(sweep),
        "Directions": [figures.get("cosines"), cosine_table if cosine_table.rows else None],
        "Datasets": [sweep_tables.build_dataset_table(sweep), *sweep_tables.build_difficulty_tables(sweep)],
        "Published results": [published_table if published_table.rows else None],
    }
    sections = [PageSection(title, [block for block in blocks if block]) for title, blocks in blocks_by_title.items()]
    return [section for section in sections if section.blocks]


def _build_definitions(sweep: Sweep) -> dict[str, str]:
    """Return the definitions that only a sweep's page needs, and that of the concept depth under its settings."""
    rules = sorted({describe_depth_rule(run.config.points) for run in sweep.runs.values()})
    concept_depth = f"The relative depth of {'; or, in some runs, '.join(rules)}. A run without signal has none."
    definitions = {"Concept depth": concept_depth}
    if "dataset" in sweep.varying_axes:
        definitions["Normalized gain"] = "The peak minus chance, divided by 1 minus chance."
    return definitions | (_CONTRAST_DEFINITIONS if sweep.questions else {})
