"""Progress messages are `logging` records, which the package's handler writes to standard error."""

import logging
from logging.handlers import BufferingHandler

import pytest

import probing
from probing.runtime.console import get_logger
from tests.helpers import tiny_models


@pytest.fixture
def package_logger():
    """Yield the `probing` logger, and restore its level afterward."""
    logger = get_logger("probing")
    previous_level = logger.level
    yield logger
    logger.setLevel(previous_level)


@pytest.fixture
def log_records(package_logger):
    """Yield a list that receives the records of the `probing` logger and its descendants."""
    handler = BufferingHandler(capacity=1000)
    package_logger.addHandler(handler)
    yield handler.buffer
    package_logger.removeHandler(handler)


def test_progress_messages_are_logged_once_to_stderr(llama, loaded_model_names, log_records, capsys):
    probing.extract(llama, tiny_models.TEXTS)
    captured = capsys.readouterr()
    assert {"probing.models.loading.loader", "probing.extraction.extractor"} <= {record.name for record in log_records}
    for record in log_records:
        assert record.levelno == logging.INFO
        assert captured.err.count(record.getMessage()) == 1
    assert captured.out == ""


def test_warning_level_hides_progress_messages(llama, loaded_model_names, package_logger, capsys):
    package_logger.setLevel(logging.WARNING)
    probing.extract(llama, tiny_models.TEXTS)
    get_logger("probing.example").warning("example warning")
    assert loaded_model_names
    assert capsys.readouterr().err == "example warning\n"
