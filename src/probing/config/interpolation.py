"""Control over which values OmegaConf's `${...}` interpolation applies to."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from probing.config.settings import LITERAL_TEXT_KEYS


def resolve_interpolations(node: DictConfig, key_prefix: str = "") -> dict[str, Any]:
    """Convert `node` to a plain dict, resolving interpolations in all settings except `LITERAL_TEXT_KEYS`.

    `key_prefix` is the dotted path of `node` in the config, such as `"dataset."`.
    """
    values: dict[str, Any] = {}
    for name, unresolved in node.items_ex(resolve=False):
        key = f"{key_prefix}{name!s}"
        if key in LITERAL_TEXT_KEYS:
            literal = OmegaConf.to_container(unresolved) if OmegaConf.is_config(unresolved) else unresolved
            values[str(name)] = _map_strings(literal, lambda string: string.replace("\\${", "${"))
        elif isinstance(node[name], DictConfig):
            values[str(name)] = resolve_interpolations(node[name], f"{key}.")
        else:
            value = node[name]
            values[str(name)] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return values


def escape_interpolations(value: object) -> Any:
    """Escape `${` in every string nested in `value`, so that OmegaConf reads the strings literally."""
    return _map_strings(value, lambda string: re.sub(r"(\\*)\$\{", r"\1\1\\${", string))


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value
