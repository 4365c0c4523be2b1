"""The baseline: an optimized implementation that uses transformers and scikit-learn directly.

As a script, it runs the default job's analysis on a CSV file with the columns prompt, label, group and fold.
"""

import inspect
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from more_itertools import all_equal, ilen
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probing.extraction.execution.kernels import FastKernels
from probing.runtime.matmul import is_onednn_faster

C_GRID = [1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0]

SolverOptions = dict[str, Any]  # The keys are "solver", "tol", "dtype" and, for the search over C, "stop_ratio".


def count_prefix_tokens(input_ids: list[list[int]]) -> int:
    """Return the length of the longest prefix that all rows share and that includes no row's last token."""
    return ilen(takewhile(all_equal, zip(*(row[:-1] for row in input_ids))))


def use_matching_kernel(base_model: Any) -> AbstractContextManager[object]:
    """Enable oneDNN matrix products if `probing` uses them. The baseline uses no other optimization of `probing`."""
    return FastKernels(None) if is_onednn_faster(next(base_model.parameters())) else nullcontext()


@torch.inference_mode()
def extract_activations(
    base_model: Any, tokenizer: Any, prompts: list[str], batch_size: int, reuse_prefix: bool = False
) -> torch.Tensor:
    """Return the block outputs [layers, rows, features] at the last token of each prompt.

    Batches are sorted by length and padded on the right. Each block has a forward hook, and the LM head does not run.
    With `reuse_prefix`, the common prefix of all prompts runs once, and each batch starts from its KV cache.
    """
    input_ids, device = tokenizer(prompts)["input_ids"], base_model.get_input_embeddings().weight.device
    prefix_length = count_prefix_tokens(input_ids) if reuse_prefix else 0
    # `transformers` renamed this argument and output.
    cache_name = "cache" if "cache" in inspect.signature(base_model.forward).parameters else "past_key_values"
    if prefix_length:
        prefix_ids = torch.tensor([input_ids[0][:prefix_length]], device=device)
        prefix_cache = base_model(prefix_ids, use_cache=True)[cache_name]
    blocks = base_model.layers if hasattr(base_model, "layers") else base_model.h
    activations = torch.empty(len(blocks), len(input_ids), base_model.config.hidden_size, dtype=base_model.dtype)
    block_outputs: list[torch.Tensor] = []
    last_token_index: list[torch.Tensor] = []  # The row indices and token indices for the current batch.

    def record_output(module: Any, inputs: Any, output: torch.Tensor) -> None:
        block_outputs.append(output[tuple(last_token_index)])

    handles = [block.register_forward_hook(record_output) for block in blocks]
    for batch in torch.tensor([len(row) for row in input_ids]).argsort().split(batch_size):
        suffixes, cache = [torch.tensor(input_ids[index][prefix_length:]) for index in batch], None
        last_token_index[:] = (
            torch.tensor(indices, device=device)
            for indices in (range(len(suffixes)), [len(suffix) - 1 for suffix in suffixes])
        )
        if prefix_length:
            cache = deepcopy(prefix_cache)
            cache.reorder_cache(torch.zeros(len(suffixes), dtype=torch.long, device=device))  # one copy per row
        # With causal attention, right padding needs no attention mask, and the forward pass is fastest without one.
        padded_ids = torch.nn.utils.rnn.pad_sequence(suffixes, batch_first=True).to(device)
        base_model(padded_ids, use_cache=bool(prefix_length), **{cache_name: cache})
        activations[:, batch] = torch.stack(block_outputs).cpu()
        block_outputs.clear()
    for handle in handles:
        handle.remove()
    return activations


def create_classifier(options: SolverOptions, **parameters: Any) -> LogisticRegression:
    return LogisticRegression(solver=options["solver"], tol=options["tol"], max_iter=20_000, **parameters)


def select_C(features: np.ndarray, labels: np.ndarray, folds: np.ndarray, options: SolverOptions) -> float:
    """Return the value in `C_GRID` with the lowest cross-validation loss, using warm starts.

    The search stops when the validation loss exceeds `options["stop_ratio"]` times its minimum.
    """
    fold_data = [(features[folds != fold], labels[folds != fold], folds == fold) for fold in np.unique(folds)]
    classifiers, losses = [create_classifier(options, warm_start=True) for _ in fold_data], []
    for C in C_GRID:
        losses.append(0.0)
        for classifier, (train_features, train_labels, validation_mask) in zip(classifiers, fold_data):
            classifier.set_params(alpha=1 / C).fit(train_features, train_labels)
            logits = classifier.decision_function(features[validation_mask])
            losses[-1] += np.logaddexp(0, logits * (1 - 2 * labels[validation_mask])).sum()
        if losses[-1] > options["stop_ratio"] * min(losses):
            break
    return C_GRID[int(np.argmin(losses))]


