"""Groups of runs that differ only in their seed, labelled on each axis along which a sweep can vary."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probing.analysis.depth.points import DepthEstimate
from probing.config.settings import get_settings
from probing.runs.record import Run
from probing.sweeps.seed_statistics import ErrorBar, compute_error_bar
from probing.sweeps.training_steps import get_weight_names, parse_training_step

AXES = ("model", "dataset", "prompt", "precision", "noise", "setting")
# Runs are compared by what these settings resolve to: the weights, the rows, the effective precision and the metric.
SUPERSEDED_KEYS = ("seed", "model.name", "model.revision", "dataset.path", "precision", "metric")
# These settings change the preprocessing but not the dataset, so they belong to the "setting" axis.
_PREPROCESSING_KEYS = (
    "dataset.strip",
    "dataset.join_copies",
    "dataset.scale",
    "dataset.covariates",
    "dataset.subgroups",
)
_PROMPT_KEYS = (
    *("dataset.template", "dataset.question", "dataset.answers"),
    *("model.chat_template", "model.chat_template_kwargs", "model.system_prompt", "model.chat_date"),
)
# A label includes these hashes only if no other attribute distinguishes two runs.
_HASH_ATTRIBUTES = ("weights", "adapter_revision", "rows")


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed. Arrays are [seeds] unless stated, with NaN for a missing value."""

    labels: dict[str, str]  # A label for each of AXES. The combination is unique among groups with the same metric.
    runs: list[Run]
    job_names: list[str]  # One for each of `runs`.
    name: str | None = None  # The names that the caller of `probing.compare` gave to `runs`.

    @property
    def first_run(self) -> Run:
        return self.runs[0]

    @property
    def metric_title(self) -> str:
        return self.first_run.metric_title

    @property
    def parameter_count(self) -> int:
        return self.first_run.model.parameters or 0

    @property
    def architecture(self) -> Hashable:
        """A key that is equal for a model and its checkpoints, fine-tunes and adapters."""
        model = self.first_run.model
        entries = model.fingerprint_parts.config if model.fingerprint_parts else {}
        values = [entries.get(key) for key in ("model_type", "intermediate_size", "num_local_experts")]
        return (model.layers, model.width, *values) if entries else (model.family, model.parameters)

    @property
    def step_number(self) -> float:
        """The training step in the model's name, or infinity if the name contains none."""
        step = parse_training_step(self.first_run)
        return step.number if step else math.inf

    @property
    def layer_scores(self) -> np.ndarray:
        """The main score [seeds, layers]."""
        return np.array([run.get_scores(run.metric) for run in self.runs])

    @property
    def mean_scores(self) -> np.ndarray:
        """The main score [layers], averaged over the seeds."""
        return self.layer_scores.mean(0)

    @property
    def score_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and the maximum of the main score over the seeds, each [layers]."""
        return self.layer_scores.min(0), self.layer_scores.max(0)

    @property
    def peaks(self) -> np.ndarray:
        return np.array([run.peak.value for run in self.runs])

    @property
    def peak_error_bar(self) -> ErrorBar:
        return compute_error_bar(self.peaks, self.first_run.peak.interval)

    @property
    def chance_levels(self) -> np.ndarray:
        return np.array([run.chance for run in self.runs])

    @property
    def mean_chance_level(self) -> float:
        return self.chance_levels.mean()

    @property
    def zero_shot_scores(self) -> np.ndarray:
        return np.array([run.baselines.zero_shot for run in self.runs], float)

    @property
    def zero_shot_aucs(self) -> np.ndarray:
        return np.array([run.baselines.zero_shot_auc for run in self.runs], float)

    @property
    def concept_depths(self) -> np.ndarray:
        return _to_depth_array(run.points.concept_depth for run in self.runs)

    @property
    def concept_depth_error_bar(self) -> ErrorBar:
        estimate = self.first_run.points.concept_depth
        return compute_error_bar(self.concept_depths, estimate.interval if estimate else None)

    @property
    def settling_depths(self) -> np.ndarray:
        return _to_depth_array(run.points.settling_point for run in self.runs)

    @property
    def has_stable_depth(self) -> bool:
        """Whether any seed has a stable concept depth.

        A depth that is missing from many resamples can result from sampling variance, and would be ranked earliest.
        """
        estimates = (run.points.concept_depth for run in self.runs)
        return any(estimate and estimate.is_stable for estimate in estimates)

    def format_labels(self, axes: Iterable[str]) -> list[str]:
        """Return the labels on `axes` for display, omitting empty labels and `noise=none`."""
        labels = [f"noise={self.labels[axis]}" if axis == "noise" else self.labels[axis] for axis in axes]
        return [label for label in labels if label not in ("noise=none", "")]


class _AxisValue(NamedTuple):
    """A run's value on one axis: a short name, and the attributes that can distinguish runs with that name."""

    name: str
    attributes: dict[str, object]


