"""The validation, grouping and splitting stages, with synthetic model keys instead of a tokenizer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from probing import ProbingError
from probing.config.presets import build_config, resolve_transfer_datasets
from probing.data.loading import load_examples
from probing.data.preparation import prepare_data, validate_data


@dataclass
class FakeKeySource:
    """A `ModelKeySource` whose keys are looked up by text. A text without an entry has a unique key."""

    prompt_keys: dict[str, str]
    activation_keys: dict[str, str] | None = None

    def compute_prompt_keys(self, examples):
        return [self.prompt_keys.get(text, text) for text in examples.texts]

    def compute_activation_keys(self, examples):
        return self.activation_keys and [self.activation_keys.get(text, text) for text in examples.texts]

    def with_template(self, template):
        return self


def validate_tables(table, transfer_table=None, **dataset):
    table.to_json("rows.jsonl", orient="records", lines=True)
    transfer = []
    if transfer_table is not None:
        transfer_table.to_json("transfer.jsonl", orient="records", lines=True)
        transfer = ["transfer.jsonl"]
    config = build_config({"dataset": {"path": "rows.jsonl", **dataset}, "transfer": transfer})
    return validate_data(load_examples(config.dataset, config), config, resolve_transfer_datasets(config)), config


def build_table(row_count=40, prefix="text"):
    return pd.DataFrame(
        {"text": [f"{prefix} {index}" for index in range(row_count)], "label": np.arange(row_count) % 2}
    )


def test_validate_data_rejects_class_too_small_to_split():
    with pytest.raises(ProbingError, match="the class 1 "):
        validate_tables(build_table().assign(label=[1] + [0] * 39))


def test_validate_data_rejects_transfer_set_that_contains_only_training_rows():
    table = build_table().assign(partition=["train"] * 30 + ["test"] * 10)
    with pytest.raises(ProbingError, match="Every row of transfer"):
        validate_tables(table, table[:30], split="partition")


def test_prompt_keys_merge_groups_and_exclude_transfer_rows():
    validated, config = validate_tables(build_table(), build_table(prefix="new"))
    keys = {f"{prefix} {index}": str(index // 2) for prefix in ("text", "new") for index in range(40)}
    data = prepare_data(validated.rows, config, validated.transfer_sources, FakeKeySource(keys))
    (split,), (transfer,) = data.splits, data.transfers
    training_keys, test_keys = ({keys[text] for text in data.rows.texts[part]} for part in (split.train, split.test))
    assert not training_keys & test_keys
    assert {keys[text] for text in transfer.rows.texts} == test_keys


@pytest.mark.parametrize(
    ("labels", "merged_row_count", "expected_group_count"),
    [
        pytest.param([0, 1] * 20, 4, 37, id="merged"),
        pytest.param([0, 1] * 20, 11, 40, id="group-too-large"),
        pytest.param([1] * 4 + [0] * 36, 4, 40, id="class-too-small"),
    ],
)
def test_activation_keys_merge_groups_only_if_split_remains_usable(labels, merged_row_count, expected_group_count):
    validated, config = validate_tables(build_table().assign(label=labels))
    key_source = FakeKeySource({}, {f"text {index}": "shared" for index in range(merged_row_count)})
    data = prepare_data(validated.rows, config, key_source=key_source)
    assert len(set(data.rows.groups)) == expected_group_count
    assert (data.activation_ids is None) == (expected_group_count < 40)


def test_class_that_becomes_rare_after_merging_is_dropped_from_transfer_set():
    def build_sentences(prefix):
        tags = [["noun", "verb", "rare" if index < 8 else "noun"] for index in range(40)]
        return pd.DataFrame({"text": [[prefix, "word", str(index)] for index in range(40)], "label": tags})

    validated, config = validate_tables(build_sentences("text"), build_sentences("new"))
    key_source = FakeKeySource({f"text word {index}": "shared" for index in range(8)})
    data = prepare_data(validated.rows, config, validated.transfer_sources, key_source)
    assert validated.rows.classes == ("noun", "rare", "verb")
    assert data.rows.classes == data.transfers[0].rows.classes == ("noun", "verb")
    assert np.bincount(data.transfers[0].rows.targets).tolist() == [72, 40]
