"""One job of `probing-train` or `probing-extract`. The data is validated before torch and Lightning are imported."""

__lazy_modules__ = [
    "probing.models.loading.loader",
    "probing.pipeline.extraction",
    "probing.pipeline.identity",
    "probing.pipeline.responses",
    "probing.pipeline.saving",
    "probing.pipeline.stages",
    "probing.pipeline.targets",
    "probing.reporting.terminal",
    "probing.runs.directory",
    "probing.runtime.trainer",
]

import time
from collections.abc import Sequence
from pathlib import Path

from probing.cli.process import limit_thread_count
from probing.config.naming import make_target_directory_names
from probing.config.presets import resolve_transfer_datasets
from probing.config.schema import Config
from probing.config.targets import expand_targets
from probing.data.loading import load_examples
from probing.data.preparation import ValidatedData, needs_split_for_extraction, validate_data
from probing.models.loading.loader import ModelLoader
from probing.pipeline.extraction import create_extractor, fill_cache
from probing.pipeline.identity import build_extraction_spec, compute_model_key, compute_run_identity
from probing.pipeline.responses import add_responses
from probing.pipeline.saving import save_run, write_sweep_report
from probing.pipeline.stages import run_pipeline
from probing.pipeline.targets import run_target_pipelines
from probing.reporting.terminal import print_job, print_run, print_sweep
from probing.runs.directory import find_finished_run
from probing.runs.manifest import (
    RESULTS_FILE,
    UNFINISHED_FILE,
    check_files_tracked,
    check_run_directory,
    check_sweep_directory,
)
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.escaping import escape_control_characters
from probing.runtime.trainer import is_nonzero_rank

logger = get_logger(__name__)


def run_training_job(
    config: Config, output_directory: Path, preset_directories: Sequence[Path], sweep_directory: Path | None
) -> None:
    """Run the pipeline and save the run, unless `output_directory` already contains it. Then print its summary."""
    start_time = time.perf_counter()
    if config.trainer.devices > 1:
        raise ProbingError(
            f"trainer.devices={config.trainer.devices} is supported only for extraction: run extract.py with it, then "
            "train.py without it. To shard one large model across GPUs, use model.device_map=auto."
        )
    if isinstance(config.dataset.label, list):
        _run_targets_job(config, output_directory, preset_directories, in_sweep=sweep_directory is not None)
        return
    if not (output_directory / RESULTS_FILE).exists():
        check_run_directory(output_directory)
    rows = load_examples(config.dataset, config)
    data = validate_data(rows, config, resolve_transfer_datasets(config, preset_directories))

    limit_thread_count()
    loader = ModelLoader(config)
    identity = compute_run_identity(config, data, compute_model_key(loader, build_extraction_spec(data.rows, config)))
    run = find_finished_run(output_directory, identity, config)
    if run:
        logger.info(f"{output_directory.name} is already finished")
    else:
        run = run_pipeline(create_extractor(data, config, loader), data, config, identity, start_time)
        save_run(run, output_directory, start_time, in_sweep=output_directory.resolve().parent == sweep_directory)
    if sweep_directory:
        print_job(run)
    else:
        print_run(run, output_directory)


def _run_targets_job(
    config: Config, output_directory: Path, preset_directories: Sequence[Path], in_sweep: bool
) -> None:
    """Save one run for each column of `dataset.label` in a subdirectory of `output_directory`, and compare them."""
    start_time, configs = time.perf_counter(), expand_targets(config)
    directories = [output_directory / name for name in make_target_directory_names(config.dataset.label)]
    check_sweep_directory(output_directory, has_report=not in_sweep)
    for directory in directories:
        if not (directory / RESULTS_FILE).exists():
            check_run_directory(directory)
    rows = load_examples(configs[0].dataset, config)
    targets = [
        validate_data(
            rows.select_target(config.dataset.shared_labels.index(config.dataset.label)),
            config,
            resolve_transfer_datasets(config, preset_directories),
        )
        for config in configs
    ]

    limit_thread_count()
    loader = ModelLoader(config)
    model_key = compute_model_key(loader, build_extraction_spec(rows, config))
    identities = [compute_run_identity(config, data, model_key) for config, data in zip(configs, targets)]
    runs = [run for run in map(find_finished_run, directories, identities, configs) if run]
    if len(runs) == len(configs):
        logger.info(f"{output_directory.name} is already finished")
    else:
        extractor = create_extractor(targets[0], configs[0], loader)
        runs = run_target_pipelines(extractor, targets, configs, identities, start_time)
    for run, directory in zip(runs, directories):
        save_run(run, directory, in_sweep=not in_sweep)
        print_job(run)
    if in_sweep:  # The job's marker is not in any of its runs' directories.
        check_files_tracked(output_directory, [UNFINISHED_FILE])
        (output_directory / UNFINISHED_FILE).unlink(missing_ok=True)
    else:
        print_sweep(write_sweep_report(output_directory), output_directory)


def run_extraction_job(config: Config, preset_directories: Sequence[Path]) -> None:
    """Cache the model outputs that a training job with the same `config` reads."""
    config = expand_targets(config)[0]
    rows = load_examples(config.dataset, config)
    if needs_split_for_extraction(config):
        data = validate_data(rows, config, resolve_transfer_datasets(config, preset_directories))
    else:  # A dataset that is too small to split can still be extracted.
        data = ValidatedData(rows)

    limit_thread_count()
    extractor = create_extractor(data, config)
    data = add_responses(extractor, data, config)
    fill_cache(extractor, data, config)
    if not is_nonzero_rank(config.trainer.devices):
        cache_directory = escape_control_characters(config.cache_dir)
        print(f"{len(data.rows):,} rows at {len(extractor.layers)} layers are cached in {cache_directory}")
