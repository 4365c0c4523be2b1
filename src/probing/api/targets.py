"""`probe_targets`, which probes several label columns of the same texts."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from probing.api import inputs
from probing.api.comparison import Comparison
from probing.api.metadata import split_named_columns
from probing.api.options import build_api_config, create_model_loader, select_loading_options
from probing.api.result import Result
from probing.api.types import Groups, LabelTable, ModelLike, Texts
from probing.config.naming import make_target_directory_names
from probing.config.targets import expand_targets, normalize_column_settings
from probing.data.loading import build_examples, get_required_fields
from probing.data.preparation import validate_data
from probing.pipeline.extraction import create_extractor
from probing.pipeline.identity import compute_model_key, compute_run_identity
from probing.pipeline.targets import run_target_pipelines
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError


@use_full_precision()
def probe_targets(
    model: ModelLike, texts: Texts, label_frame: LabelTable, groups: Groups | None = None, **options: object
) -> Comparison:
    """Run `probe` for each column of `label_frame`, with one split, one extraction and one batched fit.

    Each target has its own main score, C, control and baselines. All targets have the same rows.

    Args:
        model: A preset name, a Hugging Face Hub ID, a local directory, or a loaded `transformers` model.
        texts: The examples, in any form that `probe` accepts.
        label_frame: A DataFrame, a dict of columns, or an array `[rows, targets]`. Each column has the form of
            `labels` in `probe`.
        groups: One group ID per row. No split separates rows that have the same ID.
        **options: The options of `probe`, which apply to every target. With `skip_unlabelled=True`, a row that lacks
            any label is skipped for all targets.

    Returns:
        A `Comparison` with one `Result` per column, in the order of the columns.

    Raises:
        ProbingError: If `probe` would raise for any column, or an option such as `causal` needs a single target.

    Example:
        comparison = probing.probe_targets("smollm135m", data.text, data[["lat", "lon"]], task="regression")
        comparison.table[["run", "peak", "concept_depth"]]
    """
    start_time = time.perf_counter()
    target_columns = split_named_columns("label_frame", label_frame)
    config = build_api_config(model, options, texts)
    if config.grades_responses:
        raise ProbingError(
            "label_frame cannot be combined with references or grader, which provide the labels. To probe graded "
            "responses, use probing.probe_responses."
        )
    config.dataset.label = list(target_columns)
    normalize_column_settings(config)
    configs = expand_targets(config)

    dataset = configs[0].dataset
    columns = inputs.parse_labelled_columns(
        texts,
        target_columns[dataset.label],
        groups,
        get_required_fields(dataset, config),
        dataset,
        options,
        target_columns=target_columns,
    )
    rows = build_examples(columns, dataset, config)
    targets = [
        validate_data(rows.select_target(index), config, inputs.resolve_transfer_files(config, columns))
        for index, config in enumerate(configs)
    ]

    loader = create_model_loader(model, config, options)
    extractor = create_extractor(targets[0], configs[0], loader)
    model_key = compute_model_key(loader, extractor.spec)
    identities = [compute_run_identity(config, data, model_key) for config, data in zip(configs, targets)]
    with TemporaryDirectory() as temporary_directory:
        if loader.preloaded_model and (config.transfer or config.baselines.untrained):
            # Each target requests these activations, and a preloaded model bypasses the persistent cache.
            extractor = replace(extractor, cache_dir=Path(temporary_directory))
        runs = run_target_pipelines(extractor, targets, configs, identities, start_time)
    preloaded_model = model if isinstance(model, nn.Module) else None
    results = [Result(run, preloaded_model, select_loading_options(options)) for run in runs]
    return Comparison(results, make_target_directory_names([*target_columns]))
