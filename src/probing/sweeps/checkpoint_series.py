"""The checkpoints of one training run, ordered by step."""

from collections.abc import Sequence
from pathlib import PurePath

from probing.sweeps.seed_groups import SeedGroup, group_by_key, partition_along_axis, partition_by_architecture
from probing.sweeps.training_steps import TrainingStep, get_weight_names, parse_training_step

CheckpointSeries = dict[str, SeedGroup]  # Indexed by the step's label: "base", a formatted number, or "final".


def find_checkpoint_series(groups: Sequence[SeedGroup]) -> list[CheckpointSeries]:
    """Find the series of two or more checkpoints that share an architecture, a lineage and all other settings."""
    return [
        series
        for models in partition_along_axis(groups, "model")
        for partition in partition_by_architecture(models)
        for series in _split_by_lineage(partition)
        if len(series) > 1
    ]


def _split_by_lineage(groups: Sequence[SeedGroup]) -> list[CheckpointSeries]:
    steps = [parse_training_step(group.first_run) for group in groups]
    numbered = [(step, group) for step, group in zip(steps, groups) if step]
    unnumbered = [group for step, group in zip(steps, groups) if not step]
    all_series = []
    for checkpoints in group_by_key(numbered, lambda item: item[0].lineage):
        checkpoints.sort(key=lambda item: item[0].number)
        first_step, first_group = checkpoints[0]
        base_models = (group for group in unnumbered if _is_base_model(group, first_group, first_step))
        final_models = (group for group in unnumbered if _is_final_model(group, first_group, first_step))
        series = dict(zip(["base"], base_models))
        series.update((f"{step.number:,.12g}", group) for step, group in checkpoints)
        series.update(zip(["final"], final_models))
        all_series.append(series)
    return all_series


def _is_base_model(candidate: SeedGroup, checkpoint: SeedGroup, step: TrainingStep) -> bool:
    """Return whether `checkpoint` is an adapter checkpoint and `candidate` is the same model without an adapter."""
    base_names = {**get_weight_names(checkpoint.first_run), "adapter": "", "adapter_revision": ""}
    return step.source_key.startswith("adapter") and get_weight_names(candidate.first_run) == base_names


def _is_final_model(candidate: SeedGroup, checkpoint: SeedGroup, step: TrainingStep) -> bool:
    """Return whether `candidate` is the result of the training run that wrote `checkpoint`.

    That is the main branch, the parent directory of the checkpoint, or a sibling directory with "final" in its name.
    """
    candidate_names, checkpoint_names = get_weight_names(candidate.first_run), get_weight_names(checkpoint.first_run)
    candidate_name, checkpoint_name = candidate_names.pop(step.source_key), checkpoint_names.pop(step.source_key)
    if candidate_names != checkpoint_names:
        return False
    if step.source_key.endswith("revision"):
        return candidate_name in ("", "main")
    path, directory = PurePath(candidate_name), PurePath(checkpoint_name).parent
    return bool(candidate_name) and (path == directory or (path.parent == directory and "final" in path.name))
