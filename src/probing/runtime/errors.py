"""The exception for user errors, and its handling in the command-line programs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from probing.runtime.escaping import escape_control_characters


class ProbingError(ValueError):
    """A `ValueError` for input that the user can fix. The message names the cause and the remedy."""

    def __str__(self) -> str:
        """Return the message with control characters escaped, because it can quote the user's data."""
        return escape_control_characters(super().__str__())


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a one-line message on `ProbingError` or `OSError`, and with status 130 on `KeyboardInterrupt`.

    Any other exception indicates a bug, and propagates with its traceback.
    """
    try:
        yield
    except (ProbingError, OSError) as error:
        sys.exit(f"Error: {' '.join(escape_control_characters(str(error)).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
