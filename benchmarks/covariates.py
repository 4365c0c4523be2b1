"""A simulation of the adjusted score, for labels that depend on a covariate and on an independent signal."""

import numpy as np

import probing
from benchmarks.timing import print_header, print_row

_REPLICATE_COUNT = 6  # Each replicate is a layer with its own directions and noise.
_SEED_COUNT = 2
_MAX_BIAS = 0.03
_SHAPES = [(1000, 64), (400, 240), (300, 1024)]  # Rows and features. The second has as many features as training rows.
_SCENARIOS = ("numeric", "categorical", "label equals covariate", "regression")


def _simulate_scores(scenario: str, row_count: int, feature_count: int, seed: int) -> dict[str, float]:
    """Return mean scores of layers that encode only the covariate, and of layers that also encode the signal."""
    rng = np.random.default_rng(seed)
    covariate, signal = rng.normal(size=(2, row_count))
    column = covariate
    if scenario in ("categorical", "label equals covariate"):
        covariate = np.sign(covariate)
        column = np.where(covariate > 0, "news", "fiction")
    targets = covariate if scenario == "label equals covariate" else covariate + signal

    # The noise has a power-law spectrum, and both variables have the variance of its fourth principal component.
    spectrum, layers = np.arange(1, feature_count + 1) ** -0.5, []
    for layer in range(2 * _REPLICATE_COUNT):
        latents = rng.normal(size=(row_count, feature_count)) * spectrum
        latents[:, -1] += covariate / 2
        latents[:, -2] += signal / 2 * (layer >= _REPLICATE_COUNT)
        layers.append((latents @ rng.normal(size=(feature_count, feature_count))).astype(np.float32))
    task = {"task": "regression"} if scenario == "regression" else {"metric": "auc"}
    labels = targets if scenario == "regression" else targets > 0
    result = probing.fit_probes(np.stack(layers), labels, covariates=column, resamples=100, seed=seed, **task)
    scores, adjusted = (
        result.layers[name].to_numpy().reshape(2, -1).mean(1) for name in (result.summary["metric"], "adjusted_score")
    )
    return {"chance": result.summary["chance"], "raw": scores[0], "adjusted": adjusted[0], "signal": adjusted[1]}


def run_benchmark(repeat_count: int) -> None:
    columns = "Label", "Rows", "Features", "Chance", "Covariate only", "Adjusted", "Adjusted, with the signal"
    print_header("Adjusted scores (AUC, or R² for regression)", *columns)
    failures = []
    for scenario in _SCENARIOS:
        for shape in _SHAPES:
            results = [_simulate_scores(scenario, *shape, seed) for seed in range(_SEED_COUNT)]
            means = {name: float(np.mean([result[name] for result in results])) for name in results[0]}
            print_row(scenario, *shape, *means.values())
            loses_signal = scenario != "label equals covariate" and means["signal"] < means["chance"] + 0.1
            if abs(means["adjusted"] - means["chance"]) > _MAX_BIAS or loses_signal:
                failures.append((scenario, *shape))
    if failures:
        raise SystemExit(f"The adjusted score is not at chance, or the independent signal is lost, for {failures}.")
