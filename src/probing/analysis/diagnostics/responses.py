"""Findings about generated responses: empty ones, cut-off ones, and labels that hardly vary."""

from collections.abc import Iterator

import numpy as np

from probing.analysis.diagnostics.findings import Finding
from probing.data.examples import LabelledExamples
from probing.data.responses import format_reference

_MAX_MAJORITY_FRACTION = 0.95
_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_LENGTH = 60


def check_responses(examples: LabelledExamples) -> Iterator[Finding]:
    """Yield the findings about the responses of `examples`, if it has any."""
    if examples.responses is None:
        return
    if empty_count := sum(response.is_empty for response in examples.responses):
        yield Finding(
            "empty_responses",
            f"{empty_count:,} of {len(examples):,} responses are empty. They were kept, and a response without tokens "
            "was probed at the token that ended it. Check dataset.template and generation.stop.",
        )
    if cut_off_count := sum(response.finish_reason == "length" for response in examples.responses):
        yield Finding(
            "cut_off_responses",
            f"{cut_off_count:,} of {len(examples):,} responses were cut off at generation.max_new_tokens, and were "
            "kept as they are. Increase generation.max_new_tokens, or set generation.stop.",
        )
    if description := describe_dominant_label(examples):
        yield Finding("dominant_label", description)


def describe_dominant_label(examples: LabelledExamples, min_fraction: float = _MAX_MAJORITY_FRACTION) -> str | None:
    """Return a message with example responses if the grader gave one label to at least `min_fraction` of them."""
    if examples.references is None or examples.responses is None:
        return None
    targets, counts = np.unique(examples.targets, return_counts=True)
    if counts.max() < min_fraction * len(examples):
        return None
    target = targets[counts.argmax()]
    indices = np.flatnonzero(examples.targets == target)
    descriptions = []
    for index in np.unique(indices[np.linspace(0, len(indices) - 1, _EXAMPLE_COUNT).astype(int)]):
        description = f"row {examples.source_indices[index]}: {examples.responses[index].text[:_MAX_EXAMPLE_LENGTH]!r}"
        reference = format_reference(examples.references[index])[:_MAX_EXAMPLE_LENGTH]
        descriptions.append(f"{description} for the reference {reference!r}" if reference else description)
    return (
        f"{counts.max():,} of {len(examples):,} responses have the label "
        f"{examples.classes[target] if examples.classes else target}, for example {'; '.join(descriptions)}. Check "
        "dataset.template, generation.stop and the grader, or use questions of another difficulty."
    )
