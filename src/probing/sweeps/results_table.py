"""The compact results table of a sweep: a row for each group of seeds, with an interval for the peak and each depth."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from probing.analysis.depth.points import DepthEstimate
from probing.runs.record import Run
from probing.sweeps.seed_groups import AXES, SeedGroup, find_varying_axes
from probing.sweeps.seed_statistics import compute_seed_statistics, pool_seeds

LABEL_COLUMNS = ("name", *AXES)


def build_results_table(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Build a row for each of `groups`. Values are means over the seeds, and depths are fractions of the layer count.

    Each depth has the columns NAME, NAME_low, NAME_high, and NAME_seeds with the number of seeds that have it.
    The use depth is included if any run has `causal=true`, and the paper's points if any has `protocol=paper`.
    """
    runs = [run for group in groups for run in group.runs]
    axes = list(dict.fromkeys(["model", "dataset", *find_varying_axes(groups)]))
    depth_names = ["concept_depth"]
    if any(run.config.causal for run in runs):
        depth_names.append("use_depth")
    if any(run.config.protocol == "paper" for run in runs):
        depth_names += ["jump_point", "settling_point"]
    return pd.DataFrame([_build_row(group, axes, depth_names) for group in groups])


def _build_row(group: SeedGroup, axes: list[str], depth_names: list[str]) -> dict[str, object]:
    peak = (
        pool_seeds([run.curve.peak for run in group.runs]).to_score() if len(group.runs) > 1 else group.first_run.peak
    )
    bag_of_words_scores = np.array([run.baselines.bag_of_words for run in group.runs], float)
    row = {
        **({"name": group.name} if group.name is not None else {}),
        **{axis: group.labels[axis] for axis in axes},
        "seeds": len(group.runs),
        "metric": group.metric_title,
        "chance": group.mean_chance_level,
        "bag_of_words": compute_seed_statistics(bag_of_words_scores).mean,
        "peak": peak.value,
        "peak_low": peak.interval.low,
        "peak_high": peak.interval.high,
    }
    for name in depth_names:
        row |= zip((name, f"{name}_low", f"{name}_high", f"{name}_seeds"), _summarize_depth(group.runs, name))
    return row


def _summarize_depth(runs: list[Run], name: str) -> tuple[float, float, float, int]:
    """Return the mean of the depth `name` over the `runs` that have it, its interval, and the number of those runs.

    The concept depth's resamples are pooled across seeds. Those of the other depths are not stored, so their interval
    is the smallest that contains the interval of every seed.
    """
    defined = [(run, estimate) for run in runs if (estimate := _get_depth_estimate(run, name))]
    if not defined:
        return math.nan, math.nan, math.nan, 0
    if name == "concept_depth" and len(defined) > 1:
        low, high = pool_seeds([run.resampled_depth for run, _ in defined]).compute_interval("nearest").tolist()
    else:
        bounds = [bound for _, estimate in defined for bound in estimate.interval or ()]
        low, high = min(bounds, default=math.nan), max(bounds, default=math.nan)
    return float(np.mean([estimate.depth for _, estimate in defined])), low, high, len(defined)


def _get_depth_estimate(run: Run, name: str) -> DepthEstimate | None:
    return run.use_depth if name == "use_depth" else run.points.to_dict()[name]
