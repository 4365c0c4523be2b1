"""Findings about covariates whose erasure removes too little or too much."""

from collections.abc import Iterator

import numpy as np

from probing.analysis.covariates import choose_knot_count, encode_covariates, select_encoded_categories
from probing.analysis.diagnostics.findings import Finding
from probing.data.parsing.metadata import MAX_CATEGORY_COUNT
from probing.data.preparation import PreparedData
from probing.probes.probe import Probe

_MAX_UNCOVERED_FRACTION = 0.05
_MAX_ERASED_FRACTION = 0.25


def check_category_coverage(data: PreparedData) -> Iterator[Finding]:
    """Yield a finding for each covariate with many test rows in categories that its training rows do not encode."""
    for column in data.rows.get_metadata("covariates"):
        if not column.categories:
            continue
        values = column.values[data.rows.source_indices]
        is_covered = [
            np.isin(values[split.test], select_encoded_categories(values[split.train])) for split in data.splits
        ]
        fraction = 1 - np.concatenate(is_covered).mean()
        if fraction > _MAX_UNCOVERED_FRACTION:
            reason = "that no training row has"
            if len(column.categories) > MAX_CATEGORY_COUNT:
                reason = f"outside the {MAX_CATEGORY_COUNT} most frequent ones of the training rows"
            yield Finding(
                "covariate_coverage",
                f"{fraction:.0%} of the test rows have a value of {column.name!r} {reason}. The covariates baseline "
                "and the adjusted score do not account for those values. Use broader categories.",
            )


def check_erased_dimensions(data: PreparedData, feature_count: int) -> Iterator[Finding]:
    """Yield a finding if the erasure removes a large fraction of the dimensions that the training rows span."""
    train_indices = data.splits[0].train
    covariates = encode_covariates(data.rows, train_indices, choose_knot_count(feature_count))[train_indices]
    rank = int(np.linalg.matrix_rank(covariates - covariates.mean(0)))
    dimension_count = min(feature_count, len(train_indices) - 1)
    if rank > _MAX_ERASED_FRACTION * dimension_count:
        yield Finding(
            "covariate_rank",
            f"Erasing the covariates removes {min(rank, dimension_count)} of the {dimension_count} dimensions of the "
            "training activations, so the adjusted score can be low even if the label does not depend on them. Use "
            "fewer covariates or broader categories.",
        )


def check_probe_linearity(probe: Probe) -> Iterator[Finding]:
    """Yield a finding if `probe` is not linear, because LEACE hides the covariates only from linear probes."""
    if probe.get_coef() is None:
        yield Finding(
            "covariate_nonlinear",
            "The covariates are erased only for linear probes. A non-linear probe can still read them, so the adjusted "
            "score can be high even if the label depends only on them. Use probe.kind=logistic for the adjusted score.",
        )
