"""The erasure curve of part of speech in BERT, against reference values from plain hooks and unregularized LEACE."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import probing
from benchmarks.timing import load_preset, print_header, print_row

_REFERENCE = json.loads(Path(__file__).with_name("bert_uncased_ewt_erasure.json").read_text())
_TEST_SENTENCE_COUNT = 120
_TOLERANCE = 0.03  # In nats.


def run_benchmark(repeat_count: int) -> None:
    """Run the reference's recipe once. The probes do not affect the curve, so they are of the cheapest kind."""
    examples, _ = load_preset("ewt")
    words = pd.DataFrame({"word": examples.get_span_texts(), "tag": np.array(examples.classes)[examples.targets]})
    sentences = words.groupby(examples.sentence_indices).agg(list)
    sentences = sentences[(sentences.index % 2 == 0) | (sentences.index < 2 * _TEST_SENTENCE_COUNT)]
    split = np.where(sentences.index % 2, "test", "train")
    options = {"kind": "mean_difference", "search_folds": 2, "precision": "fp32", "join_copies": False}
    result = probing.probe(
        "google-bert/bert-base-uncased", list(sentences.word), list(sentences.tag), split=split, erasure=True, **options
    )
    erasure, dataset = result.summary["erasure"], result.summary["dataset"]
    title = (
        f"Erasing part of speech in BERT: {dataset['train_rows']:,} training and {erasure['rows']:,} test words, "
        f"base loss {erasure['base_loss']:.3f} (reference {_REFERENCE['base_loss']})"
    )
    print_header(title, "Layer", "Loss increase", "Reference", "Control band, low", "High", "Reference control")
    for layer, band in enumerate(erasure["control_band"]):
        increases = erasure["loss_increase"][layer], _REFERENCE["loss_increase"][layer]
        print_row(layer, *increases, *band, _REFERENCE["control_loss_increase"][layer])
    actual, expected = (np.array([*curve["loss_increase"], curve["base_loss"]]) for curve in (erasure, _REFERENCE))
    if not np.abs(actual - expected).max() < _TOLERANCE or actual.argmax() != expected.argmax():
        raise SystemExit(f"The erasure curve differs from the reference (tolerance={_TOLERANCE}).")
