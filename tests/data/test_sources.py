"""Tests for dataset presets and their downloads."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import probing
from probing import ProbingError
from probing.config.presets import CONFIG_DIRECTORY, build_config, read_preset
from probing.data.loading import load_examples
from probing.data.prompts import render_prompts
from probing.extraction.extractor import ActivationExtractor
from probing.models.lm_head import get_answer_token_ids
from tests.helpers import tiny_models
from tests.helpers.tiny_models import GEOGRAPHY

HATEEVAL = 'id\ttext\tHS\tTR\tAG\n1\t"They said ""go"""\t1\t0\t0\n2\tGood morning\t0\t0\t0\n'


def load_preset(name, data_dir="data", **overrides):
    dataset = OmegaConf.load(CONFIG_DIRECTORY / "dataset" / f"{name}.yaml")
    config = build_config({"dataset": dataset, "data_dir": data_dir}, {"dataset": overrides})
    return load_examples(config.dataset, config)


@pytest.mark.parametrize(
    ("name", "file", "positive", "class_counts", "group_count"),
    [
        ("cities", "cities.csv", 1, [748, 748], 748),
        ("commonclaim", "common_claim.csv", True, [3000, 3000], 5987),
        ("counterfact", "counterfact.csv", 1, [2000, 2000], 1979),
        ("stsa", "stsa.binary.train", 1, [3310, 3610], 6911),
        ("imdb", "aclImdb_v1.tar.gz", "pos", [1000, 1000], 330),
        ("sarcasm", "sarcasm.json", 1, [3000, 3000], 5990),
        ("strategyqa", "StrategyQA_task.json", "Yes", [1219, 1071], 2289),
        ("strategyqa_facts", "StrategyQA_task.json", "Yes", [1219, 1071], 2289),
        ("coinflip", "coin_flip.json", "yes", [247, 253], 500),
    ],
)
def test_paper_presets_load_and_train(
    name, file, positive, class_counts, group_count, find_paper_data, train, monkeypatch
):
    first_answer_ids = get_answer_token_ids(tiny_models.build_tokenizer(), read_preset("dataset", name)["answers"])[0]

    def predict_first_answer(_, examples, tokens):
        logits = torch.tensor([[[float(token in first_answer_ids) for token in tokens]] * len(examples)])
        return SimpleNamespace(to_tensor=lambda: logits, truncated_count=0)

    monkeypatch.setattr(ActivationExtractor, "extract_next_token_logits", predict_first_answer)
    examples = load_preset(name, find_paper_data(file))
    assert (examples.classes[1], np.bincount(examples.targets).tolist(), len(set(examples.groups))) == (
        positive,
        class_counts,
        group_count,
    )
    options = "dataset.limit=100", "baselines.zero_shot=true", f"data_dir={find_paper_data(file)}"
    results = train(f"dataset={name}", *options)
    assert 80 <= results["dataset"]["rows"] <= 120
    label_by_row = dict(zip(examples.source_indices, np.array(examples.classes)[examples.targets]))
    predictions = probing.load("run").predictions
    assert predictions.label.tolist() == [label_by_row[row] for row in predictions.row], (
        "a sample keeps each row's label"
    )
    # The patched model always predicts the first answer, which corresponds to the first class in dataset.classes.
    first_class = results["config"]["dataset"]["classes"][0]
    assert results["baselines"]["zero_shot"] == np.mean(predictions.label.astype(str) == first_class)


def test_strategyqa_facts_exclude_answer(find_paper_data):
    facts = load_preset("strategyqa_facts", find_paper_data("StrategyQA_task.json")).fields["facts"]
    assert not facts.str.match(r"(Yes|No)\.").any()


def test_geography_labels_are_balanced_per_city_and_country():
    assert len(load_preset("geography")) == len(GEOGRAPHY) > 900
    assert GEOGRAPHY.groupby("city").label.agg(["sum", "size"]).eq([1, 2]).all(axis=None)
    assert GEOGRAPHY.groupby("country").label.mean().eq(0.5).all()


@pytest.fixture
def download_options(tmp_path):
    """Serve HateEval from a local HTTP server, and yield the dataset overrides that download it."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "hateeval.tsv").write_text(HATEEVAL)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/hateeval.tsv"
        yield {"url": url, "sha256": hashlib.sha256(HATEEVAL.encode()).hexdigest(), "accept_terms": True}
        server.shutdown()


def test_dataset_is_downloaded_once(download_options):
    examples = load_preset("hateeval", **download_options)
    assert render_prompts("{text}", examples.fields)[1].string == 'They said "go"'
    Path("site/hateeval.tsv").unlink()
    assert load_preset("hateeval", **download_options).content_hash == examples.content_hash


@pytest.mark.parametrize("corrupt", [lambda file: file.unlink(), lambda file: file.write_text(HATEEVAL[:-5])])
def test_failed_or_corrupt_download_leaves_no_file(download_options, corrupt):
    corrupt(Path("site/hateeval.tsv"))
    with pytest.raises(ProbingError, match=r"failed.* data/hateeval\.tsv"):
        load_preset("hateeval", **download_options)
    assert not list(Path("data").iterdir())


def test_hateeval_requires_accepted_terms_or_local_copy(download_options):
    download_options |= {"accept_terms": False, "sha256": "0" * 64}
    with pytest.raises(ProbingError, match=r"dataset\.accept_terms=true"):
        load_preset("hateeval", **download_options)
    Path("data").mkdir()
    Path("data/hateeval.tsv").write_text(HATEEVAL)
    assert len(load_preset("hateeval", **download_options)) == 2
