"""Logging of progress messages to standard error, which leaves standard output for results."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

from rich.console import Console
from rich.text import Text

from probing.runtime.escaping import escape_control_characters

_LIBRARY_LOGGER_NAMES = ("lightning.pytorch", "lightning.fabric", "transformers", "bitsandbytes")


class PlainTextConsole(Console):
    """A console that prints strings literally: without markup, and with control characters escaped."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_control_characters(text), **options)


console = PlainTextConsole(stderr=True)


class _ConsoleHandler(logging.Handler):
    """A handler that writes records through `console`, so that they appear above an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style="dim")


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of a module in this package.

    As in `transformers`, the package's logger has its own handler, which writes to standard error.
    `logging.getLogger("probing").setLevel(logging.WARNING)` hides the progress messages.
    """
    package_logger = logging.getLogger("probing")
    if not package_logger.handlers:
        package_logger.addHandler(_ConsoleHandler())
        package_logger.setLevel(package_logger.level or logging.INFO)
        package_logger.propagate = False
    return logging.getLogger(module_name)


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Hide the warnings and log messages of Lightning, transformers and bitsandbytes, except errors, until exit."""
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _LIBRARY_LOGGER_NAMES)}
    try:
        for logger in previous_levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(_LIBRARY_LOGGER_NAMES))
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)
