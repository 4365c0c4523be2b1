"""Conversion of the options `references` and `grader` of an API call to settings."""

from collections.abc import Mapping
from typing import Any

from probing.api.types import Labels
from probing.config.schema import CUSTOM_GRADER
from probing.generation.grading import GraderFunction
from probing.runtime.errors import ProbingError


def get_grader_function(options: Mapping[str, object]) -> GraderFunction | None:
    """Return the option `grader` if it is a function, and None if it is the name of a grader or is not set."""
    grader = options.get("grader")
    return grader if callable(grader) else None


def convert_grading_options(options: Mapping[str, object]) -> dict[str, object]:
    """Replace `references` and a grader function by settings. Either one makes `generation` default to "greedy"."""
    settings, grading_settings = dict(options), dict[str, object]()
    if settings.pop("references", None) is not None:
        grading_settings["reference"] = "reference"  # `probing-apply` will read the column of this name.
    if get_grader_function(options):
        grading_settings["grader"] = CUSTOM_GRADER
    if grading_settings and not isinstance(options.get("generation"), str):
        settings = {"generation.name": "greedy", **settings}
    return settings | grading_settings


def select_references(labels: Labels | None, options: Mapping[str, Any]) -> Labels | None:
    """Return the option `references` of a call whose labels come from grading, which must therefore pass none."""
    if labels is not None:
        raise ProbingError("labels cannot be combined with references or grader, which provide the labels.")
    if options.get("references") is None and not get_grader_function(options):
        raise ProbingError(
            "The Python API does not accept dataset.reference. Pass the answers themselves as references."
        )
    return options.get("references")
