"""Process-wide thread settings. Commands apply them, but the Python API must not change its caller's process."""

__lazy_modules__ = ["joblib", "torch"]

import os

import joblib
import torch


def disable_thread_spinning() -> None:
    """Make idle OpenMP threads sleep, unless the user has set `OMP_WAIT_POLICY`. Call this before importing torch.

    By default they busy-wait, which on a loaded machine starves the threads that they are waiting for.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Enough to span the gap between two small operations.


def limit_thread_count() -> None:
    """Limit torch's thread count to the container's CPU quota, which torch ignores, unless `OMP_NUM_THREADS` is set."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), joblib.cpu_count()))
