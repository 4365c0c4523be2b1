"""A flat view of a `Config`, indexed by dotted keys such as `model.name`."""

from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import get_type_hints

from probing.config.schema import Config

# These settings affect where and how fast a run executes. They are excluded from the run identity.
OPERATIONAL_KEYS = {
    "cache_dir",
    "data_dir",
    "token_budget",
    "also_read.positions",
    "also_read.sites",
    "trainer.accelerator",
    "trainer.devices",
    "probe.memory_gb",
    "model.device_map",
    "model.execution",
    "model.max_memory_gb",
    "model.trust_remote_code",
    "dataset.accept_terms",
}

# In these settings, ${name} is literal text and is not interpolated.
LITERAL_TEXT_KEYS = {
    "model.system_prompt",
    "model.chat_template_kwargs",
    "dataset.template",
    "dataset.question",
    "dataset.answers",
    "dataset.classes",
    "dataset.positive",
    "dataset.text",
    "dataset.label",
    "dataset.shared_labels",
    "dataset.covariates",
    "dataset.subgroups",
    "dataset.reference",
    "dataset.pair",
    "dataset.tools",
    "dataset.span",
    "dataset.group",
    "dataset.split",
    "noise.strings",
    "generation.stop",
}

_STRING_OR_LIST_KEYS = {
    *("dataset.path", "dataset.test_path", "dataset.span", "generation.stop"),
    *("dataset.label", "dataset.shared_labels", "dataset.covariates", "dataset.subgroups"),
}


def is_string_setting(key: str) -> bool:
    """Return whether the setting `key` is a string or a list of strings, even if its value looks like a number."""
    section, _, name = key.rpartition(".")
    section_type = get_type_hints(Config).get(section) if section else Config
    if not is_dataclass(section_type) or key in ("precision", "protocol"):  # These two select presets.
        return False
    is_string_or_list = key in _STRING_OR_LIST_KEYS
    return is_string_or_list or get_type_hints(section_type).get(name) in (str, str | None, list[str], list[str] | None)


def get_settings(config: Config) -> dict[str, object]:
    """Return the settings that determine a run's results, indexed by dotted key."""
    return flatten_settings(asdict(config))


def flatten_settings(nested: Mapping[str, object]) -> dict[str, object]:
    """Convert a dict of config sections to a dict with dotted keys, omitting `OPERATIONAL_KEYS`."""
    settings = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            settings.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            settings[key] = value
    return {key: value for key, value in settings.items() if key not in OPERATIONAL_KEYS}


def get_non_default_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the `settings` that differ from their defaults. Their hash is stable when a release adds a setting."""
    defaults = get_settings(Config())
    return {key: value for key, value in settings.items() if value != defaults.get(key)}
