"""The section of a run that `erasure=true` adds."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from probing.analysis.diagnostics.findings import Finding
from probing.analysis.evaluation import Evaluation
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.storage.activations import Activations
from probing.interventions.erasure.curve import check_erasure, compute_erasure_curve
from probing.interventions.erasure.plan import plan_erasure
from probing.interventions.erasure.result import ErasureResult
from probing.pipeline.extraction import ModelOutputs
from probing.probes.leace import Eraser


@dataclass(frozen=True)
class ErasureSection:
    """The erasure curve, and the eraser that the run stores."""

    result: ErasureResult | None = None
    eraser: Eraser | None = None
    findings: Sequence[Finding] = ()
    seconds: float = 0.0


def analyze_erasure(
    extractor: ActivationExtractor | None,
    evaluation: Evaluation,
    outputs: ModelOutputs,
    data: PreparedData,
    config: Config,
) -> ErasureSection:
    """Compute the erasure curve if `erasure=true`."""
    if not (config.erasure and extractor):
        return ErasureSection()
    assert isinstance(outputs.activations, Activations)  # `validate_config` rejects token-pooled positions.
    start_time, plan = time.perf_counter(), plan_erasure(extractor, data, config)
    result, eraser = compute_erasure_curve(plan, outputs.activations, data, evaluation.bootstrap, config)
    return ErasureSection(result, eraser, list(check_erasure(plan, result)), time.perf_counter() - start_time)
