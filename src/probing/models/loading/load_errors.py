"""Error messages for a model that cannot be loaded. Each one names a remedy."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError
from transformers import PreTrainedModel

from probing.models.loading.deferred import hide_progress_bars
from probing.models.loading.hub_errors import format_hub_error
from probing.models.loading.placement import MAX_WEIGHT_MEMORY_FRACTION
from probing.models.loading.precision import PRECISION_SETTINGS, Precision, estimate_weight_bytes
from probing.models.loading.repository import Repository
from probing.runtime.console import suppress_library_logs
from probing.runtime.errors import ProbingError


def make_memory_error(name: str, meta_model: PreTrainedModel, precision: Precision, free_bytes: int) -> ProbingError:
    """Return the error for weights that exceed `free_bytes`. It lists the precisions that would fit."""
    weight_bytes = {
        setting: estimate_weight_bytes(meta_model, setting, precision.dtype) for setting in PRECISION_SETTINGS
    }
    alternatives = [
        f"precision={setting} ({byte_count / 1e9:.1f} GB)"
        for setting, byte_count in weight_bytes.items()
        if byte_count < MAX_WEIGHT_MEMORY_FRACTION * free_bytes
    ]
    return ProbingError(
        f"model.name={name} requires {weight_bytes[precision.setting] / 1e9:.1f} GB with "
        f"precision={precision.setting}, but {free_bytes / 1e9:.1f} GB is free. "
        f"Use {', '.join(alternatives) or 'a smaller model'}, or model.device_map=auto to shard it across devices."
    )


@contextmanager
def translate_load_errors(repository: Repository, adapter: str | None) -> Iterator[None]:
    """Suppress library logs and progress bars, and convert any exception to a `ProbingError` with a remedy.

    `transformers` has no common exception type for loading failures.
    """
    try:
        with suppress_library_logs(), hide_progress_bars():
            yield
    except ProbingError:
        raise
    except Exception as error:
        raise ProbingError(_format_load_error(error, repository, adapter)) from error


def _format_load_error(error: Exception, repository: Repository, adapter: str | None) -> str:
    name = f"{repository.name} with the adapter {adapter}" if adapter else repository.name
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    filename = f"a file of {adapter} or" if adapter else "a file"
    if message := format_hub_error(error, repository.name, filename):
        return message
    if "trust_remote_code=True" in str(error):
        return f"{name} requires custom code. If you trust its authors, add model.trust_remote_code=true."
    if isinstance(error, SafetensorError | pickle.UnpicklingError | EOFError) or "PytorchStreamReader" in cause:
        return f"A weight file of {name} is truncated or corrupt ({cause}). Copy or download it again."
    if repository.is_local:
        return (
            f"The model {name} cannot be loaded: {cause}. Check that its files are complete and come from the "
            "same checkpoint."
        )
    return (
        f"The model {name} cannot be loaded: {cause}. Check model.name, model.revision and the network connection. "
        "For a private or gated model, run: hf auth login"
    )
