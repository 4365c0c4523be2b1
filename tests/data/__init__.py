from pathlib import Path

from probing.config.presets import checked
from probing.data.load import load_examples


def load(path, task="classification", **dataset):
    config = checked({"dataset": {"path": path if isinstance(path, list) else str(path), **dataset}, "task": task})
    return load_examples(config.dataset, config)


def written(content, name="mine.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def in_file_order(rows):
    return rows.take(rows.positions.argsort())


def contents(rows):
    rows = in_file_order(rows)
    return rows.texts.tolist(), rows.targets.tolist()


def labels_of(rows):
    return [rows.classes[target] for target in in_file_order(rows).targets]
