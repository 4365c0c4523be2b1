"""The generation stage: the model's responses to the prompts, and the labels that the grader gives them."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probing.analysis.diagnostics.responses import describe_dominant_label
from probing.analysis.metrics import choose_metric
from probing.config.schema import CUSTOM_GRADER, Config, DatasetConfig
from probing.data.examples import LabelledExamples
from probing.data.loading import relabel_examples
from probing.data.parsing.labels import Label
from probing.data.preparation import ValidatedData, check_splittable
from probing.data.splitting.deduplication import factorize_sorted
from probing.data.transfer import TransferSource
from probing.extraction.extractor import ActivationExtractor
from probing.generation.generator import generate_responses
from probing.generation.grading import GraderFunction, check_references, grade_responses
from probing.probes.estimators.registry import get_estimator_class
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json


def add_responses(
    extractor: ActivationExtractor, data: ValidatedData, config: Config, grader_function: GraderFunction | None = None
) -> ValidatedData:
    """Return `data` with one row per response, or unchanged if the run generates none or `data` already has them."""
    if not config.generates_responses or data.rows.responses is not None:
        return data
    _check_settings(data, config, grader_function)
    loader, grader = extractor.loader, grader_function or config.generation.grader
    start_time, previous_load_seconds = time.perf_counter(), loader.load_seconds

    def generate_and_grade(
        rows: LabelledExamples, dataset: DatasetConfig, known_classes: Sequence[Label] = ()
    ) -> LabelledExamples:
        rows = _distinguish_samples(generate_responses(extractor.with_template(dataset.template), rows))
        if rows.references is None:
            return rows
        return relabel_examples(rows, grade_responses(rows, grader), dataset, config, known_classes)

    rows = generate_and_grade(data.rows, config.dataset)
    transfer_sources = [
        TransferSource(source.dataset, generate_and_grade(source.rows, source.dataset, rows.classes))
        for source in data.transfer_sources
    ]
    try:
        check_splittable(rows, transfer_sources, config)
    except ProbingError as error:
        if description := describe_dominant_label(rows, min_fraction=0.8):
            raise ProbingError(f"{error} {description}") from error
        raise
    load_seconds = loader.load_seconds - previous_load_seconds
    generate_seconds = time.perf_counter() - start_time - load_seconds
    return ValidatedData(rows, transfer_sources, load_seconds, generate_seconds)


def hash_graded_labels(data: ValidatedData) -> str:
    """Return the hash that represents a grader function, whose code cannot be hashed, in the run identity."""
    all_rows = [data.rows, *(source.rows for source in data.transfer_sources)]
    return hash_json([[rows.classes, rows.source_indices.tolist(), rows.targets.tolist()] for rows in all_rows])


def _check_settings(data: ValidatedData, config: Config, grader_function: GraderFunction | None) -> None:
    """Raise the errors that do not depend on the responses, before any weights are loaded."""
    if config.generation.grader == CUSTOM_GRADER and grader_function is None:
        raise ProbingError(
            f"generation.grader={CUSTOM_GRADER} requires a function. Pass it to probing.probe_responses."
        )
    get_estimator_class(config.probe.kind)
    choose_metric(config.metric, np.arange(2), config.task != "regression", config.protocol)
    for rows in (data.rows, *(source.rows for source in data.transfer_sources)):
        check_references(rows, config.generation.grader)


def _distinguish_samples(rows: LabelledExamples) -> LabelledExamples:
    """Make rows duplicates only if their responses are equal too. Samples of one prompt still share a group."""
    assert rows.responses is not None
    response_ids = factorize_sorted([response.text for response in rows.responses])
    return replace(rows, duplicate_ids=factorize_sorted(rows.duplicate_ids * len(rows) + response_ids))
