"""The estimator for each value of `probe.kind`."""

from probing.config.validation import check_choice
from probing.probes.estimator import Estimator
from probing.probes.estimators.logistic import LogisticEstimator
from probing.probes.estimators.mean_difference import MeanDifferenceEstimator
from probing.probes.estimators.mlp import MLPEstimator
from probing.probes.pooled import POOLED_PROBES
from probing.probes.probe import Probe

ESTIMATORS: dict[str, type[Estimator]] = {
    "logistic": LogisticEstimator,
    "mean_difference": MeanDifferenceEstimator,
    "mlp": MLPEstimator,
}


def get_estimator_class(kind: str) -> type[Estimator]:
    """Return the estimator that is registered as `kind`, or raise ProbingError if there is none."""
    check_choice("probe.kind", kind, ESTIMATORS)
    return ESTIMATORS[kind]


def get_probe_class(kind: str, pooling: str | None) -> type[Probe]:
    """Return the class of the fitted probes. `pooling` is None unless the position is token-pooled."""
    return POOLED_PROBES[pooling] if pooling else get_estimator_class(kind).probe_class
