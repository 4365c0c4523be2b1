"""Settings that the commands apply to their process."""

import os
import subprocess
import sys
from pathlib import Path

import joblib
import pytest
import torch

from probing.cli.process import limit_thread_count
from probing.cli.scripts import enable_huge_pages


@pytest.mark.skipif(sys.platform != "linux", reason="requires GNU OpenMP, which prints its settings")
@pytest.mark.parametrize(
    ("user_variables", "spin_count"), [({}, "1000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")]
)
@pytest.mark.exhaustive
def test_command_disables_thread_spinning_unless_wait_policy_is_set(user_variables, spin_count):
    base_environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    code = (
        "import contextlib, probing.cli.train as cli\nwith contextlib.suppress(SystemExit): cli.train()\nimport torch"
    )
    environment = {**base_environment, **user_variables, "OMP_DISPLAY_ENV": "VERBOSE"}
    process = subprocess.run([sys.executable, "-c", code, "--help"], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in process.stderr


@pytest.mark.parametrize(
    ("omp_num_threads", "cpu_quota", "expected"), [(None, 3, [3]), (None, 64, [16]), ("16", 3, [])]
)
def test_limit_thread_count_applies_cpu_quota_unless_omp_num_threads_is_set(
    omp_num_threads, cpu_quota, expected, monkeypatch
):
    thread_counts = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if omp_num_threads:
        monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    monkeypatch.setattr(joblib, "cpu_count", lambda: cpu_quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    limit_thread_count()
    assert thread_counts == expected


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="requires huge pages")
@pytest.mark.parametrize(("user_variables", "expected"), [({}, "1"), ({"THP_MEM_ALLOC_ENABLE": "0"}, "0")])
def test_enable_huge_pages_keeps_user_setting(user_variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(user_variables))
    enable_huge_pages()
    assert os.environ["THP_MEM_ALLOC_ENABLE"] == expected
