"""One-line error messages for unknown settings and values of the wrong type."""

import difflib
import re
from dataclasses import asdict

from omegaconf.errors import OmegaConfBaseException

from probing.config.schema import Config


def format_config_error(error: OmegaConfBaseException) -> str:
    """Condense an OmegaConf exception to one line that names the key."""
    key, reason = str(error.full_key), str(error).splitlines()[0]
    if re.match(r"Key '.*' (is )?not in", reason):
        return format_unknown_key_error(key)
    return f"{key}: {reason}."


def format_unknown_key_error(key: str) -> str:
    """Return the error message for the unknown setting `key`, with the most similar valid keys."""
    valid_keys = [
        f"{section}.{name}".rstrip(".")
        for section, value in asdict(Config()).items()
        for name in (value if isinstance(value, dict) else [""])
    ]
    suffix_matches = [valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}")]
    suggestions = suffix_matches or difflib.get_close_matches(key, valid_keys, n=1)
    hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else "Run with --help to list the settings."
    return f"There is no setting {key}. {hint}"
