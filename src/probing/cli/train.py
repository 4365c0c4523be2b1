"""The Hydra entry points, `probing-train` and `probing-extract`."""

__lazy_modules__ = ["probing.cli.jobs"]

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import probing.cli.jobs as jobs
from probing.cli.arguments import normalize_arguments
from probing.cli.process import disable_thread_spinning
from probing.config.error_messages import format_config_error
from probing.config.interpolation import resolve_interpolations
from probing.config.naming import format_run_name
from probing.config.presets import CONFIG_DIRECTORY, build_config, check_yaml_strings
from probing.config.schema import Config
from probing.config.settings import flatten_settings, get_non_default_settings
from probing.runs import manifest
from probing.runtime.errors import ProbingError, exit_on_user_error
from probing.runtime.files import hash_json


def train() -> None:
    """Run a training job or sweep with the overrides in `sys.argv`."""
    _run_hydra("train", _run_training_task)


def extract() -> None:
    """Fill the activation cache for a job or sweep with the overrides in `sys.argv`."""
    _run_hydra("extract", _run_extraction_task)


def _run_training_task(composed: DictConfig) -> None:
    with _track_job_status(records_status=True) as directory:
        config = _build_job_config(composed)
        sweep_directory = Path(HydraConfig.get().sweep.dir).resolve() if _is_sweep() else None
        jobs.run_training_job(config, directory, _get_user_preset_directories(), sweep_directory)


def _run_extraction_task(composed: DictConfig) -> None:
    with _track_job_status(records_status=False):
        config = _build_job_config(composed)
        jobs.run_extraction_job(config, _get_user_preset_directories())


def _is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


@contextmanager
def _track_job_status(records_status: bool) -> Iterator[Path]:
    """Yield the job's output directory, and remove it afterwards if it is empty.

    In a single run, a user error terminates the command. In a sweep, errors propagate to the sweeper, and if
    `records_status` is set, the job's start and failure are written to its directory for the report.
    """
    hydra_config = HydraConfig.get()
    directory, overrides = Path(hydra_config.runtime.output_dir), " ".join(hydra_config.overrides.task)
    records_status &= _is_sweep()
    with nullcontext() if _is_sweep() else exit_on_user_error():
        try:
            if records_status:
                manifest.mark_started(directory, f"The job is still running, or was killed. ({overrides})")
            yield directory
        except Exception as error:
            if records_status:
                reason = str(error) if isinstance(error, ProbingError) else f"{type(error).__name__}: {error}"
                with suppress(OSError, ProbingError):
                    manifest.mark_unfinished(directory, f"{reason} ({overrides})")
            traceback.clear_frames(error.__traceback__)  # Hydra retains the error, whose frames may hold a model.
            raise
        finally:
            if directory != Path.cwd():
                with suppress(OSError):
                    directory.rmdir()  # This fails unless the directory is empty.


def _build_job_config(composed: DictConfig) -> Config:
    # The config is rebuilt from a plain dict, because Hydra lets +key=value add settings that are not in the schema.
    config, hydra_config = build_config(resolve_interpolations(composed)), HydraConfig.get()
    if config.trainer.devices > 1 and _is_sweep():
        raise ProbingError(
            f"trainer.devices={config.trainer.devices} is not supported in a sweep, because each rank would repeat the "
            "sweep. Give each job a GPU with hydra/launcher=submitit_slurm, or run extract.py once for each model."
        )
    for group, choice in hydra_config.runtime.choices.items():
        for path in (directory / group / f"{choice}.yaml" for directory in _get_user_preset_directories()):
            if path.exists() and (CONFIG_DIRECTORY / group / path.name).exists():  # Hydra would silently ignore it.
                raise ProbingError(f"{path} has the name of a built-in {group} preset. Rename it.")
            if path.exists():
                check_yaml_strings(path, group)
    return config


def _get_user_preset_directories() -> list[Path]:
    directories = [Path(source.path) for source in HydraConfig.get().runtime.config_sources if source.schema == "file"]
    return [directory for directory in directories if directory.resolve() != CONFIG_DIRECTORY]


def _run_hydra(config_name: str, task: Callable[[DictConfig], None]) -> None:
    disable_thread_spinning()
    ConfigStore.instance().store("schema", Config)
    OmegaConf.register_new_resolver("run_name", _resolve_run_name, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them.
    # The Slurm preset is intentionally validated against the launcher's schema, which makes Hydra warn.
    warnings.filterwarnings("ignore", r"\s*'hydra/launcher/submitit_slurm' is validated against")
    with exit_on_user_error():
        sys.argv[1:] = normalize_arguments(sys.argv[1:])
        try:
            hydra.main(str(CONFIG_DIRECTORY), config_name, version_base="1.3")(task)()
        except MissingConfigException as error:
            options = f" Choose from {', '.join(error.options)}." if error.options else ""
            raise ProbingError(f"There is no preset {error.missing_cfg_file}.{options}") from error
        except HydraException as error:
            cause = error.__cause__ or error.__context__
            raise ProbingError(
                format_config_error(cause) if isinstance(cause, OmegaConfBaseException) else str(error)
            ) from error
        except OmegaConfBaseException as error:
            raise ProbingError(format_config_error(error)) from error


def _resolve_run_name(*, _root_: DictConfig) -> str:
    """Resolve `${run_name:}` to a readable name that depends only on the job's settings, not its time or sweep."""
    nodes = {str(key): node for key, node in _root_.items_ex(resolve=False) if key != "hydra"}
    settings = flatten_settings(
        {key: OmegaConf.to_container(node) if OmegaConf.is_config(node) else node for key, node in nodes.items()}
    )
    if type(settings["dataset.label"]) is int:  # A preset's column number is hashed as the string that it resolves to.
        settings["dataset.label"] = str(settings["dataset.label"])
    return format_run_name(settings, hash_json(get_non_default_settings(settings)))
