"""The title of a run, and the definition of its concept depth."""

from probing.config.presets import get_preset_overrides
from probing.config.schema import PointsConfig
from probing.reporting.text.formatting import truncate_label
from probing.runs.record import RunSummary

_MAX_TITLE_SETTINGS = 6
_PRIORITY_TITLE_KEYS = ("noise.name", "precision", "protocol", "seed", "position", "site")


def format_run_title(run: RunSummary) -> str:
    """Format the model and dataset of `run`, followed by the settings that differ from their presets."""
    overrides = get_preset_overrides(run.config)
    keys = dict.fromkeys([*(key for key in _PRIORITY_TITLE_KEYS if key in overrides), *overrides])
    settings = [f"{key.removesuffix('.name')}={truncate_label(overrides[key], 40)}" for key in keys]
    if len(settings) > _MAX_TITLE_SETTINGS:
        settings[_MAX_TITLE_SETTINGS - 1 :] = [f"{len(settings) - _MAX_TITLE_SETTINGS + 1} more settings"]
    return f"{run.config.model.id} on {run.dataset.name}" + (f" ({', '.join(settings)})" if settings else "")


def describe_depth_rule(config: PointsConfig) -> str:
    """Return the definition of the concept depth under `config`, as a noun phrase."""
    plateau = "its plateau, the mean of the stretch of layers within sampling error of the highest"
    reference = plateau if config.plateau else "its highest"
    return f"the first layer where the score has come {config.concept:.0%} of the way from chance to {reference}"
