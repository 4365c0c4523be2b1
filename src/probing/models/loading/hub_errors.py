"""Error messages for failed requests to the Hugging Face Hub."""

from collections.abc import Iterator

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled


def format_hub_error(error: BaseException, name: str, filename: str) -> str | None:
    """Return a message if `error` comes from gating, offline mode, an HTTP error or a connection error, else None.

    Args:
        error: The exception. `transformers` and `huggingface_hub` wrap the original one, so its causes are searched.
        name: The repository ID.
        filename: The name or a description of the requested file.
    """
    causes = list(_iter_causes(error))
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run: hf auth login"
    status = next((cause.response.status_code for cause in causes if isinstance(cause, HfHubHTTPError)), None)
    prefix = f"Cannot look up {filename} of {name}, which is not in the Hugging Face cache:"
    if status == 429:
        return f"{prefix} the Hub's rate limit was exceeded (HTTP 429). Retry later, or run: hf auth login"
    if status is not None and status >= 500:
        return f"{prefix} the Hub returned a server error (HTTP {status}). Retry later."
    if status is not None or not any(
        isinstance(cause, LocalEntryNotFoundError | OfflineModeIsEnabled) for cause in causes
    ):
        return None
    if is_offline_mode():
        return f"{prefix} offline mode is enabled. Run once without HF_HUB_OFFLINE, or use a local directory."
    return (
        f"{prefix} the connection to the Hub failed ({causes[-1]}). Check the network connection and HF_ENDPOINT, or "
        "set HF_HUB_OFFLINE=1 if the model is already downloaded."
    )


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