def group_by_key[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Partition `items` into lists with equal `key`, in order of first occurrence."""
    partitions = defaultdict(list)
    for item in items:
        partitions[key(item)].append(item)
    return list(partitions.values())


def build_seed_groups(runs: Sequence[Run], names: Sequence[str] | None = None) -> list[SeedGroup]:
    """Group `runs` that differ only in their seed, sorted by model family, parameter count, step and labels.

    Runs with equal labels and seed but different scores, as under two different hooks, are labelled with their entry
    in `names`, which defaults to their index.
    """
    values_by_run = [_get_axis_values(run) for run in runs]
    # The name on the "setting" axis is the protocol, which is uninformative if all runs share it.
    unnamed_axes = ("prompt", "setting") if len({run.config.protocol for run in runs}) == 1 else ("prompt",)
    labels_by_axis = [
        _build_labels([values[axis] for values in values_by_run], include_name=axis not in unnamed_axes)
        for axis in AXES
    ]
    labelled_runs = zip(zip(*labels_by_axis), names or map(str, range(len(runs))), runs)
    groups = []
    for partition in group_by_key(labelled_runs, lambda item: (item[0], item[2].metric_title)):
        labels = dict(zip(AXES, partition[0][0]))
        # A duplicate run is not another seed.
        unique_runs = {
            (run.config.seed, repr([layer.scores for layer in run.layers])): (name, run) for _, name, run in partition
        }
        if len({seed for seed, _ in unique_runs}) == len(unique_runs):
            groups.append(
                SeedGroup(labels, [run for _, run in unique_runs.values()], [name for name, _ in unique_runs.values()])
            )
        else:
            groups += [
                SeedGroup(labels | {"model": f"{labels['model']} (run={name})"}, [run], [name])
                for name, run in unique_runs.values()
            ]
    return sorted(groups, key=_get_sort_key)


def find_varying_axes(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the axes on which the labels of `groups` differ."""
    return [axis for axis in AXES if len({group.labels[axis] for group in groups}) > 1]


def partition_by_labels(groups: Iterable[SeedGroup], *axes: str) -> list[list[SeedGroup]]:
    """Partition `groups` by their labels on `axes`, and by metric so that scores in a partition are comparable."""
    return group_by_key(groups, lambda group: (group.metric_title, *(group.labels[axis] for axis in axes)))


def partition_along_axis(groups: Iterable[SeedGroup], axis: str) -> list[list[SeedGroup]]:
    """Partition `groups` so that the groups in a partition differ only on `axis`."""
    return partition_by_labels(groups, *(other_axis for other_axis in AXES if other_axis != axis))


def partition_by_architecture(groups: Iterable[SeedGroup]) -> list[list[SeedGroup]]:
    return group_by_key(groups, lambda group: group.architecture)


def _get_sort_key(group: SeedGroup) -> tuple[str | float, ...]:
    return group.first_run.model.family or "", group.parameter_count, group.step_number, *group.labels.values()


def _to_depth_array(estimates: Iterable[DepthEstimate | None]) -> np.ndarray:
    return np.array([estimate.depth if estimate else math.nan for estimate in estimates])


def _get_axis_values(run: Run) -> dict[str, _AxisValue]:
    attributes: dict[str, dict[str, object]] = {axis: {} for axis in AXES}
    for key, value in get_settings(run.config).items():
        config_group, _, name = key.partition(".")
        if key in SUPERSEDED_KEYS:
            continue
        if key in _PROMPT_KEYS:
            attributes["prompt"][name] = value
        elif key == "transfer":  # Each dataset can have different transfer datasets.
            attributes["dataset"][key] = value
        elif config_group in AXES and key not in _PREPROCESSING_KEYS:
            attributes[config_group][name] = value
        else:
            attributes["setting"][key] = value
    parts = run.model.fingerprint_parts
    fingerprint = replace(parts, chat_template=None).hash if parts else run.model.fingerprint
    # The fingerprint depends on the precision, so the revision identifies the weights if there is one.
    attributes["model"]["weights"] = (run.model.revision or fingerprint or "")[:8]
    attributes["model"]["revision"] = (parse_training_step(run) and get_weight_names(run)["revision"]) or None
    attributes["model"]["adapter_revision"] = run.model.adapter_revision
    attributes["model"]["has_hooks"] = run.model.has_hooks
    attributes["dataset"]["rows"] = run.dataset.hash[:8]
    names = {
        "model": str(run.config.model.id),
        "dataset": run.dataset.name,
        # Each dataset has its own prompt, so labels distinguish only between prompts of the same dataset.
        "prompt": f"{run.dataset.name} {run.config.dataset.path or run.dataset.hash}",
        "precision": run.model.precision or "",
        "noise": run.config.noise.name,
        "setting": run.config.protocol,
    }
    return {axis: _AxisValue(names[axis], attributes[axis]) for axis in AXES}


def _build_labels(values: list[_AxisValue], include_name: bool) -> list[str]:
    """Label each of `values` with its name and the attributes that differ among the values with that name."""
    keys_by_name = {}
    for partition in group_by_key(values, lambda value: value.name):
        all_keys = dict.fromkeys(key for value in partition for key in value.attributes)
        varying_keys = [key for key in all_keys if _count_distinct_values(partition, [key]) > 1]
        readable_keys = [key for key in varying_keys if key not in _HASH_ATTRIBUTES]
        needs_hash = _count_distinct_values(partition, readable_keys) != _count_distinct_values(partition, varying_keys)
        keys_by_name[partition[0].name] = varying_keys if needs_hash else readable_keys
    labels = []
    for name, attributes in values:
        details = ", ".join(f"{key}={attributes.get(key)}" for key in keys_by_name[name])
        labels.append(details if not include_name else f"{name} ({details})" if details else name)
    return labels


def _count_distinct_values(values: list[_AxisValue], keys: list[str]) -> int:
    return len({repr([value.attributes.get(key) for key in keys]) for value in values})
