"""Find the depth at which a language model represents a concept, with a linear probe on every layer."""

from importlib import import_module
from typing import TYPE_CHECKING

from probing.runtime.errors import ProbingError

if TYPE_CHECKING:
    from probing.api.comparison import Comparison, compare
    from probing.api.functions import extract, probe, probe_responses, scan
    from probing.api.precomputed import depth_points, fit_probes
    from probing.api.predictor import Predictor, load_probe
    from probing.api.result import Result, load
    from probing.api.targets import probe_targets

__all__ = [
    "Comparison",
    "Predictor",
    "ProbingError",
    "Result",
    "compare",
    "depth_points",
    "extract",
    "fit_probes",
    "load",
    "load_probe",
    "probe",
    "probe_responses",
    "probe_targets",
    "scan",
]
_MODULE_BY_NAME = {
    "Comparison": "comparison",
    "Predictor": "predictor",
    "Result": "result",
    "compare": "comparison",
    "depth_points": "precomputed",
    "fit_probes": "precomputed",
    "load": "result",
    "load_probe": "predictor",
    "probe_targets": "targets",
}


def __getattr__(name: str) -> object:
    """Import the API on first use, because it imports torch, which takes seconds that `--help` does not need.

    `__lazy_modules__` is not sufficient here. Python 3.12 ignores it, and would import torch before `cli.scripts`
    registers its exit handler, which would then skip the exit handlers of torch and its dependencies.
    """
    if name in __all__:
        module_name = _MODULE_BY_NAME.get(name, "functions")
        return getattr(import_module(f"probing.api.{module_name}"), name)
    raise AttributeError(f"module 'probing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
