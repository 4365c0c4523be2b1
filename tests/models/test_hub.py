"""Loading from a mock Hub on the loopback interface, with HTTP errors, connection errors and offline mode."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import _http

import probing
from probing import ProbingError
from probing.models.loading import loader, tokenizer
from tests.helpers.adapters import build_peft_model
from tests.helpers.tiny_models import TEXTS, build_tokenizer, save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
DISCONNECT = 0


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the directory NAME as the repository mock/NAME. `server.errors` maps "NAME/FILE" to a status."""

    def do_HEAD(self):
        segments = self.path.partition("?")[0].split("/")
        path = self.server.root / segments[2] / segments[-1]
        status = self.server.errors.get(f"{segments[2]}/{segments[-1]}", self.server.errors.get("*"))
        if status == DISCONNECT:
            return b""
        if segments[1] == "api":  # /api/models/mock/NAME/tree/REVISION/DIRECTORY lists files.
            paths = self.server.root.joinpath(segments[4], *segments[7:]).glob("*")
            entries = [{"type": "file", "path": path.name, "size": 1, "oid": "b" * 40} for path in paths]
            content = json.dumps(entries).encode()
        else:
            content = path.read_bytes() if path.is_file() else b""
        status, content = (status, b"") if status else (200 if content else 404, content)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 404 and self.server.is_mirror:
            self.end_headers()
            return content
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Error-Code", {403: "GatedRepo", 404: "EntryNotFound"}.get(status, ""))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_model("base")
    build_peft_model().save_pretrained("adapter")
    adapter_tokenizer = build_tokenizer()
    adapter_tokenizer.chat_template = "<user>{{ messages[0].content }}</s>"
    adapter_tokenizer.save_pretrained("adapter")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.root, server.errors, server.is_mirror = Path.cwd(), {}, False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None}))
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(endpoint=endpoint, token=False))
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # The conversion would contact another host.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        clear_memory_caches()
        yield server
        server.shutdown()


def clear_memory_caches():
    loader.clear_model_cache()
    tokenizer._load_pinned_tokenizer.cache_clear()


def extract_with_adapter(prefix="mock/", **options):
    return probing.extract(f"{prefix}base", TEXTS, adapter=f"{prefix}adapter", chat_template=True, **options)


def test_mirror_without_error_headers_serves_model(hub):
    hub.is_mirror = True
    torch.testing.assert_close(probing.extract("mock/base", TEXTS), probing.extract("base", TEXTS))


@pytest.mark.parametrize(
    ("status", "message"),
    [(429, "rate limit"), (503, "HTTP 503"), (DISCONNECT, "connection to the Hub failed"), (403, "is gated")],
)
@pytest.mark.parametrize(
    "path",
    [
        "base/config.json",
        "base/adapter_config.json",
        "base/model.safetensors",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "adapter/tokenizer_config.json",
        "adapter/chat_template.jinja",
    ],
)
@pytest.mark.exhaustive
def test_failed_request_is_reported_with_its_cause(hub, path, status, message):
    hub.errors[path] = status
    with pytest.raises(ProbingError, match=f"mock/{Path(path).parent}.*{message}"):
        extract_with_adapter()


def test_offline_mode_is_reported_for_uncached_model(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ProbingError, match=r"config\.json of mock/base.*HF_HUB_OFFLINE"):
        probing.extract("mock/base", TEXTS)


def test_missing_config_is_reported_online_and_offline(hub, monkeypatch):
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(ProbingError, match=r"mock/empty has no config\.json"):
            probing.extract("mock/empty", TEXTS)


@pytest.mark.parametrize("is_offline", [True, False])
def test_cached_model_and_adapter_load_without_the_hub(hub, monkeypatch, is_offline):
    expected = extract_with_adapter(prefix="")
    torch.testing.assert_close(extract_with_adapter(), expected)
    clear_memory_caches()
    hub.errors["*"] = 429
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    if is_offline:  # A snapshot from `hf download` has no record of missing files.
        for directory in list(Path(constants.HF_HUB_CACHE).glob("*base/.no_exist")):
            shutil.rmtree(directory)
    torch.testing.assert_close(extract_with_adapter(cache_dir="empty_cache"), expected)


def test_offline_mode_does_not_replace_uncached_adapter_tokenizer(hub, monkeypatch):
    extract_with_adapter()
    next(Path(constants.HF_HUB_CACHE).glob("*adapter/snapshots/*/tokenizer_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ProbingError, match=r"tokenizer_config\.json of mock/adapter.*offline"):
        extract_with_adapter()


@pytest.mark.parametrize("directory", ["aggregated", "trust_remote_code"])
def test_directory_name_does_not_select_error_message(directory):
    Path(save_model(directory), "model.safetensors").unlink()
    with pytest.raises(ProbingError, match="files are complete"):
        probing.extract(directory, TEXTS)


@pytest.mark.parametrize("execution", ["resident", "streamed"])
def test_hub_kernels_are_disabled(execution, monkeypatch):
    values = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda self, enabled, *args, **kwargs: values.append(enabled)
    )
    loader.clear_model_cache()
    probing.extract(save_model("model"), TEXTS, execution=execution)
    assert values == [False]
