"""Token-pooled probes on documents with one false statement: scores, time, and the fit against `torch.optim.LBFGS`."""

import tempfile
from functools import partial

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

import probing
from benchmarks import pooled_baseline
from benchmarks.documents import build_documents, split_statements
from benchmarks.timing import SMOLLM, print_header, print_row, time_interleaved
from probing.config.presets import build_config
from probing.config.schema import ProbeConfig
from probing.data.loading import load_examples
from probing.data.preparation import prepare_data
from probing.data.splitting.splits import Split
from probing.extraction.storage.token_rows import TokenRows
from probing.pipeline.extraction import create_extractor
from probing.probes.cross_validation import fit_split
from probing.probes.optim.losses import create_loss

_FIT_LAYERS = [4, 12]  # One layer at chance and one near the peak. The loop is too slow for all 30.


def _extract_means(documents: pd.DataFrame) -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        probing.extract(SMOLLM, documents.text, position="mean", precision="fp32", cache_dir=cache_directory)


def _run_probes(documents: pd.DataFrame) -> probing.Result:
    return probing.probe(
        SMOLLM, documents.text, documents.label, split=documents.split, position="all", precision="fp32"
    )


def _check_scores(result: probing.Result, test: pd.DataFrame, long_test: pd.DataFrame) -> list[str]:
    """Print the best layer's scores on short and long documents, and return the targets that they miss."""
    print_header(f"Scores at layer {result.best_layer}", "Statements", "AUC", "Recall", "False-positive rate")
    failures, rates = [], []
    for statement_count, documents, min_auc in ((6, test, 0.92), (24, long_test, 0.82)):
        predictions = result.predict(documents.text)
        auc, fractions = (
            roc_auc_score(documents.label, predictions.probability),
            predictions.prediction.groupby(documents.label).mean(),
        )
        print_row(statement_count, auc, fractions[1], fractions[0])
        rates.append(fractions[0])
        if auc < min_auc:
            failures.append(f"The AUC on {statement_count} statements is below {min_auc}.")
    return failures + ["The false-positive rate more than doubles."] * bool(rates[1] > 2 * rates[0])


def _fit_batched(rows: TokenRows, labels: torch.Tensor, split: Split) -> tuple[float, float]:
    with torch.no_grad():
        fit = fit_split(rows.average_tokens(), labels, split, create_loss(2), ProbeConfig(), 5, rows)
    return fit.C.item(), fit.objective.item()


def _fit_in_loop(rows: TokenRows, labels: torch.Tensor, split: Split) -> tuple[float, float]:
    segments, token_indices = rows.segments.select_rows(torch.as_tensor(split.train))
    labels, folds = labels[split.train], torch.as_tensor(split.search_folds)
    return pooled_baseline.search_and_fit(
        rows.tokens[0, token_indices],
        segments.token_counts,
        labels,
        labels[split.control_indices],
        folds,
        ProbeConfig().C,
    )


def compare_fits(documents: pd.DataFrame, repeat_count: int) -> list[str]:
    """Time both implementations on the same tokens, and return the differences between their results."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        documents.to_csv(file.name, index=False)
        settings = {"position": "all", "precision": "fp32", "layers": _FIT_LAYERS}
        config = build_config({"model": {"name": SMOLLM}, "dataset": {"path": file.name, "split": "split"}}, settings)
        data = prepare_data(load_examples(config.dataset, config), config, [])
    source = create_extractor(data, config).extract_probe_inputs(data.rows)
    print_header("Search and fit", "Layer", "Batched (s)", "torch.optim.LBFGS (s)", "Speedup", "C", "Objective ratio")
    failures = []
    for layer in _FIT_LAYERS:
        arguments = source.read_layers([layer], torch.device("cpu")), torch.tensor(data.rows.targets), data.splits[0]
        (seconds, (C, objective)), (loop_seconds, (loop_C, loop_objective)) = time_interleaved(
            repeat_count, partial(_fit_batched, *arguments), partial(_fit_in_loop, *arguments)
        )
        print_row(layer, seconds, loop_seconds, loop_seconds / seconds, C, f"{objective / loop_objective:.5f}")
        if loop_C != C or objective > 1.0001 * loop_objective:
            failures.append(f"Layer {layer}: C={C}, objective={objective}; the loop has {loop_C}, {loop_objective}.")
    return failures


def run_benchmark(repeat_count: int) -> None:
    train_statements, test_statements = split_statements([2 / 3])
    train, test = build_documents(train_statements, 400, 6), build_documents(test_statements, 200, 6)
    documents = pd.concat([train.assign(split="train"), test.assign(split="test")], ignore_index=True)
    probing.extract(SMOLLM, ["warm up"], precision="fp32")
    (extraction_seconds, _), (run_seconds, result) = time_interleaved(
        repeat_count, partial(_extract_means, documents), partial(_run_probes, documents)
    )
    print_header("Token-pooled probes on 30 layers", "Extraction alone (s)", "Whole run (s)", "Ratio")
    print_row(extraction_seconds, run_seconds, run_seconds / extraction_seconds)
    failures = _check_scores(result, test, build_documents(test_statements, 200, 24))
    failures += compare_fits(documents, repeat_count)
    if failures or not result.layers.converged.all():
        raise SystemExit(" ".join(failures) or "A probe did not converge.")
