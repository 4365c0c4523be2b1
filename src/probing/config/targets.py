"""The settings that select several label columns, covariates and subgroups."""

from dataclasses import replace

from probing.config.schema import METADATA_SETTINGS, Config, as_list, is_token_pooled
from probing.runtime.errors import ProbingError


def normalize_column_settings(config: Config) -> None:
    """Convert the settings to strings and lists of strings in place, and raise `ProbingError` if they conflict."""
    dataset = config.dataset
    for name in ("label", "shared_labels", *METADATA_SETTINGS):
        value = getattr(dataset, name)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in items) or (name == "label" and not items):
            raise ProbingError(f"dataset.{name}={value} must be a column name or a list of column names.")
        names = list(map(str, items))
        if len(set(map(_normalize_name, names))) < len(names):
            raise ProbingError(f"dataset.{name}={value} lists a column twice. Remove the repetition.")
        setattr(dataset, name, names[0] if name == "label" and len(names) == 1 else names or None)

    if dataset.shared_labels and not set(as_list(dataset.label)) <= set(dataset.shared_labels):
        raise ProbingError(f"dataset.shared_labels={dataset.shared_labels} must include dataset.label={dataset.label}.")
    label_names = as_list(dataset.shared_labels or dataset.label)
    if len(label_names) > 1:
        _validate_several_targets(config, label_names)
    # In the Python API and with grading, `dataset.label` does not name the column that provides the labels.
    has_label_column = dataset.path and not config.grades_responses
    for name in as_list(dataset.covariates) if has_label_column else ():
        if _normalize_name(name) in map(_normalize_name, as_list(dataset.label)):
            raise ProbingError(f"dataset.covariates includes the label column {name!r}. Remove it from the list.")
    if dataset.covariates and is_token_pooled(config.position):
        raise ProbingError(
            f"dataset.covariates are erased from one activation per row, but position={config.position} has one per "
            f"token. Use position={config.position.removesuffix('all')}mean, or dataset.subgroups."
        )


def expand_targets(config: Config) -> list[Config]:
    """Return the config of each run: one for each column of `dataset.label`, with the others in `shared_labels`."""
    dataset = config.dataset
    if isinstance(dataset.label, str):
        return [config]
    shared_labels = dataset.shared_labels or dataset.label
    return [
        replace(config, dataset=replace(dataset, label=name, shared_labels=shared_labels)) for name in dataset.label
    ]


def _validate_several_targets(config: Config, label_names: list[str]) -> None:
    conflicts = {
        "dataset.pair": config.dataset.pair,
        "dataset.per_class": config.dataset.per_class,
        f"position={config.position}": is_token_pooled(config.position),
        "generation": config.generates_responses,
        "causal": config.causal,
        "baselines.zero_shot": config.baselines.zero_shot,
    }
    for key, value in conflicts.items():
        if value:
            raise ProbingError(
                f"{key} requires a single label column, but the run has the targets {label_names}. Omit {key}, or "
                "probe one target at a time."
            )


def _normalize_name(name: str) -> str:
    return " ".join(name.split()).casefold()