def fit_layer(
    activations: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    search_options: SolverOptions,
    refit_options: SolverOptions,
) -> tuple[StandardScaler, LogisticRegression, LogisticRegression]:
    """Return the scaler, the probe and the shuffled-label control for one layer's `activations` [rows, features]."""
    scaler = StandardScaler()
    features = scaler.fit_transform(activations)
    C = select_C(features, labels, folds, search_options)
    features = features.astype(refit_options["dtype"], copy=False)
    shuffled_labels = np.random.default_rng(0).permutation(labels)
    return (
        scaler,
        create_classifier(refit_options, alpha=1 / C).fit(features, labels),
        create_classifier(refit_options, alpha=1 / C).fit(features, shuffled_labels),
    )


def run_job(
    model_name: str, table_path: str, batch_size: str, search_json: str, refit_json: str, thread_count: str
) -> None:
    """Run the equivalent of the default job, and print each layer's test accuracy as JSON.

    The job covers extraction, the search over C, the control, the bag-of-words baseline, bootstrap intervals for
    accuracy, F1 and AUC, and two figures. Rows with a negative `fold` are the test set.
    """
    import json

    import pandas as pd
    import transformers
    from matplotlib.figure import Figure
    from sklearn.decomposition import PCA
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    table = pd.read_csv(table_path)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    base_model = transformers.AutoModel.from_pretrained(model_name, dtype=dtype, device_map=device)
    with use_matching_kernel(base_model):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        activations = extract_activations(base_model, tokenizer, list(table.prompt), int(batch_size), reuse_prefix=True)
    train, test = table[table.fold >= 0], table[table.fold < 0]
    test_labels, groups = test.label.to_numpy(), pd.factorize(test.group)[0]
    group_count = groups.max() + 1
    group_weight = np.random.default_rng(0).multinomial(group_count, [1 / group_count] * group_count, 1000)
    # Row 0 gives the point estimate, and each other row a bootstrap sample.
    sample_weight = np.vstack([np.ones(len(test)), group_weight[:, groups]])

    search_options, refit_options = json.loads(search_json), json.loads(refit_json)
    scores, pca_figure = [], Figure((7.2, 6.8))
    with threadpool_limits(int(thread_count)):
        for layer, axes in zip(activations.float().numpy(), pca_figure.subplots(-(-len(activations) // 6), 6).flat):
            scaler, probe, control = fit_layer(
                layer[train.index], train.label.to_numpy(), train.fold.to_numpy(), search_options, refit_options
            )
            features = scaler.transform(layer[test.index])
            logits = probe.decision_function(features)
            predictions, order = logits > 0, logits.argsort()
            positives = (sample_weight * test_labels)[:, order]
            negatives = (sample_weight * (1 - test_labels))[:, order]
            accuracy = sample_weight @ (predictions == test_labels) / sample_weight.sum(1)
            f1 = 2 * sample_weight @ (predictions * test_labels) / (sample_weight @ (predictions + test_labels))
            auc = (positives * negatives.cumsum(1)).sum(1) / positives.sum(1) / negatives.sum(1)
            intervals = np.quantile([accuracy[1:], f1[1:], auc[1:]], [0.025, 0.975], axis=1)
            scores.append([accuracy[0], *intervals[:, 0], control.score(features, test_labels)])
            axes.scatter(*PCA(2).fit_transform(features).T, c=test_labels, s=2)
            axes.set_axis_off()
        bag_of_words = make_pipeline(TfidfVectorizer(), LogisticRegressionCV(alphas=4)).fit(train.prompt, train.label)
    score_figure = Figure()
    score_figure.subplots().plot(scores)
    score_figure.axes[0].axhline(bag_of_words.score(test.prompt, test_labels))
    for index, figure in enumerate((score_figure, pca_figure)):
        figure.savefig(f"{table_path}.{index}.png")
    print(json.dumps([score[0] for score in scores]))


if __name__ == "__main__":
    run_job(*sys.argv[1:])
