"""The in-memory migration of runs from format 1, which release 0.1.0 wrote, to format 2."""

import sys

import numpy as np
import torch
from torch.nn import functional

from probing.analysis.bootstrap import Bootstrap
from probing.analysis.metrics import get_task_metrics
from probing.config.validation import CHOICES
from probing.runs.stored import StoredRun


def migrate_format_1(stored: StoredRun) -> None:
    """Update `stored` in place. A setting that format 1 lacks gets the value that reproduces release 0.1.0."""
    results, config = stored.results, stored.results["config"]
    config["metric"] = results["metric"]
    config["points"]["plateau"] = False
    if config["points"]["jump"] is None:  # The value was infinity, which JSON cannot represent.
        config["points"]["jump"] = sys.float_info.max
    config["dataset"].update(strip=False, join_copies=False, scale="linear", special_tokens="text")

    scale = None if results["dataset"]["classes"] else "linear"
    results.update(scale=scale, near_copies=None, causal=None, learning_curve=None)
    results["dataset"]["unlabelled_rows"] = 0
    precision = results["model"]["precision"]
    results["model"]["precision_setting"] = precision if precision in CHOICES["precision"] else "auto"
    for finding in results["findings"]:  # The old text referred to all layers, but only the best was tested.
        finding["text"] = finding["text"].replace("No layer clearly beats", "The best layer does not clearly beat")
    for transfer in results["transfer"]:
        transfer.update(auc=None, spearman=None)
    stored.metadata.update(scale=scale, class_shares=None, kind="logistic")

    stored.arrays["decisions"] = stored.arrays["decided"]
    stored.arrays["trained"] = np.empty(0, np.uint64)
    resampled = _resample_scores(stored)
    stored.arrays.update(resampled_scores=resampled[:, :-1], resampled_peak=resampled[:, -1])


def _resample_scores(stored: StoredRun) -> np.ndarray:
    """Recompute the bootstrap scores [resamples, layers + 1], whose last column is the peak.

    Format 1 stored only the decisions, which are scored again on the same bootstrap samples.
    """
    results, arrays = stored.results, stored.arrays
    class_count = len(results["dataset"]["classes"])
    decisions = torch.cat([torch.tensor(arrays["decided"]), torch.tensor(arrays["best_decided"])[None]])
    logits = functional.one_hot(decisions.long(), class_count).to(torch.uint8) if class_count else decisions[..., None]
    compute_score = get_task_metrics(bool(class_count))[results["metric"]].weighted
    targets = torch.tensor(arrays["targets"])
    assert compute_score is not None
    bootstrap = Bootstrap(arrays["groups"], results["config"]["resamples"], results["config"]["seed"])
    return bootstrap(lambda sample_weight: compute_score(logits, targets, sample_weight)).numpy()
