"""The output of `probing-apply`, computed by the same `inference` functions that `Result` calls."""

__lazy_modules__ = ["probing.reporting.html.token_page"]

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast
from urllib.parse import quote

import numpy as np
import pandas as pd
import torch

from probing.cli.input_file import InputFile, is_probe_file, skip_invalid_labels
from probing.cli.output_table import ParsedChunk, build_output_table
from probing.data.examples import Examples
from probing.data.io.sources import TableChunk
from probing.extraction.extractor import ActivationExtractor
from probing.generation.generator import check_prompts
from probing.inference.evaluation import build_evaluation_set, inherit_dataset_config
from probing.inference.outputs import ProbeOutputs, resolve_false_positive_rate, resolve_probe_layer
from probing.inference.responses import add_labelled_responses
from probing.inference.runner import ProbeRunner, create_runner
from probing.inference.token_scoring import score_tokens
from probing.reporting.html.token_page import render_token_page
from probing.reporting.terminal import print_evaluation
from probing.runs.directory import load_run
from probing.runs.exported import load_exported_probe
from probing.runs.record import Run
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.spreadsheet import to_csv_bytes

logger = get_logger(__name__)

_MODEL_OPTIONS = (
    *("trust_remote_code", "device_map", "execution", "max_memory_gb", "max_tokens"),
    *("special_tokens", "adapter", "revision", "other_weights"),
)


def score_input_file(arguments: Namespace, input_file: InputFile) -> Iterator[bytes]:
    """Yield the output chunk by chunk: the input and its predictions as CSV, or the token scores as HTML or CSV."""
    path = arguments.run.expanduser()
    source = load_exported_probe(path) if is_probe_file(path) else load_run(path)
    layer = resolve_probe_layer(source, arguments.layer, arguments.false_positive_rate, arguments.positive)
    options = {name: getattr(arguments, name) for name in _MODEL_OPTIONS if getattr(arguments, name) is not None}
    runner = create_runner(source, arguments.model or None, options)
    is_page = arguments.tokens and not (arguments.output and arguments.output.suffix.lower() == ".csv")

    start_index, error_count, first_error = 0, 0, None
    for chunk in input_file.iter_chunks(as_single_chunk=is_page or input_file.has_labels):
        # Each chunk has its own extractor, because an extractor caches the tokens of its prompts.
        extractor = runner.create_extractor(Examples(fields=pd.DataFrame()), [layer])
        parsed = _parse_chunk(input_file, chunk, start_index, extractor, arguments.tokens)
        first_error = first_error or next(iter(parsed.errors.values()), None)
        if parsed.examples is None and not start_index:  # The cause is probably a setting, not the rows.
            raise ProbingError(f"None of the first {len(chunk.rows):,} rows can be scored. {first_error}")
        if not start_index and runner.model_difference and not input_file.has_labels:
            logger.info(runner.model_difference)
        if is_page:
            yield _render_token_page(arguments, parsed, runner, layer)
        elif not arguments.tokens:
            predictions = _predict_chunk(arguments, input_file, parsed, runner, extractor)
            yield to_csv_bytes(build_output_table(input_file, parsed, predictions), has_header=not start_index)
        elif parsed.examples is not None:
            table = score_tokens(runner, parsed.examples, [layer]).to_table()
            yield to_csv_bytes(table.assign(row=start_index + parsed.valid_indices[table["row"]]), not start_index)
        start_index, error_count = start_index + len(chunk.rows), error_count + len(parsed.errors)
        if start_index < input_file.scan.row_count:
            logger.info(f"Scored {start_index:,} of {input_file.scan.row_count:,} rows")
    if error_count:
        logger.warning(f"{error_count:,} of {start_index:,} rows could not be scored. The first is {first_error}")


