"""Validation of the zero-shot question, and the mapping from classes to answer words."""

from probing.config.schema import Config, DatasetConfig
from probing.data.examples import LabelledExamples
from probing.data.parsing import labels
from probing.runtime.errors import ProbingError


def validate_question(rows: LabelledExamples, config: Config) -> None:
    """Raise `ProbingError` if `rows` cannot be used with `dataset.question` and `dataset.answers`."""
    setting = "causal" if config.causal else "baselines.zero_shot"
    if rows.kind != "texts":
        raise ProbingError(
            f"{setting}=true inserts each text into dataset.question, which does not support {rows.kind}. "
            f"Set {setting}=false."
        )
    if config.causal and len(rows.classes) != 2:
        raise ProbingError(f"causal=true needs two classes, not {len(rows.classes)}. Select two with dataset.classes.")
    get_answer_words(rows, config.dataset)


def get_answer_words(rows: LabelledExamples, dataset: DatasetConfig) -> list[str]:
    """Return the entry of `dataset.answers` for each of `rows.classes`.

    Answers are matched by the order of `dataset.classes` if it is set, or else by name. As a fallback for binary
    labels, the positive answer is matched to the positive class.
    """
    answers = dataset.answers or []
    indices = labels.match_labels(rows.classes, dataset.classes or answers)
    if len(answers) == len(rows.classes) and sorted(indices) == list(range(len(answers))):
        return [answers[index] for index in indices]
    ordered_answers, has_positive = labels.order_classes(rows.source, answers, None)
    if has_positive and rows.has_positive and dataset.positive is None:
        return ordered_answers
    raise ProbingError(
        f"dataset.answers={answers} cannot be matched to the classes {list(rows.classes[:9])}. List the classes in "
        "dataset.classes, and one answer per class in the same order in dataset.answers."
    )
