"""The scores of a run's probes on new labelled examples."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from probing.analysis.diagnostics.findings import Finding
from probing.analysis.metrics import get_task_metrics
from probing.analysis.transfer import ScoresByLayer
from probing.runs.record import Run


@dataclass(frozen=True)
class EvaluationResult:
    """The scores and findings of one evaluation set."""

    layers: list[int]
    scores: dict[str, ScoresByLayer]  # By metric name. Metrics that need more rows are omitted.
    row_count: int
    excluded_count: int  # Rows that were excluded because they overlap the training rows.
    findings: list[Finding]

    def to_table(self, run: Run) -> pd.DataFrame:
        """Return a table with one row per layer, and the row counts and findings in its `attrs`."""
        table = pd.DataFrame({"layer": self.layers, "depth": np.divide(self.layers, run.model.layers)})
        for name in get_task_metrics(bool(run.dataset.classes)):
            metric_scores = self.scores.get(name)
            table[name] = metric_scores.scores if metric_scores else np.nan
            bounds = np.transpose(metric_scores.intervals) if metric_scores else (np.nan, np.nan)
            table[f"{name}_low"], table[f"{name}_high"] = bounds
        table["other_weights"] = has_other_weights = any(finding.kind == "other_weights" for finding in self.findings)
        findings = list(map(vars, self.findings))
        table.attrs.update(
            rows=self.row_count, rows_left_out=self.excluded_count, other_weights=has_other_weights, findings=findings
        )
        table.attrs["positive_class"] = run.positive_class
        return table