def _parse_chunk(
    input_file: InputFile, chunk: TableChunk, start_index: int, extractor: ActivationExtractor, scores_tokens: bool
) -> ParsedChunk:
    """Parse the rows of `chunk` that are valid and have the probed tokens, and collect the errors of the others."""
    parse_rows = partial(input_file.parse_rows, chunk, has_conversations=input_file.has_conversations(chunk))

    def validate_rows(indices: np.ndarray) -> None:
        if extractor.spec.generation:
            check_prompts(extractor, parse_rows(indices))
        elif scores_tokens and not extractor.spec.has_sequence_score:
            extractor.tokenize_examples(parse_rows(indices))
        else:
            extractor.build_items(parse_rows(indices), extractor.spec.position)

    all_indices = np.arange(len(chunk.rows))
    errors = _find_row_errors(validate_rows, all_indices)
    valid_indices = np.setdiff1d(all_indices, list(errors))
    examples = parse_rows(valid_indices) if len(valid_indices) else None
    return ParsedChunk(chunk, start_index, valid_indices, examples, errors)


def _find_row_errors(validate_rows: Callable[[np.ndarray], None], indices: np.ndarray) -> dict[int, str]:
    """Return the error message of each of `indices` that `validate_rows` rejects, by bisection."""
    try:
        validate_rows(indices)
        return {}
    except ProbingError as error:
        if len(indices) == 1:
            return {int(indices[0]): str(error)}
    first_half, second_half = np.array_split(indices, 2)
    return _find_row_errors(validate_rows, first_half) | _find_row_errors(validate_rows, second_half)


def _predict_chunk(
    arguments: Namespace,
    input_file: InputFile,
    parsed: ParsedChunk,
    runner: ProbeRunner,
    extractor: ActivationExtractor,
) -> pd.DataFrame:
    """Return one row of predictions per example, and print the evaluation scores if the file has labels."""
    examples, (layer,), probes = parsed.examples, extractor.layers, runner.run.probes
    rate = resolve_false_positive_rate(runner.run, arguments.false_positive_rate)
    if examples is None:
        table = probes.build_prediction_table(torch.empty(0, probes.decoder.output_count), layer, rate)
        word_columns = ["row", "word"] if input_file.by_word else []
        generation = extractor.spec.generation
        response_columns = ["sample", "response"][generation.sample_count == 1 :] if generation else []
        return table.reindex(columns=[*word_columns, *response_columns, *table, "truncated"])

    evaluation_set, run = None, cast(Run, runner.run)  # Only a run directory has labels.
    if input_file.has_labels:
        with skip_invalid_labels(arguments):
            parse_columns = input_file.parse_references if run.config.grades_responses else input_file.parse_labels
            columns = parse_columns(parsed.chunk.table.iloc[parsed.valid_indices], examples)
            columns = add_labelled_responses(run, runner, columns)
            examples = columns.examples
            evaluation_set = build_evaluation_set(run, columns, inherit_dataset_config(run, input_file.dataset))
    examples = runner.add_responses(examples)
    if evaluation_set and arguments.layer is None:
        outputs = ProbeOutputs.from_examples(runner, examples, probes.layers)
    else:
        outputs = ProbeOutputs.from_examples(runner, examples, [layer], extractor)
    if evaluation_set:
        with skip_invalid_labels(arguments):
            print_evaluation(run, outputs.evaluate(evaluation_set), to_stderr=arguments.output is None)
    elif input_file.has_labels and runner.model_difference:  # An evaluation reports this as a finding.
        logger.info(runner.model_difference)
    is_truncated = [prompt.is_truncated for prompt in extractor.tokenize_examples(examples)]
    return outputs.predict(layer, rate).assign(truncated=is_truncated)


def _render_token_page(arguments: Namespace, parsed: ParsedChunk, runner: ProbeRunner, layer: int) -> bytes:
    scores = score_tokens(runner, cast(Examples, parsed.examples), runner.run.probes.layers)
    other_model = runner.config.model if runner.model_difference else None
    return render_token_page(runner.run, scores, layer, other_model, _get_report_url(arguments))


def _get_report_url(arguments: Namespace) -> str | None:
    """Return the URL of the run's page, if it has one. It is relative to the output file, if there is one."""
    path = arguments.run.expanduser().resolve() / "report.html"
    if not path.is_file():
        return None
    if arguments.output is None:
        return path.as_uri()
    return quote(path.relative_to(arguments.output.expanduser().resolve().parent, walk_up=True).as_posix())
