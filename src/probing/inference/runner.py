"""Application of a run's probes to a model, with the extraction settings that they were trained with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from probing.analysis.diagnostics.lengths import check_input_lengths
from probing.config.presets import build_config_from_options
from probing.config.schema import Config
from probing.config.validation import is_local_directory
from probing.data.examples import Examples
from probing.data.prompts import check_not_empty
from probing.extraction.extractor import ActivationExtractor
from probing.generation.generator import generate_responses
from probing.models.fingerprint import find_changed_entry
from probing.models.loading.loader import ModelLoader
from probing.models.loading.precision import get_effective_precision
from probing.models.weight_hash import get_weights_info
from probing.models.wrapper import ModelWrapper
from probing.probes.pooled import PooledProbe
from probing.runs.exported import ProbeSource
from probing.runs.migrations import format_1_probes
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError

logger = get_logger(__name__)

# Fields of `ExtractionSpec` that inference options cannot override.
_FIXED_SPEC_FIELDS = (
    "site",
    "position",
    "chat_template",
    "chat_template_kwargs",
    "chat_date",
    "tools",
    "system_prompt",
    "template",
    "strip",
    "generation",
)


@dataclass(frozen=True)
class ProbeRunner:
    """A run's probes and the model to apply them to. The weights load on first use."""

    run: ProbeSource
    loader: ModelLoader
    config: Config
    other_weights: bool  # True if the model may differ from the run's model in everything but its shape.

    @cached_property
    def wrapper(self) -> ModelWrapper:
        """The loaded model, which must have the layer count and hidden size of the run's model."""
        expected, loader = self.run.model, self.loader
        if (loader.layer_count, loader.hidden_size) != (expected.layers, expected.width):
            raise ProbingError(
                f"The probes were trained on {expected.name or 'a local model'}, which has {expected.layers} layers of "
                f"width {expected.width}, but {loader.name or 'this model'} differs from it in its weights' shape: "
                f"{loader.layer_count} layers of width {loader.hidden_size}."
            )
        return loader.load_model(loader.device, self.run.spec.site)

    @cached_property
    def model_difference(self) -> str | None:
        """A sentence that states how the model differs from the run's model, or None if they are the same."""
        expected, difference = self.run.model, _describe_model_difference(self.run, self.loader, self.wrapper)
        return difference and (
            f"The probes were trained on {expected.name or 'a local model'} (revision {expected.revision}), and "
            f"{self.loader.name or 'this model'} differs from it in {difference}."
        )

    def check_model(self, examples: Examples | None, layer: int) -> None:
        """Raise `ProbingError` if the activations at `layer` would not match those that the probes were trained on."""
        if self.model_difference and not self.other_weights:
            raise ProbingError(
                f"{self.model_difference} Pass the original model, or set other_weights=True (--other-weights) to "
                "apply the probes to this one."
            )
        if not self.run.model.fingerprint_parts:
            change = format_1_probes.find_changed_extraction(self.loader, self.wrapper, self.run.spec, examples, layer)
            if change:
                raise ProbingError(
                    f"The probes are from release 0.1.0, which misread {change}. They must be trained again."
                )

    def create_extractor(self, examples: Examples, layers: list[int]) -> ActivationExtractor:
        """Validate `examples` and the model, and create an uncached extractor that stops after the last of `layers`."""
        check_not_empty(examples.fields)
        self.check_model(examples, max(layers))
        max_tokens = self.config.max_tokens or self.run.spec.max_tokens
        spec = replace(self.run.spec, special_tokens=self.config.dataset.special_tokens, max_tokens=max_tokens)
        return replace(ActivationExtractor.from_config(self.loader, spec, self.config), layers=layers, cache_dir=None)

    def add_responses(self, examples: Examples) -> Examples:
        """Return one row per generated response, or `examples` itself if the run generates none or it has them."""
        if self.run.spec.generation is None or examples.responses is not None:
            return examples
        return generate_responses(self.create_extractor(examples, [self.run.best_layer]), examples)

    def compute_logits(
        self, examples: Examples, layers: list[int], extractor: ActivationExtractor | None = None
    ) -> Tensor:
        """Return the logits `[layers, rows, outputs]` of the probes of `layers` on `examples`."""
        self.check_model(examples, max(layers))
        extractor, probe = extractor or self.create_extractor(examples, layers), self.run.probes.select_layers(layers)
        if not isinstance(probe, PooledProbe):
            return extractor.extract_transformed(examples, probe)
        for finding in check_input_lengths(probe, extractor.count_selected_tokens(examples)):
            logger.warning(finding.text)
        return extractor.extract_pooled(examples, probe.compute_row_logits)


