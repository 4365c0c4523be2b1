"""Quoting and reordering of command-line overrides, so that Hydra parses them as the user intended."""

import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from probing.config.settings import LITERAL_TEXT_KEYS, is_string_setting
from probing.runtime.errors import ProbingError

# Without these presets, a user's model or file would inherit the default preset's name, columns and template.
_IMPLIED_PRESETS = {"model.name": "model=hf", "dataset.path": "dataset=file"}
_VALUE_ELEMENT = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?P<unquoted>[^,\[\]()'"]+)""")


def normalize_arguments(arguments: list[str]) -> list[str]:
    """Return `arguments` with implied overrides added, values quoted where necessary, and flags moved to the end.

    Hydra accepts only one contiguous sequence of overrides, and Lightning appends overrides for each DDP rank.
    """
    overrides = [argument for argument in arguments if _is_override(argument)]
    flags = [argument for argument in arguments if not _is_override(argument)]
    values = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    is_sweep = "experiment" in values or "-m" in flags or "--multirun" in flags
    return [*_list_implied_overrides(values), *(_quote_override(override, is_sweep) for override in overrides), *flags]


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def _list_implied_overrides(values: dict[str, str]) -> list[str]:
    overrides = [
        preset for key, preset in _IMPLIED_PRESETS.items() if key in values and key.partition(".")[0] not in values
    ]
    # A local directory may be a copy of the preset's model, but another Hub ID is a different model.
    if (
        "model" in values
        and "model.name" in values
        and not Path(values["model.name"].strip("'\"")).expanduser().is_dir()
    ):
        overrides += [f"{key}=null" for key in ("model.id", "model.family") if key not in values]
    return overrides


def _quote_override(override: str, is_sweep: bool) -> str:
    """Quote and escape the value of `override` where Hydra would reject it or change it."""
    key, _, value = override.partition("=")
    setting = key.lstrip("+")
    is_template = setting in ("dataset.template", "dataset.question")
    is_free_text = setting == "model.system_prompt" and value != "null" and (not is_sweep or ", " in value)
    if setting == "model.system_prompt":
        value = value.replace("\\n", "\n")  # Templates accept the same escape sequence.
    is_string = is_string_setting(setting) or setting in ("hydra.run.dir", "hydra.sweep.dir")
    needs_quotes = (is_free_text or (is_template and "{" in value)) and not value.startswith(("'", '"'))
    if value.startswith("[") and value.endswith("]") and not is_template and not is_free_text:
        value = _VALUE_ELEMENT.sub(_quote_element, value) if is_string else value
    elif needs_quotes or not _is_valid_override(key, value):
        # The shell removes the quotes that Hydra needs around a template or a path with brackets.
        if is_sweep and re.search(r",\S", value):
            raise ProbingError(f"""In a sweep, quote each value of {key} for Hydra too: '{key}="one","two"'""")
        value = _quote_string(value)
    elif is_string and not value.startswith("range(") and ("${" not in value or setting in LITERAL_TEXT_KEYS):
        value = _VALUE_ELEMENT.sub(_quote_element, value)
    if setting in LITERAL_TEXT_KEYS:  # Prevent interpolation.
        value = re.sub(r"(?<!\\)\$\{", r"\\${", value)
    return f"{key}={value}"


def _is_valid_override(key: str, value: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return False
    return True


def _quote_element(match: re.Match[str]) -> str:
    """Quote an element of a value if Hydra would not preserve it. For example, it would convert 1.10 to 1.1."""
    element = match["unquoted"]
    if not element or element.isspace():
        return match[0]
    if not _is_valid_override("key", element):  # Hydra's grammar rejects accents and characters such as ! or <.
        return _quote_string(element.strip())
    parsed = OverridesParser.create().parse_override(f"key={element}").value()
    return _quote_string(element.strip()) if isinstance(parsed, bool | int | float) or "${" in element else element


def _quote_string(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()
