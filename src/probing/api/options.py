"""Conversion of the `model` argument and the keyword options of an API call to a `Config` and a `ModelLoader`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from probing.api.columns import are_column_names
from probing.api.grading import convert_grading_options
from probing.api.metadata import get_metadata_names
from probing.api.types import ModelLike, Texts
from probing.config.presets import build_config_from_options
from probing.config.schema import METADATA_SETTINGS, Config, DatasetConfig
from probing.config.settings import OPERATIONAL_KEYS
from probing.inference.runner import get_model_name
from probing.models.loading.loader import ModelLoader
from probing.runtime.errors import ProbingError

# The options that a `Result` reuses when it loads the model again, for example in `predict`.
_MODEL_LOADING_OPTIONS = (
    "tokenizer",
    "trust_remote_code",
    "device_map",
    "execution",
    "max_memory_gb",
    "accelerator",
    "token_budget",
    "cache_dir",
)
# The options that have an effect when stored probes are applied to a model.
_INFERENCE_KEYS = {
    *(key for key in OPERATIONAL_KEYS if key.startswith(("model.", "trainer."))),
    *("model.revision", "model.adapter", "model.adapter_revision", "dataset.special_tokens"),
    *("token_budget", "cache_dir", "tokenizer", "other_weights", "span", "max_tokens"),
}


def build_api_config(model: ModelLike, options: Mapping[str, object], texts: Texts | None = None) -> Config:
    """Build and validate the config of an API call. `texts` determines whether the option `span` names columns."""
    config = build_config_from_options(get_model_name(model), select_settings(convert_grading_options(options), texts))
    check_api_config(config)
    return config


def create_model_loader(model: ModelLike, config: Config, options: Mapping[str, Any]) -> ModelLoader:
    """Create a loader that uses `model` if it is already loaded, and the option `tokenizer` if it is set."""
    return ModelLoader(config, model if isinstance(model, nn.Module) else None, options.get("tokenizer"))


def select_loading_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return the `options` with which a `Result` loads the model again."""
    return {name: options[name] for name in _MODEL_LOADING_OPTIONS if name in options}


def select_settings(options: Mapping[str, object], texts: Texts | None = None) -> dict[str, object]:
    """Return the options that are config settings, without the tokenizer and per-row values."""
    settings = {
        key: value
        for key, value in options.items()
        if key != "tokenizer" and (key != "split" or isinstance(value, str))
    }
    if options.get("span") is not None and not are_column_names(options["span"], texts):
        settings["span"] = "span"  # `probing-apply` will read the spans from the column of this name.
    for setting in METADATA_SETTINGS:
        if setting in options:
            settings[setting] = get_metadata_names(setting, options[setting], texts)
    return settings


def check_api_config(config: Config) -> None:
    """Raise `ProbingError` for settings that only the command line supports."""
    dataset = config.dataset
    has_column_names = dataset.group or dataset.split or dataset.pair or dataset.shared_labels
    if dataset.path or dataset.test_path or has_column_names or dataset.label != DatasetConfig.label:
        raise ProbingError(
            "The Python API does not accept dataset.path, test_path, label, group, split or pair. Pass the values "
            "themselves as labels, groups= and split=."
        )
    if config.trainer.devices > 1:
        raise ProbingError(
            f"trainer.devices={config.trainer.devices} starts several processes, which only probing-extract supports."
        )


def check_inference_options(options: Mapping[str, object]) -> None:
    """Raise `ProbingError` for options that have no effect on stored probes, such as the settings of training."""
    keywords = {key.rpartition(".")[2] for key in _INFERENCE_KEYS}
    keys = []
    for keyword, value in options.items():
        keys += [f"{keyword}.{name}" for name in value] if isinstance(value, dict) else [keyword]
    if unused_keys := [key for key in keys if key not in _INFERENCE_KEYS | keywords]:
        raise ProbingError(
            f"The options {unused_keys} have no effect on trained probes. Omit them, or pass them to probing.probe. "
            f"The model options are {', '.join(sorted(keywords))}."
        )


def reject_model_options(model: ModelLike | None, options: Mapping[str, object]) -> None:
    """Raise `ProbingError` if `model` or any of `options` is passed together with activations."""
    if unused_keys := [*options] if model is None else ["model", *options]:
        raise ProbingError(
            f"The options {unused_keys} have no effect on activations, because no model runs. Omit them."
        )
