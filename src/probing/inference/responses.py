"""Generation and grading of responses to new prompts, for probes that were trained on responses."""

import numpy as np

from probing.config.schema import CUSTOM_GRADER
from probing.data.layouts import LabelledColumns
from probing.generation.grading import GraderFunction, check_references, grade_responses
from probing.inference.runner import ProbeRunner
from probing.runs.record import Run
from probing.runtime.errors import ProbingError


def add_labelled_responses(
    run: Run, runner: ProbeRunner, columns: LabelledColumns, grader_function: GraderFunction | None = None
) -> LabelledColumns:
    """Return `columns` with one row per response, labelled by the run's grader if the rows have references.

    If the run generates no responses, `columns` is returned unchanged.
    """
    grader_name = run.config.generation.grader
    if grader_name == CUSTOM_GRADER and grader_function is None:
        raise ProbingError("A function graded the run's responses. Pass it to evaluate again, as grader=.")
    if grader_name != CUSTOM_GRADER and grader_function:
        raise ProbingError("The run was not graded by a function, so its labels have another meaning. Omit grader.")
    if run.spec.generation is None:
        return columns
    check_references(columns.examples, grader_name)
    examples = runner.add_responses(columns.examples)
    indices = np.arange(len(columns.labels)).repeat(run.spec.generation.sample_count)
    labels = columns.labels.iloc[indices]
    if examples.references is not None:
        labels = grade_responses(examples, grader_function or grader_name)
    return LabelledColumns(
        columns.source, examples, labels, None if columns.groups is None else columns.groups.iloc[indices]
    )
