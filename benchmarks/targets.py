"""The fit of ten targets in one batch, against the fit of one target on the same activations and split."""

import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

import probing
from benchmarks.timing import SMOLLM, print_header, print_row
from probing.config.presets import build_config
from probing.config.targets import expand_targets
from probing.data.loading import load_examples
from probing.data.preparation import prepare_targets, validate_data
from probing.pipeline.extraction import create_extractor, extract_model_outputs
from probing.pipeline.fitting import ScoredProbes, fit_and_score
from probing.pipeline.targets import fit_and_score_targets

_MIN_EQUAL_C_FRACTION = 0.97  # Rounding can decide between two values of C whose losses are nearly tied.


def _build_numeric_targets(table: pd.DataFrame) -> pd.DataFrame:
    """Return ten properties of the statements, from easy to nearly unreadable."""
    city, country = table.city.str.lower(), table.country.str.lower()
    columns = {"truth": table.label.astype(float), "country_frequency": country.map(country.value_counts())}
    for name, strings in {"city": city, "country": country}.items():
        columns[f"{name}_length"] = strings.str.len()
        columns[f"{name}_rank"] = strings.rank(method="dense")
        columns[f"{name}_reversed_rank"] = strings.str[::-1].rank(method="dense")
        columns[f"{name}_vowel_fraction"] = strings.str.count("[aeiou]") / strings.str.len()
    return pd.DataFrame(columns)


def _check_equal_fits(shared: list[ScoredProbes], separate: list[ScoredProbes]) -> None:
    actual, expected = ([probes.evaluation.fitted for probes in results] for results in (shared, separate))
    has_equal_C = torch.cat([first.C == second.C for first, second in zip(actual, expected)])
    errors = torch.cat([first.objective / second.objective - 1 for first, second in zip(actual, expected)])
    if has_equal_C.double().mean() < _MIN_EQUAL_C_FRACTION or errors[has_equal_C].abs().max() > 1e-4:
        raise SystemExit(
            "The batched fit and the separate fits select different values of C or reach different optima."
        )


def _compare_fits(table: pd.DataFrame, labels: pd.DataFrame, task: str, metric: str, repeat_count: int) -> None:
    with TemporaryDirectory() as directory:
        path = Path(directory, "targets.csv")
        table[["text", "city"]].join(labels).to_csv(path)
        dataset = {"path": str(path), "label": list(labels), "group": "city"}
        config = expand_targets(build_config({"model": {"name": SMOLLM}, "dataset": dataset, "task": task}))[0]
        rows = load_examples(config.dataset, config)
    validated_targets = [validate_data(target_rows, config) for target_rows in rows.list_targets()]
    extractor = create_extractor(validated_targets[0], config)
    targets = prepare_targets(validated_targets, config, extractor)
    outputs, single_seconds, shared_seconds = extract_model_outputs(extractor, targets[0], config), [], []
    for _ in range(repeat_count):
        separate = [fit_and_score(outputs, data, metric, config) for data in targets]
        shared = fit_and_score_targets([outputs] * len(targets), targets, [metric] * len(targets), config)
        single_seconds.append(statistics.mean(probes.fit_seconds for probes in separate))
        shared_seconds.append(shared[0].fit_seconds)
    _check_equal_fits(shared, separate)
    single, batched = statistics.median(single_seconds), statistics.median(shared_seconds)
    print_row(task, single, batched, batched / single)


def run_benchmark(repeat_count: int) -> None:
    print_header(
        "Several targets: SmolLM2-135M on geography", "Task", "One target (mean, s)", "Ten targets (s)", "Ratio"
    )
    table = pd.read_csv(Path(probing.__file__).with_name("data") / "geography.csv")
    targets = _build_numeric_targets(table)
    _compare_fits(table, targets > targets.median(), "classification", "accuracy", repeat_count)
    _compare_fits(table, targets, "regression", "r2", repeat_count)
