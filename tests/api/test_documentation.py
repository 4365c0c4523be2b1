"""`help()` and `dir()` describe the public API."""

import inspect
import pydoc
import re

import pytest

import probing
from probing.inference.monitor import TokenMonitor

PUBLIC_METHODS = [
    method
    for api_class in (probing.Result, probing.Comparison, TokenMonitor)
    for name, method in inspect.getmembers(api_class, inspect.isfunction)
    if not name.startswith("_")
]


def test_help_and_dir_list_public_names():
    help_text = pydoc.plain(pydoc.render_doc(probing))
    assert dir(probing) == sorted(probing.__all__)
    assert all(re.search(rf"^    (class )?{name}\(", help_text, re.MULTILINE) for name in probing.__all__)
    assert not hasattr(probing, "unknown_name")


@pytest.mark.parametrize("method", PUBLIC_METHODS, ids=lambda method: method.__qualname__)
def test_public_method_documents_and_types_every_parameter(method):
    signature, docstring = inspect.signature(method), inspect.getdoc(method)
    arguments_section = docstring.partition("Returns:")[0].partition("Args:")[2]
    assert re.findall(r"^    \**(\w+):", arguments_section, re.MULTILINE) == list(signature.parameters)[1:]
    assert "Returns:" in docstring and "Any" not in str(signature)
