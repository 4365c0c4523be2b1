"""Free memory under cgroup limits, and the detection of out-of-memory errors."""

import psutil
import pytest
import torch

from probing.runtime import memory

CPU, MB = torch.device("cpu"), 10**6


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """Return a function that writes files into a temporary replacement for /sys/fs/cgroup."""
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_FILE", tmp_path / "self_cgroup")

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def test_free_bytes_respects_ancestor_cgroup_v2_limit(write_cgroup_files):
    write_cgroup_files(
        {"self_cgroup": "0::/job_7/step_0", "job_7/step_0/memory.max": "max", "job_7/step_0/memory.current": MB}
    )
    write_cgroup_files({"job_7/memory.max": 50 * MB, "job_7/memory.current": 45 * MB})
    write_cgroup_files({"job_7/memory.stat": f"anon {15 * MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}"})
    assert memory.get_free_bytes(CPU) == 35 * MB


def test_free_bytes_respects_cgroup_v1_limit(write_cgroup_files):
    write_cgroup_files({"self_cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/"})
    write_cgroup_files({"memory/memory.limit_in_bytes": 50 * MB, "memory/memory.usage_in_bytes": 45 * MB})
    write_cgroup_files({"memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MB}"})
    assert memory.get_free_bytes(CPU) == 25 * MB


def test_free_bytes_is_available_memory_without_cgroup_limit(write_cgroup_files):
    assert memory.get_free_bytes(CPU) == pytest.approx(psutil.virtual_memory().available, rel=0.2)


def test_is_out_of_memory_detects_cublas_and_cudnn_allocation_errors():
    assert memory.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"))
    assert memory.is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"))
    assert not memory.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE"))
