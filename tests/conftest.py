"""Fixtures and pytest hooks that all tests share. Constants and functions belong in tests/helpers."""

import atexit
import gc
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import hypothesis
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from tests.helpers import tiny_models
from tests.helpers.paths import ROOT

hypothesis.settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")

_PAPER_DATA_DIRECTORY = os.environ.get("PROBING_DATA_DIR")  # Read before `isolated_directories` overrides it.

gc.set_threshold(100_000)  # Importing the libraries creates millions of long-lived objects.
atexit.register(gc.unfreeze)  # Otherwise, nanobind extensions report frozen objects as leaks.


def pytest_collection_modifyitems(items):
    """Mark tests by their fixtures: real models, real data and process pools are exhaustive, and commands are slow."""
    for item in items:
        if {"download_model", "find_paper_data", "process_context"} & set(item.fixturenames):
            item.add_marker("exhaustive")
        if {"run_command", "markup_sweep"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True, scope="module")
def frozen_gc_objects():
    """Freeze all existing objects, so that the garbage collection after each model release does not rescan them."""
    from probing.models.loading import loader

    loader.clear_model_cache()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Point the working directory and all cache and data directories at the test's temporary directory."""
    monkeypatch.setenv("PROBING_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PROBING_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def blank_images(request, monkeypatch):
    """Save each figure as one pixel unless the test is marked `drawn`, because rendering dominates a tiny run."""

    def save_single_pixel(figure, buffer, format, **options):
        Image.new("RGB", (1, 1)).save(buffer, format)

    if not request.node.get_closest_marker("drawn"):
        monkeypatch.setattr(Figure, "savefig", save_single_pixel)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def find_paper_data():
    """Return a function that gives the directory of a file of the paper's data, or skips. It never downloads."""

    def find_directory(file_name):
        if not _PAPER_DATA_DIRECTORY or not (ROOT / _PAPER_DATA_DIRECTORY / file_name).exists():
            pytest.skip(f"needs the paper's {file_name} in PROBING_DATA_DIR")
        return str(ROOT / _PAPER_DATA_DIRECTORY)

    return find_directory


@pytest.fixture(scope="session")
def download_model():
    """Return a function that downloads a small public model and returns its name, or skips the test."""
    from huggingface_hub import hf_hub_download

    def download_model(name):
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
        return name

    return download_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Return the directory of a tiny random Llama model and its tokenizer."""
    return tiny_models.save_model(tmp_path_factory.mktemp("models") / "llama", max_position_embeddings=512)


@pytest.fixture
def shared_cache(isolated_directories, tmp_path_factory, monkeypatch):
    """Share one activation cache among tests and xdist workers, because extraction from real models is slow."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    monkeypatch.setenv("PROBING_CACHE_DIR", str(session_directory / "activations"))


@pytest.fixture
def loaded_model_names(monkeypatch):
    """Return a list that records the model's name each time that weights are loaded during the test."""
    from probing.models.loading import loader

    model_names, load_weights = [], loader.ModelLoader._load_weights

    def record_load(self, *arguments):
        model_names.append(self.name)
        return load_weights(self, *arguments)

    monkeypatch.setattr(loader.ModelLoader, "_load_weights", record_load)
    loader.clear_model_cache()
    return model_names


@pytest.fixture
def run_command(monkeypatch):
    """Return a function that runs a console script in this process. A failure raises SystemExit with its message."""
    from probing.cli.apply import apply_probes
    from probing.cli.export import export_probe
    from probing.cli.report import write_report
    from probing.cli.train import extract, train

    commands = {"train": train, "extract": extract, "report": write_report, "apply": apply_probes}
    commands["export"] = export_probe

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"probing-{name}", *map(str, arguments)])
        commands[name]()

    return run_script


@pytest.fixture
def train(run_command, llama, tmp_path):
    """Return a function that runs `probing-train` on the tiny Llama and returns the parsed results.json."""

    def run_training(*overrides, directory="run"):
        run_command("train", "model=hf", f"model.name={llama}", *overrides, f"hydra.run.dir={directory}")
        return json.loads((tmp_path / directory / "results.json").read_text())

    return run_training


@pytest.fixture
def page():
    """Yield a Playwright page in Chromium, or skip the test if Chromium is not installed."""
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_path).new_page()


@pytest.fixture
def make_read_only(monkeypatch):
    """Return a function that makes writes below a directory raise PermissionError.

    It patches `os`, because file permissions have no effect when the tests run as root.
    """

    def deny_writes(directory):
        def call_unless_denied(function, path, *args, **kwargs):
            is_write = function is original_mkdir or args[0] & (os.O_WRONLY | os.O_RDWR)
            if is_write and Path(path).resolve().is_relative_to(Path(directory).resolve()):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *args, **kwargs)

        original_mkdir = os.mkdir
        monkeypatch.setattr(os, "open", partial(call_unless_denied, os.open))
        monkeypatch.setattr(os, "mkdir", partial(call_unless_denied, original_mkdir))

    return deny_writes
