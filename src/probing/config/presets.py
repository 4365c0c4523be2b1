"""Construction of a validated `Config` from presets and keyword options. OmegaConf objects never leave this step."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from more_itertools import always_iterable
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from probing.config.error_messages import format_config_error, format_unknown_key_error
from probing.config.interpolation import escape_interpolations, resolve_interpolations
from probing.config.naming import derive_dataset_name
from probing.config.schema import Config, DatasetConfig
from probing.config.settings import flatten_settings, get_settings, is_string_setting
from probing.config.targets import normalize_column_settings
from probing.config.validation import validate_config
from probing.runtime.errors import ProbingError

_SOURCE_NAME_KEYS = ("model.id", "model.name", "model.family", "dataset.name", "dataset.path")
_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# conf/ is inside the package in a wheel, and at the repository root in a clone.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "conf" if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parents[1] / "conf"
)


def build_config(*overrides: object) -> Config:
    """Merge the nested dicts `overrides` over the defaults in order, validate, and fill in derived settings.

    Values are taken literally: `${...}` is not interpolated.
    """
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Config), *map(escape_interpolations, overrides))
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ProbingError(format_config_error(error)) from error
    validate_config(config)
    normalize_column_settings(config)
    if config.noise.name == "none" and config.noise.fraction:
        config.noise.name = "custom"
    if config.position == "auto" and config.generates_responses and not config.dataset.span:
        config.position = "response_last"
    if config.position == "auto":
        config.position = "span_last" if config.dataset.span else "last"
    if not isinstance(config.model.chat_template_kwargs, dict | None):
        raise ProbingError(
            f"model.chat_template_kwargs={config.model.chat_template_kwargs} must be a mapping, such as "
            "{enable_thinking:false}."
        )
    config.model.chat_template_kwargs = config.model.chat_template_kwargs or None
    if config.model.system_prompt is not None or config.model.chat_template_kwargs:
        config.model.chat_template = True
    if config.model.id is None:
        config.model.id = Path(config.model.name).name or "vectors"
    if config.model.adapter:  # A fine-tuned model must not be identified as the base model of a preset or the paper.
        config.model.id += f"+{Path(config.model.adapter).name}"
    if config.dataset.name is None:
        config.dataset.name = derive_dataset_name(config.dataset.path) or "data"
    return config


def build_config_from_options(model_name: str, options: Mapping[str, Any]) -> Config:
    """Build a config from Python keywords, such as `seed=1`, `protocol="paper"`, `probe={"C": 1}` or `C=1`.

    `model_name` is a local directory, a preset or a Hub ID. As in `transformers`, a directory takes precedence.
    """
    is_local_model = Path(model_name, "config.json").is_file()
    model_preset = None if is_local_model else read_preset("model", model_name)
    presets: list[object] = [{"model": model_preset or {"name": model_name}}]
    overrides: list[object] = []
    for keyword, value in options.items():
        if keyword in ("protocol", "noise", "generation") and isinstance(value, str):
            preset = read_preset(keyword, value)
            if preset is None:
                raise ProbingError(f"{keyword}={value} is not one of {', '.join(_list_preset_names(keyword))}.")
            presets.append(preset if keyword == "protocol" else {keyword: preset})
        else:
            section, _, name = _resolve_keyword(keyword).partition(".")
            overrides.append({section: {name: _to_builtin_types(value)} if name else _to_builtin_types(value)})
    return build_config(*presets, *overrides)


def resolve_transfer_datasets(config: Config, preset_directories: Sequence[Path] = ()) -> list[DatasetConfig]:
    """Return a dataset config for each entry of `transfer`: a preset, or a file with the training data's columns."""
    training_dataset, datasets = config.dataset, []
    for name in config.transfer:
        preset = read_preset("dataset", name, preset_directories)
        if preset:
            dataset = build_config({"dataset": preset}).dataset
        elif Path(name).expanduser().is_file():
            path = Path(name).expanduser().resolve()
            dataset = replace(
                training_dataset,
                name=derive_dataset_name(path),
                path=str(path),
                test_path=None,
                split=None,
                format=None,
                url=None,
            )
        else:
            preset_names = ", ".join(_list_preset_names("dataset"))
            raise ProbingError(f"transfer: {name} is neither a file nor one of the presets {preset_names}.")
        datasets.append(replace(dataset, limit=training_dataset.limit, accept_terms=training_dataset.accept_terms))
    return datasets


