"""Measurement and release of free memory, and detection of out-of-memory errors."""

import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For each cgroup version: the limit file, the usage file, and the prefix of the keys in memory.stat.
_CGROUP_V1_NAMES = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2_NAMES = "memory.max", "memory.current", ""


def get_free_bytes(device: torch.device) -> int:
    """Return the number of bytes that can be allocated on `device`, within any cgroup limit on host memory."""
    if device.type == "cuda":
        unused_reserved_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_reserved_bytes
    return min([int(psutil.virtual_memory().available), *_iter_cgroup_free_bytes()])


def release_free_heap() -> None:
    """Return the heap's free pages to the operating system.

    glibc keeps freed tensors of up to 32 MB, and often cannot reuse them because they are aligned. A loop over layers
    would otherwise grow by tens of megabytes per layer.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    # Only the CUDA allocator has a dedicated exception. Other allocators, cuBLAS and cuDNN raise RuntimeError.
    patterns = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(pattern in str(error) for pattern in patterns)


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Yield the free bytes under each limit that a container or Slurm sets on this process's cgroup or an ancestor."""
    for line in _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, prefix = _CGROUP_V1_NAMES if controllers else _CGROUP_V2_NAMES
        cgroup = Path(path.lstrip("/"))
        for directory in (_CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents)):
            try:
                limit_bytes = int((directory / limit_file).read_text())
                used_bytes = int((directory / usage_file).read_text())
                statistics = dict(entry.split() for entry in (directory / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # A container hides this cgroup, or its limit is "max".
                continue
            # The usage includes the page cache, which the kernel reclaims under memory pressure.
            cached_bytes = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
            yield max(0, limit_bytes - used_bytes + cached_bytes)
