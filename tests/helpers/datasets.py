"""Functions that write data files, load them and inspect the examples."""

from pathlib import Path

from probing.config.presets import build_config
from probing.data.loading import load_examples


def load_dataset(path, task="classification", **settings):
    """Load the examples in `path`, with `settings` as the keys of the `dataset` config group."""
    dataset = {"path": path if isinstance(path, list) else str(path), **settings}
    config = build_config({"dataset": dataset, "task": task})
    return load_examples(config.dataset, config)


def write_file(content, name="mine.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def sort_by_source_index(examples):
    return examples.select_rows(examples.source_indices.argsort())


def get_texts_and_targets(examples):
    examples = sort_by_source_index(examples)
    return examples.texts.tolist(), examples.targets.tolist()


def get_labels(examples):
    return [examples.classes[target] for target in sort_by_source_index(examples).targets]
