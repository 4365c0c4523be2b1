"""The results of Jin et al. 2025 (arXiv 2404.07066), extracted from the paper's vector graphics."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from probing.config.schema import Config


@dataclass(frozen=True)
class PublishedResult:
    """The paper's result for one model and dataset. The field names are the keys of published.jsonl."""

    model: str
    dataset: str
    peak_accuracy: float
    plotted_converging_depth: float
    accuracy: list[float] | None = None  # One value per layer.


@cache
def load_published_results() -> dict[tuple[str, str], PublishedResult]:
    """Return the paper's 81 results, keyed by model and dataset."""
    lines = Path(__file__).with_name("published.jsonl").read_text().splitlines()
    records = [PublishedResult(**json.loads(line)) for line in lines]
    return {(record.model, record.dataset): record for record in records}


def find_published_result(config: Config, metric_name: str) -> PublishedResult | None:
    """Return the paper's result for the model and dataset presets of `config`, or None if it has no comparable one."""
    if metric_name != "accuracy":
        return None
    return load_published_results().get((str(config.model.id), str(config.dataset.name).removesuffix("_facts")))
