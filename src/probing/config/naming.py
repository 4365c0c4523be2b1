"""Names of datasets and run directories, derived from the settings."""

import re
from collections.abc import Mapping
from pathlib import Path

from probing.config.schema import Config, as_list

_MAX_NAME_LENGTH = 40


def derive_dataset_name(path: object) -> str:
    """Return the stem of `path`, or the stems of a list of paths joined by `+`, ignoring compression suffixes."""
    file_names = [re.sub(r"(?i)\.(gz|bz2|xz|zst|zip)$", "", name) for name in as_list(path)]
    return "+".join(dict.fromkeys(Path(name).stem for name in file_names))


def format_run_name(settings: Mapping[str, object], run_hash: str) -> str:
    """Return a run's directory name: its model, its dataset, its main non-default settings and a hash prefix.

    `settings` is indexed by dotted keys, as `flatten_settings` returns it.
    """
    parts = [
        settings["model.id"] or Path(str(settings["model.name"])).name,
        settings["dataset.name"] or derive_dataset_name(settings["dataset.path"]),
    ]
    defaults = {"precision": ["auto"], "position": ["auto", "last"], "site": [Config.site], "protocol": ["standard"]}
    if settings["protocol"] != "standard":  # The protocol implies the site.
        del defaults["site"]
    parts += [settings[key] for key, default_values in defaults.items() if settings[key] not in default_values]
    if settings["noise.fraction"]:
        parts.append(f"noise-{settings['noise.name']}")
    if settings["generation.name"] != "none":
        parts.append(settings["generation.name"])
    if settings["seed"]:
        parts.append(f"seed{settings['seed']}")
    return "_".join([*map(sanitize_directory_name, parts), run_hash[:6]])


def make_target_directory_names(label_names: list[str]) -> list[str]:
    """Return a directory name for each label column. They are numbered if they would otherwise collide."""
    names = list(map(sanitize_directory_name, label_names))
    if len({name.casefold() for name in names} - {"", "figures"}) == len(names):
        return names
    return [sanitize_directory_name(f"{number}_{name}") for number, name in enumerate(names, 1)]


def sanitize_directory_name(name: object) -> str:
    """Replace unsafe characters in `name` with hyphens, truncate it, and remove leading dots."""
    return re.sub(r"[^\w.-]+", "-", str(name))[:_MAX_NAME_LENGTH].lstrip(".")
