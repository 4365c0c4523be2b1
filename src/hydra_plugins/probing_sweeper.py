"""A grid sweeper for probing jobs. It is in `hydra_plugins` because Hydra discovers sweepers only there."""

import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.core.utils import JobStatus
from omegaconf import OmegaConf

from probing.runs.manifest import check_sweep_directory, write_tracked_files
from probing.runtime.errors import ProbingError
from probing.runtime.escaping import escape_control_characters

_MODEL_OVERRIDE_PREFIXES = (
    "model=",
    "model.name=",
    "model.revision=",
    "model.adapter=",
    "model.device_map=",
    "model.execution=",
    "model.max_memory_gb=",
    "precision=",
)
_ALSO_READ_KEYS = {"position": "also_read.positions", "site": "also_read.sites"}


@dataclass
class SweeperConfig:
    """The settings under `hydra.sweeper`."""

    _target_: str = "hydra_plugins.probing_sweeper.ProbingSweeper"
    params: dict[str, str] | None = None
    grids: list[Any] = field(default_factory=list)  # Each is merged over `params`; the sweep is their union.
    report: bool = True


ConfigStore.instance().store(group="hydra/sweeper", name="probing", node=SweeperConfig, provider="concept-depth")


class ProbingSweeper(BasicSweeper):
    """A sweeper that groups jobs by model, so that each model loads once, and reports even if some jobs fail."""

    def __init__(self, params: dict[str, str] | None, grids: list[dict[str, str]], report: bool) -> None:
        super().__init__(max_batch_size=None, params=params)
        self.grids, self.report = grids or [{}], report

    def sweep(self, arguments: list[str]) -> Any:
        """Launch the jobs of the overrides `arguments`, write the report, and raise `ProbingError` if any failed."""
        assert self.config is not None and self.launcher is not None
        jobs = self._build_jobs(arguments)
        self.validate_batch_is_legal(jobs)
        directory = Path(self.config.hydra.sweep.dir)
        check_sweep_directory(directory, self.report)
        if type(self.launcher).__name__ == "SlurmLauncher" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise ProbingError(
                "hydra/launcher=submitit_slurm needs Slurm's sbatch and srun, which are not on PATH. Run the command "
                "on the cluster's login node, or remove this override."
            )
        write_tracked_files(directory, {"multirun.yaml": OmegaConf.to_yaml(self.config).encode()})
        try:
            results = self.launcher.launch(jobs, initial_job_idx=0)
        except Exception as error:  # If the cluster loses a job, the finished jobs are still reported.
            with suppress(ProbingError):
                self._write_report(directory)
            if type(error).__module__.startswith("submitit"):  # For example, sbatch rejected the partition.
                raise ProbingError(f"The launcher failed: {error}") from error
            raise
        failures = {
            Path(result.hydra_cfg.hydra.runtime.output_dir).name: str(result._return_value)
            for result in results
            if result.hydra_cfg and result.status != JobStatus.COMPLETED
        }
        for name, reason in failures.items():
            print(escape_control_characters(f"{name} failed: {reason}"), file=sys.stderr)
        self._write_report(directory)
        if failures:
            raise ProbingError(
                f"{len(failures)} of {len(results)} jobs failed. To retry only those, add hydra.sweep.dir={directory}"
            )
        return [results]

    def _build_jobs(self, arguments: list[str]) -> list[Sequence[str]]:
        assert self.hydra_context is not None
        parser = OverridesParser.create(config_loader=self.hydra_context.config_loader)
        jobs: dict[frozenset[str], Sequence[str]] = {}
        for grid in self.grids:
            overrides = [f"{key}={value}" for key, value in {**self.params, **grid}.items()] + arguments
            for job in self.split_arguments(parser.parse_overrides(overrides), None)[0]:
                jobs[frozenset(job)] = job
        jobs_by_model: dict[frozenset[str], list[Sequence[str]]] = {}
        for job_overrides in jobs.values():
            model_overrides = frozenset(
                override for override in job_overrides if override.lstrip("+").startswith(_MODEL_OVERRIDE_PREFIXES)
            )
            jobs_by_model.setdefault(model_overrides, []).append(job_overrides)
        return _add_also_read_overrides([job for model_jobs in jobs_by_model.values() for job in model_jobs], parser)

    def _write_report(self, directory: Path) -> None:
        if self.report:
            from probing.pipeline.saving import write_sweep_report
            from probing.reporting.terminal import print_sweep

            print_sweep(write_sweep_report(directory), directory)


def _add_also_read_overrides(jobs: list[Sequence[str]], parser: OverridesParser) -> list[Sequence[str]]:
    """Add `also_read` overrides to jobs that differ only in position and site, so that the first extracts for all."""
    group_keys = [
        frozenset(override for override in job if override.lstrip("+").partition("=")[0] not in _ALSO_READ_KEYS)
        for job in jobs
    ]
    values_by_group: dict[frozenset[str], dict[str, set[str]]] = {}
    for job, group_key in zip(jobs, group_keys):
        for override in parser.parse_overrides([item for item in job if item not in group_key]):
            value = override.value()
            text = value.text if isinstance(value, QuotedString) else str(value)
            values_by_key = values_by_group.setdefault(group_key, {})
            values_by_key.setdefault(_ALSO_READ_KEYS[override.key_or_group], set()).add(text)
    overrides_by_group = {
        group_key: [
            f"{key}={json.dumps(sorted(values), ensure_ascii=False)}"
            for key, values in values_by_key.items()
            if len(values) > 1
        ]
        for group_key, values_by_key in values_by_group.items()
    }
    return [[*job, *overrides_by_group.get(group_key, [])] for job, group_key in zip(jobs, group_keys)]
