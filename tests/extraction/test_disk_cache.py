"""The disk cache never returns stale or partial data, and extraction recovers from failures."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import probing
from probing import ProbingError
from probing.extraction import executor
from probing.extraction import extractor as extractor_module
from probing.extraction.storage import disk_cache
from probing.extraction.storage.disk_cache import DiskCache
from probing.models.loading.loader import clear_model_cache
from tests.helpers.tiny_models import GEOGRAPHY, build_model, build_tokenizer, compute_relative_error, save_model

TEXTS = GEOGRAPHY.text[:120].tolist()
SMALL_BATCHES = {"token_budget": 64, "accelerator": "cpu"}
SHARD_BYTES = 6000  # about two batches


def list_shards(directory="cache"):
    return sorted(Path(directory).rglob("*.safetensors"))


def get_shard_row_counts(directory="cache"):
    return [safe_open(path, "pt").get_slice("0").get_shape()[0] for path in list_shards(directory)]


@pytest.fixture
def written_row_counts(monkeypatch):
    """A list that receives the row count of each batch that is written to the cache. Shards are made small."""
    row_counts, write_rows = [], DiskCache.write_rows

    def record_row_count(cache, rows, activations):
        row_counts.append(len(rows))
        write_rows(cache, rows, activations)

    monkeypatch.setattr(disk_cache, "SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr(DiskCache, "write_rows", record_row_count)
    return row_counts


@pytest.fixture(scope="module")
def process_context():
    """A multiprocessing context whose fork server imports torch once for all processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["probing.api.functions", "transformers.models.llama.modeling_llama", __name__])
    return context


def extract_with_delays(model, texts, cache_dir, row_counter):
    """Extract in a child process, incrementing the shared `row_counter` and sleeping after each batch."""
    write_rows = DiskCache.write_rows

    def write_with_delay(cache, rows, activations):
        with row_counter.get_lock():
            row_counter.value += len(rows)
        write_rows(cache, rows, activations)
        time.sleep(0.03)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIGINT as ignored
    disk_cache.SHARD_BYTES, DiskCache.write_rows = SHARD_BYTES, write_with_delay
    probing.extract(model, texts, cache_dir=cache_dir, **SMALL_BATCHES)


