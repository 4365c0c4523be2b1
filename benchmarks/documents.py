"""Documents of true geography statements, of which half have one statement replaced by a false one."""

import numpy as np
import pandas as pd

from benchmarks.timing import load_preset


def split_statements(fractions: list[float]) -> list[pd.DataFrame]:
    """Shuffle the cities and cut them at `fractions`. A row has a city's statements in the columns True and False."""
    examples, _ = load_preset("geography")
    table = pd.DataFrame({"text": examples.texts, "city": examples.groups, "label": examples.targets})
    cities = table.pivot(index="city", columns="label", values="text").set_axis(list(examples.classes), axis=1)
    indices = np.random.default_rng(0).permutation(len(cities))
    return [cities.iloc[part] for part in np.split(indices, [round(value * len(cities)) for value in fractions])]


def build_documents(statements: pd.DataFrame, document_count: int, statement_count: int) -> pd.DataFrame:
    """Return the columns `text` and `label`, which is 1 if the document contains a false statement."""
    generator, records = np.random.default_rng([document_count, statement_count]), []
    for index in range(document_count):
        cities = statements.iloc[generator.choice(len(statements), statement_count, replace=False)]
        sentences, label = cities[True].tolist(), index % 2
        if label:
            false_index = generator.integers(statement_count)
            sentences[false_index] = cities[False].iloc[false_index]
        records.append((" ".join(sentences), label))
    return pd.DataFrame(records, columns=["text", "label"])