def create_runner(
    run: ProbeSource,
    model: str | os.PathLike[str] | nn.Module | None,
    options: Mapping[str, object],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> ProbeRunner:
    """Create a runner for the probes of `run`.

    Args:
        run: The run whose probes are applied.
        model: A model name, a directory or a loaded model. If None, the name and revision recorded in `run` are used.
        options: Settings as keyword options, and `other_weights`. They override the run's model settings.
        tokenizer: The tokenizer to use in place of the one that is saved with the model.

    Raises:
        ProbingError: If the run has no model, or `options` changes a setting that the probes depend on.
    """
    if run.model.fingerprint is None:
        raise ProbingError(
            "The probes come from fit_probes and have no model. Pass activations to predict or evaluate."
        )
    options = dict(options)
    other_weights = bool(options.pop("other_weights", False))
    _check_fixed_settings(run, options)
    if model is None:
        _check_recorded_model(run, options)
    preloaded_model = model if isinstance(model, nn.Module) else None

    recorded_options: dict[str, object] = {"special_tokens": run.spec.special_tokens}
    # The recorded revision of a local directory is a hash of its files, which cannot be requested.
    if model is None and not is_local_directory(run.model.name):
        recorded_options["revision"] = run.model.revision
    if preloaded_model is None:
        recorded_options["precision"] = run.model.precision_setting
        replaces_weights = other_weights and (model is not None or "adapter" in options)
        if not replaces_weights and run.model.adapter not in (None, run.model.name):
            recorded_options["adapter"] = run.model.adapter
            if not is_local_directory(options.get("adapter", run.model.adapter)):
                recorded_options["adapter_revision"] = run.model.adapter_revision

    model_name = str(run.model.name) if model is None else get_model_name(model)
    config = build_config_from_options(model_name, recorded_options | options)
    _check_max_tokens(run.spec.max_tokens, config.max_tokens)
    return ProbeRunner(run, ModelLoader(config, preloaded_model, tokenizer), config, other_weights)


def get_model_name(model: object) -> str:
    """Return `model` as a string if it is a name or path, or the `name_or_path` of a loaded model."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not hasattr(model, "config"):
        raise ProbingError(f"model must be a name, a directory or a transformers model, got {type(model).__name__}.")
    return model.config.name_or_path


def _check_fixed_settings(run: ProbeSource, options: Mapping[str, object]) -> None:
    spec_settings = {name: getattr(run.spec, name) for name in _FIXED_SPEC_FIELDS}
    for name, value in {"precision": run.model.precision, **spec_settings}.items():
        if name in options:
            raise ProbingError(f"The probes were trained with {name}={value!r}, which cannot be changed. Omit {name}.")


def _check_recorded_model(run: ProbeSource, options: Mapping[str, object]) -> None:
    """Raise `ProbingError` if the model or its adapter has no recorded name. An exported probe omits local paths."""
    if run.model.name is None:
        raise ProbingError("The probe's file does not name its model, which was local. Pass model= (--model).")
    if run.model.adapter_revision and not (run.model.adapter or options.get("adapter")):
        raise ProbingError("The probe's file does not name its adapter, which was local. Pass adapter= (--adapter).")


def _check_max_tokens(trained_limit: int | None, requested_limit: int | None) -> None:
    if requested_limit is not None and (trained_limit is None or requested_limit < trained_limit):
        raise ProbingError(
            f"max_tokens={requested_limit} may only increase the run's limit, which is "
            f"{trained_limit or 'the context length of the model'}. Omit max_tokens."
        )


def _describe_model_difference(run: ProbeSource, loader: ModelLoader, wrapper: ModelWrapper) -> str | None:
    """Return a noun phrase for the first part of the model that differs from the run's fingerprint, or None."""
    expected, fingerprint = run.model, run.model.fingerprint_parts
    if fingerprint is None:
        return format_1_probes.describe_model_difference(loader, wrapper, expected)
    if get_effective_precision(wrapper) != expected.precision:
        return f"its precision: it is loaded in {get_effective_precision(wrapper)}, not {expected.precision}"
    if loader.tokenizer_hash != fingerprint.tokenizer:
        return "its tokenizer"
    if loader.hash_chat_template(run.spec) != fingerprint.chat_template:
        return "its chat template"
    # Equal revisions identify the same model, even if quantization rounds differently on this device.
    is_same_adapter = loader.adapter_revision == expected.adapter_revision
    if loader.revision and loader.revision == expected.revision and is_same_adapter:
        return None
    changed_entry = find_changed_entry(fingerprint.config, loader.config_entries)
    if changed_entry:
        return f"its config's {changed_entry}"
    return "its weights or its adapter" if get_weights_info(wrapper).hash != fingerprint.weights else None