@pytest.mark.parametrize(
    "overrides",
    [
        {"layers": [1]},
        *(
            pytest.param(overrides, marks=pytest.mark.exhaustive)
            for overrides in ({"seed": 1}, {"split": "kfold", "folds": 2}, {"C": 1}, {"position": "text_last"})
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_cache_hits_when_activations_are_unchanged(llama, loaded_model_names, overrides):
    labels = GEOGRAPHY.label[:120]
    assert not probing.probe(llama, TEXTS, labels).summary["cache_hit"]
    clear_model_cache()
    assert probing.probe(llama, TEXTS[::-1], ~labels, **overrides).summary["cache_hit"]
    assert len(loaded_model_names) == 1
    assert sum(get_shard_row_counts()) == len(TEXTS)
    assert sum(path.stat().st_size for path in list_shards()) < 1.1 * len(TEXTS) * 3 * 32 * 4


@pytest.mark.parametrize(
    "overrides",
    [
        {"precision": "bf16"},
        {"site": "mlp_input"},
        {"position": "text_mean"},
        {"template": "{text}?"},
        {"max_tokens": 6},
    ],
)
@pytest.mark.slow
def test_cache_misses_when_setting_changes_activations(llama, overrides):
    options = {"precision": "fp32", "accelerator": "cpu"}
    original = probing.extract(llama, TEXTS, **options)
    changed = probing.extract(llama, TEXTS, **options | overrides)
    assert torch.equal(changed, probing.extract(llama, TEXTS, cache_dir="empty", **options | overrides))
    assert compute_relative_error(changed, original) > 1e-3


def test_cache_misses_after_transformers_version_changes(llama, written_row_counts, monkeypatch):
    def count_computed_rows():
        written_row_counts.clear()
        probing.extract(llama, TEXTS[:10], **SMALL_BATCHES)
        return sum(written_row_counts)

    assert count_computed_rows() == 10
    assert count_computed_rows() == 0
    transformers = extractor_module.transformers
    monkeypatch.setattr(transformers, "__version__", f"{transformers.__version__}.post1")
    assert count_computed_rows() == 10
    assert count_computed_rows() == 0


def test_cache_key_depends_on_weight_content_not_path(tmp_path, loaded_model_names):
    model_directory = Path(save_model(tmp_path / "model"))
    weights_path = model_directory / "model.safetensors"
    stat, original = weights_path.stat(), probing.extract(model_directory, TEXTS)
    assert torch.equal(probing.extract(shutil.copytree(model_directory, "duplicate"), TEXTS), original)
    assert len(loaded_model_names) == 1
    save_model(model_directory, seed=1)
    os.utime(weights_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_relative_error(probing.extract(model_directory, TEXTS), original) > 0.1


def test_extraction_computes_only_uncached_rows(llama, written_row_counts):
    original = probing.extract(llama, TEXTS, **SMALL_BATCHES)
    written_row_counts.clear()
    changed = probing.extract(llama, ["A new text", *TEXTS[:0:-1]], **SMALL_BATCHES)
    assert written_row_counts == [1]
    assert torch.equal(changed[:, 1:], original[:, 1:].flip(1))


@pytest.mark.parametrize("corruption", ["truncated", "empty", 3, 40, 250, -2000, -1])
@pytest.mark.slow
def test_corrupt_shard_is_detected_and_recomputed(llama, written_row_counts, corruption):
    """An integer `corruption` is the offset of a byte in which one bit is flipped."""
    expected = probing.extract(llama, TEXTS, **SMALL_BATCHES)
    shard_path, shard_row_count = list_shards()[0], get_shard_row_counts()[0]
    content = bytearray(shard_path.read_bytes())
    if isinstance(corruption, int):
        content[corruption] ^= 1
    shard_path.write_bytes({"truncated": content[:-100], "empty": b""}.get(corruption, content))
    written_row_counts.clear()
    assert compute_relative_error(probing.extract(llama, TEXTS, **SMALL_BATCHES), expected) < 1e-5
    assert sum(written_row_counts) == shard_row_count


def test_failed_write_leaves_no_partial_file_and_rerun_resumes(llama, written_row_counts, monkeypatch):
    expected, save_file = probing.extract(llama, TEXTS, cache_dir="reference", **SMALL_BATCHES), disk_cache.save_file

    def save_until_disk_full(tensors, path):
        if len(list_shards()) == 2:
            path.write_bytes(b"incomplete")
            raise OSError(28, "No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(ProbingError, match=r"No space left.*resume"):
        patch.setattr(disk_cache, "save_file", save_until_disk_full)
        probing.extract(llama, TEXTS, **SMALL_BATCHES)
    assert not list(Path("cache").rglob("*.partial"))
    cached_row_count = sum(get_shard_row_counts())
    written_row_counts.clear()
    assert torch.equal(probing.extract(llama, TEXTS, **SMALL_BATCHES), expected)
    assert sum(written_row_counts) == len(TEXTS) - cached_row_count < len(TEXTS)


def test_insufficient_disk_space_raises_before_model_loads(llama, loaded_model_names, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ProbingError, match="cache_dir"):
        probing.extract(llama, TEXTS)
    assert not loaded_model_names


@pytest.mark.parametrize(
    ("seed", "signal_number"), [*((seed, signal.SIGKILL) for seed in range(4)), (4, signal.SIGINT), (5, signal.SIGTERM)]
)
@pytest.mark.exhaustive
def test_disk_cache_resumes_after_kill(llama, written_row_counts, process_context, tmp_path, seed, signal_number):
    expected = probing.extract(llama, TEXTS, cache_dir="reference", **SMALL_BATCHES)
    rng, row_counter = random.Random(seed), process_context.Value("i")
    process = process_context.Process(target=extract_with_delays, args=(llama, TEXTS, tmp_path / "cache", row_counter))
    process.start()
    kill_row_count = rng.randint(1, 90)
    # `get_obj` bypasses the counter's lock, which a killed process may still hold.
    while row_counter.get_obj().value < kill_row_count and process.is_alive():
        time.sleep(0.0005)
    time.sleep(rng.random() * 0.002)
    os.kill(process.pid, signal_number)
    process.join()
    assert process.exitcode != 0

    written_row_counts.clear()
    assert torch.equal(probing.extract(llama, TEXTS, **SMALL_BATCHES), expected)
    recomputed_row_count = sum(written_row_counts) + row_counter.get_obj().value - len(TEXTS)
    assert recomputed_row_count <= max(get_shard_row_counts("reference"))
    assert not [*Path("cache").rglob("*.partial"), *Path("cache").rglob("*.claim")]


@pytest.mark.exhaustive
def test_concurrent_processes_compute_each_row_once(llama, process_context, tmp_path):
    row_counter = process_context.Value("i")
    processes = [
        process_context.Process(target=extract_with_delays, args=(llama, texts, tmp_path / "cache", row_counter))
        for texts in (TEXTS[:100], TEXTS[20:])
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert row_counter.value == sum(get_shard_row_counts()) == len(TEXTS)
    expected = probing.extract(llama, TEXTS, cache_dir="reference", **SMALL_BATCHES)
    assert compute_relative_error(probing.extract(llama, TEXTS, **SMALL_BATCHES), expected) < 1e-5


def test_out_of_memory_error_reduces_batch_size(llama, monkeypatch):
    expected = probing.extract(llama, TEXTS, cache_dir="reference", **SMALL_BATCHES)
    batch_sizes, prepare_tree = [], executor.prepare_tree

    def run_with_memory_limit(wrapper, items, method):
        batch_sizes.append(len(items))
        if len(batch_sizes) > 1 and len(items) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return prepare_tree(wrapper, items, method)

    monkeypatch.setattr(executor, "prepare_tree", run_with_memory_limit)
    assert compute_relative_error(probing.extract(llama, TEXTS, token_budget=256, accelerator="cpu"), expected) < 1e-5
    assert batch_sizes[1] > 6 >= batch_sizes[-1]


def test_out_of_memory_error_for_single_prompt_names_row(llama, monkeypatch):
    monkeypatch.setattr(executor, "run_inputs", lambda *_: torch.empty(2**50))
    with pytest.raises(ProbingError, match=r"row \d+: .* max_tokens"):
        probing.extract(llama, TEXTS[:4])


def test_overflow_names_row_and_layer_and_is_not_cached(tmp_path):
    model, tokenizer, model_directory = build_model(), build_tokenizer(), tmp_path / "model"
    model.model.embed_tokens.weight.data[tokenizer("#").input_ids[-1]] = 1e5
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    texts = [*TEXTS[:3], "The city of #", *TEXTS[3:6]]
    with pytest.raises(ProbingError, match=r"row 3: layer 0 .*precision=fp16.*precision=bf16"):
        probing.extract(model_directory, texts, precision="fp16")
    assert not list_shards()
    assert probing.extract(model_directory, texts, precision="bf16").isfinite().all()


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_shard_permissions_follow_umask(llama, umask, expected_mode):
    original_umask = os.umask(umask)
    try:
        probing.extract(llama, TEXTS)
    finally:
        os.umask(original_umask)
    assert {path.stat().st_mode & 0o777 for path in list_shards()} == {expected_mode}


def test_unreadable_shard_is_not_deleted(llama, monkeypatch):
    expected = probing.extract(llama, TEXTS[:50])
    (unreadable_path,) = list_shards()

    def open_if_readable(path, *args):
        if path.name == unreadable_path.name:
            raise FileNotFoundError(path)  # safetensors raises this for a permission error
        return safe_open(path, *args)

    monkeypatch.setattr(disk_cache, "safe_open", open_if_readable)
    assert compute_relative_error(probing.extract(llama, TEXTS)[:, :50], expected) < 1e-5
    assert unreadable_path.exists()


def test_unwritable_cache_raises_before_model_loads(llama, loaded_model_names):
    Path("regular_file").touch()
    with pytest.raises(ProbingError, match=r"regular_file.*cache_dir"):
        probing.extract(llama, TEXTS, cache_dir="regular_file/cache")
    assert not loaded_model_names


def test_read_only_cache_returns_cached_rows(llama, make_read_only):
    expected = probing.extract(llama, TEXTS)
    shutil.rmtree("cache/weights")
    make_read_only("cache")
    assert torch.equal(probing.extract(llama, TEXTS), expected)
