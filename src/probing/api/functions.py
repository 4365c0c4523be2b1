"""The functions of the Python API that run a model. Their keyword options mirror the command-line overrides."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from more_itertools import always_iterable
from torch import Tensor

from probing.api import inputs
from probing.api.comparison import Comparison
from probing.api.grading import get_grader_function, select_references
from probing.api.options import build_api_config, create_model_loader, select_loading_options
from probing.api.result import Result
from probing.api.types import Groups, Labels, ModelLike, Texts
from probing.config.schema import GenerationConfig
from probing.data.loading import build_examples, get_required_fields
from probing.data.preparation import validate_data
from probing.data.prompts import check_not_empty, get_field_names
from probing.extraction.extractor import ActivationExtractor
from probing.generation.grading import GraderFunction
from probing.pipeline.extraction import create_extractor
from probing.pipeline.identity import compute_model_key, compute_run_identity
from probing.pipeline.responses import add_responses, hash_graded_labels
from probing.pipeline.stages import run_pipeline
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec


@use_full_precision()
def extract(model: ModelLike, texts: Texts, **options: object) -> Tensor:
    """Extract the activation of each text at each layer.

    Args:
        model: A preset name, a Hugging Face Hub ID, a local directory, or a loaded `transformers` model, which is
            not modified.
        texts: The examples, in any form that `probe` accepts. Whitespace is preserved unless `strip=True`.
        **options: The model and extraction options of `probe`, such as `template`, `position`, `site`, `layers`,
            `max_tokens`, `precision` and `tokenizer`.

    Returns:
        A CPU tensor `[layers, rows, features]` in the model's dtype. Lists of words give one row per word, in order.

    Raises:
        ProbingError: If a text is empty, an option is invalid, or the model cannot be loaded.
    """
    config = build_api_config(model, options, texts)
    if config.generates_responses:
        raise ProbingError("extract does not generate responses. Omit generation, or use probing.probe_responses.")
    span = inputs.resolve_span(texts, options, config.dataset.span)
    examples = inputs.parse_texts(
        texts, get_field_names(config.dataset.template), config.dataset.text, span, config.dataset.tools
    )
    check_not_empty(examples.fields)
    spec = ExtractionSpec.from_config(config, examples, strip=config.dataset.strip is True)
    extractor = ActivationExtractor.from_config(create_model_loader(model, config, options), spec, config)
    return extractor.extract_activations(examples.with_noise(config.noise, config.seed)).to_tensor()


@use_full_precision()
def probe(
    model: ModelLike, texts: Texts, labels: Labels | None, groups: Groups | None = None, **options: object
) -> Result:
    """Extract activations, fit a linear probe to each layer, and score the probes on held-out rows.

    Args:
        model: A preset name such as "smollm135m", a Hugging Face Hub ID, a local directory, or a loaded
            `transformers` model, which is not modified.
        texts: One example per row: a string, a list of words, or a list of chat messages. For a template with
            several fields, a DataFrame with one column per field.
        labels: One class per row, or one number with `task="regression"`. For lists of words, one list of labels per
            row. Labels are matched to `texts` by position, not by pandas index.
        groups: One group ID per row. No split separates rows that have the same ID or duplicate texts.
        **options: Any setting in docs/configuration.md. Pass it by its name (`seed=1`), by the last part of its dotted
            name (`C=1` for `probe.C`), or in a dict (`probe={"C": 1}`). Common options, with their defaults:

            - `template="{text}"`: the prompt into which each text is inserted.
            - `chat_template=False`: whether to send the prompt as a user message in the model's chat template.
            - `position="auto"`: the probed token or pooling, such as "last", -2, "text_last" or "text_mean".
              "auto" is the last token of the prompt, or of the span if there is one.
            - `site="block_output"`: or "attention_heads", "attention_output", "mlp_input", "mlp_hidden" or
              "mlp_output".
            - `layers=None`: a list of layer indices. None selects all layers.
            - `max_tokens=None`: the maximum prompt length. None selects the model's context length.
            - `task="classification"`: or "regression".
            - `metric="auto"`: the main score, such as "accuracy", "balanced_accuracy", "auc", "r2" or "spearman".
            - `positive=None`: the positive class of binary labels.
            - `split="holdout"`: or "kfold", "paper", or a sequence with "train" or "test" for each row.
            - `test_size=0.4`, `folds=5`: the test fraction for "holdout", and the number of folds for "kfold".
            - `kind="logistic"`: or "mean_difference" or "mlp". For regression, "logistic" fits ridge regression.
            - `C=[1e-4, ..., 10]`: the inverse regularization strength, or a list of values to cross-validate.
            - `transfer=[]`: dataset presets or files on which the probes are also scored.
            - `covariates=None`: a DataFrame or Series of columns to control for. The result gains their baseline, and
              each layer's `adjusted_score` after they are erased.
            - `subgroups=None`: a DataFrame or Series of columns by which `Result.subgroups` breaks down the scores.
            - `limit=None`: the approximate size of a stratified sample of the rows.
            - `precision="auto"`: or "fp32", "bf16", "fp16", "int8" or "nf4".
            - `accelerator="auto"`: or "cpu", "cuda" or "mps".
            - `tokenizer=None`: the tokenizer of a loaded model. None loads it by the model's name.
            - `seed=0`: the seed for sampling, splitting, noise, the control and the bootstrap.

    Returns:
        A `Result` with the scores of each layer, the depth metrics and the trained probes.

    Raises:
        ProbingError: If the data or an option is invalid, a class is too small to split, or the model cannot be
            loaded.

    Example:
        result = probing.probe("smollm135m", data.text, data.label, groups=data.city)
        result.layers.accuracy.max(), result.points.concept_depth
    """
    for name in ("position", "site"):
        if isinstance(options.get(name), list | tuple):
            raise ProbingError(f"probe takes a single {name}, not {options[name]}. Use probing.scan for several.")
    (result,) = _probe_variants(model, texts, labels, groups, options, variants=[{}])
    return result


@use_full_precision()
def probe_responses(
    model: ModelLike,
    prompts: Texts,
    references: Labels | None = None,
    groups: Groups | None = None,
    grader: str | GraderFunction = "contains",
    **options: object,
) -> Result:
    """Generate a response to each prompt, grade it, and probe every layer for the grade.

    Args:
        model: A preset name, a Hugging Face Hub ID, a local directory, or a loaded causal language model.
        prompts: One string or one list of chat messages per row, or a DataFrame with the fields of `template`.
        references: For each prompt, the correct answer or a list of accepted answers. Optional with a grader function.
        groups: One group ID per row, as for `probe`. The samples of one prompt always share a group.
        grader: "contains", "exact", "numeric", or a function `(prompt, response, reference) -> label`.
        **options: The options of `probe`, and these, with their defaults:

            - `generation="greedy"`: or "sample", with `temperature=1.0` and `sample_count=1`.
            - `max_new_tokens=64`: the maximum length of a response.
            - `stop=None`: strings that end a response. None selects a line break, or none with a chat template.
            - `position="response_last"`: or "prompt_last", "response_first", "response_mean" and so on.

    Returns:
        A `Result`, whose `responses` has each labelled response. Its `predict` generates and scores new responses.

    Raises:
        ProbingError: If a reference is empty, a grade has too few rows to split, or `probe` would raise.

    Example:
        result = probing.probe_responses("smollm135m", data.question, data.answer, template="Q: {text}\\nA:")
        result.responses.label.mean(), result.summary["baselines"]["log_probability"]
    """
    if references is None and not callable(grader):
        raise ProbingError(
            f"grader={grader!r} requires references. Pass references, or a grader function. To probe responses for "
            'your own labels, use probing.probe(model, prompts, labels, generation="greedy").'
        )
    if grader != GenerationConfig.grader:  # The default must not override generation={"grader": ...}.
        options["grader"] = grader
    return probe(model, prompts, None, groups, references=references, **options)


@use_full_precision()
def scan(
    model: ModelLike,
    texts: Texts,
    labels: Labels | None = None,
    groups: Groups | None = None,
    *,
    position: str | int | Iterable[str | int] | None = None,
    site: str | Iterable[str] | None = None,
    **options: object,
) -> Comparison:
    """Run `probe` for every combination of position and site, with one forward pass per prompt.

    Args:
        model: A preset name, a Hugging Face Hub ID, a local directory, or a loaded `transformers` model.
        texts: The examples, in any form that `probe` accepts.
        labels: One class or regression target per row.
        groups: One group ID per row. No split separates rows that have the same ID.
        position: One or more token positions, such as `["text_last", "last", -2]`.
        site: One or more of the sites that `probe` accepts, such as `["attention_output", "mlp_output"]`.
        **options: The options of `probe`, which apply to every run.
            To scan graded responses, omit `labels` and pass `references` or `grader`, as for `probe_responses`.

    Returns:
        A `Comparison` with one `Result` per combination.

    Raises:
        ProbingError: If neither `position` nor `site` is set, a row lacks a position, or `probe` would raise.
    """
    axes = {
        name: unique_values
        for name, values in {"position": position, "site": site}.items()
        if (unique_values := list(dict.fromkeys(map(str, always_iterable(values)))))
    }
    if not axes:
        raise ProbingError('scan requires position or site, for example position=["text_last", "last"].')
    options["also_read"] = {f"{name}s": values for name, values in axes.items()}
    variants = [dict(zip(axes, values)) for values in product(*axes.values())]
    return Comparison(_probe_variants(model, texts, labels, groups, options, variants))


def _probe_variants(
    model: ModelLike,
    texts: Texts,
    labels: Labels | None,
    groups: Groups | None,
    options: dict[str, object],
    variants: list[dict[str, str]],
) -> list[Result]:
    """Run the pipeline once per variant, a dict that overrides `options`. All are validated before the first run."""
    start_time = time.perf_counter()
    configs = [build_api_config(model, {**options, **variant}, texts) for variant in variants]
    config, dataset = configs[0], configs[0].dataset
    if config.grades_responses:
        labels = select_references(labels, options)
    columns = inputs.parse_labelled_columns(
        texts, labels, groups, get_required_fields(dataset, config), dataset, options, is_graded=config.grades_responses
    )
    transfer_datasets = inputs.resolve_transfer_files(config, columns)
    data = validate_data(build_examples(columns, dataset, config), config, transfer_datasets)
    loader = create_model_loader(model, config, options)
    extractors = [create_extractor(data, config, loader) for config in configs]
    # The identity covers the prompts, as on the command line. All variants share the responses.
    prompt_data, grader_function = data, get_grader_function(options)
    data = add_responses(extractors[0], data, config, grader_function)
    grader_key = [hash_graded_labels(data)] if grader_function else []
    for extractor in extractors[1:]:
        extractor.build_items(data.rows, extractor.spec.position)  # Raises if a row lacks the position.

    preloaded_model = model if isinstance(model, torch.nn.Module) else None
    loading_options = select_loading_options(options)
    results = []
    with TemporaryDirectory() as temporary_directory:
        if loader.preloaded_model and len(extractors) > 1:
            # A preloaded model bypasses the persistent cache, so the variants share their pass through a temporary one.
            extractors = [replace(extractor, cache_dir=Path(temporary_directory)) for extractor in extractors]
        for extractor, config in zip(extractors, configs):
            identity = compute_run_identity(config, prompt_data, compute_model_key(loader, extractor.spec) + grader_key)
            run = run_pipeline(extractor, data, config, identity, start_time)
            results.append(Result(run, preloaded_model, loading_options))
            start_time, data = time.perf_counter(), replace(data, load_seconds=0.0, generate_seconds=0.0)
    return results
