"""Extraction at three positions and two sites against one position and site, with an empty cache and a loaded model."""

import statistics
import tempfile
from typing import Any

import pandas as pd

import probing
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row

_SITES = ["block_output", "mlp_output"]


def _time_extraction(texts: pd.DataFrame, labels: Any, **options: Any) -> float:
    """Return the extraction time in seconds, summed over all runs of one scan."""
    with tempfile.TemporaryDirectory() as cache_directory:
        comparison = probing.scan(SMOLLM, texts, labels, cache_dir=cache_directory, precision="fp32", C=1e-3, **options)
    return sum(result.summary["seconds"]["extract"] for result in comparison.results)


def run_benchmark(repeat_count: int) -> None:
    cities, stsa = load_preset("cities")[0], load_preset("stsa", 400)[0]
    city_fields = cities.fields.text.str.extract(r"The city of (?P<city>.*) is in (?P<country>.*)\.")
    city_template = "Decide whether this statement is true or false. The city of {city} is in {country}."
    probing.extract(SMOLLM, ["warm up"], precision="fp32")
    print_header(
        "One forward pass for several positions and sites", "Dataset", "Rows", "1 x 1 (s)", "3 x 2 (s)", "Ratio"
    )
    for dataset_name, texts, labels, template, positions in (
        ("cities", city_fields, cities.targets, city_template, ["city_last", "country_last", "last"]),
        ("stsa", stsa.fields, stsa.targets, "{text} The review is", ["text_mean", "text_last", "last"]),
    ):
        grids = {"position": ["last"]}, {"position": positions, "site": _SITES}
        durations = [
            [_time_extraction(texts, labels, template=template, **grid) for grid in grids] for _ in range(repeat_count)
        ]
        single_seconds, grid_seconds = map(statistics.median, zip(*durations))
        print_row(dataset_name, len(texts), single_seconds, grid_seconds, grid_seconds / single_seconds)