def get_preset_overrides(config: Config) -> dict[str, object]:
    """Return the settings that differ from the defaults and built-in presets, except model and dataset names."""
    dataset_preset = _read_builtin_preset("dataset", config.dataset.name)
    presets = {
        "model": _read_builtin_preset("model", config.model.id),
        # A user's file may have the same name as a preset.
        "dataset": dataset_preset if dataset_preset.get("url") == config.dataset.url else {},
        "noise": _read_builtin_preset("noise", config.noise.name),
    }
    defaults = {
        **get_settings(Config()),
        **flatten_settings(presets),
        **flatten_settings(_read_builtin_preset("protocol", config.protocol)),
    }
    defaults.update({"protocol": Config.protocol, "noise.name": Config().noise.name, "position": "last"})
    if config.dataset.shared_labels:  # Each target is identified by its own column, even if that is the default one.
        defaults.update({"dataset.label": None, "dataset.shared_labels": config.dataset.shared_labels})
    return {
        key: value
        for key, value in get_settings(config).items()
        if key not in _SOURCE_NAME_KEYS and _to_string_list(value) != _to_string_list(defaults.get(key))
    }


def check_yaml_strings(path: Path, group: str) -> None:
    """Raise `ProbingError` if YAML changes a string setting by parsing it as a number, as in `revision: 1.10`."""
    content = path.read_text("utf-8")
    literals, values = yaml.load(content, yaml.BaseLoader), OmegaConf.to_container(OmegaConf.create(content))
    for name, value in values.items() if isinstance(values, dict) else ():
        for literal, parsed in zip(always_iterable(literals[name]), always_iterable(value)):
            if is_string_setting(f"{group}.{name!s}") and type(parsed) in (int, float) and str(parsed) != literal:
                raise ProbingError(
                    f'{path}: YAML parses {name!s}: {literal} as the number {parsed}. Write "{literal}" in quotes.'
                )


def read_preset(group: str, name: str, preset_directories: Sequence[Path] = ()) -> dict[str, Any] | None:
    """Read the preset `name` of a config group, or return None. Built-in presets precede `preset_directories`."""
    path = _find_preset_file(group, name, preset_directories)
    if path is None:
        return None
    check_yaml_strings(path, group)
    return resolve_interpolations(cast(DictConfig, OmegaConf.load(path)), "" if group == "protocol" else f"{group}.")


@cache
def _read_builtin_preset(group: str, name: str | None) -> dict[str, object]:
    path = _find_preset_file(group, name)
    return yaml.safe_load(path.read_text("utf-8")) if path else {}


def _find_preset_file(group: str, name: str | None, preset_directories: Sequence[Path] = ()) -> Path | None:
    directories = (CONFIG_DIRECTORY, *preset_directories)
    paths = (path for directory in directories for path in (directory / group).glob("*.yaml"))
    return next((path for path in paths if path.stem == name), None)


def _list_preset_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def _resolve_keyword(keyword: str) -> str:
    """Return the dotted key of a keyword option, such as `probe.C` for `C`."""
    defaults = asdict(Config())
    if keyword in defaults or "." in keyword:
        return keyword
    sections = [section for section, value in defaults.items() if isinstance(value, dict) and keyword in value]
    if len(sections) != 1:
        raise ProbingError(format_unknown_key_error(keyword))
    return f"{sections[0]}.{keyword}"


def _to_string_list(value: object) -> list[str]:
    """Normalize a value for comparison, because `build_config` wraps scalars in lists and casts numeric names."""
    return [str(item) for item in always_iterable(value)]


def _to_builtin_types(value: Any) -> Any:
    """Convert paths, ranges, tuples and NumPy values to the built-in types that OmegaConf accepts."""
    if isinstance(value, dict):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value
