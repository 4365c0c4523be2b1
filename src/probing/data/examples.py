"""The examples that all later stages consume, whether they come from a file or from the Python API."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from probing.config.schema import NoiseConfig
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.conversations import Conversation
from probing.data.parsing.labels import Label
from probing.data.parsing.metadata import MetadataColumn
from probing.data.prompts import (
    Prompt,
    draw_noise,
    is_identity_template,
    join_fields,
    render_prompts,
    should_strip,
    strip_fields,
)
from probing.data.splitting.deduplication import factorize_sorted
from probing.runtime.errors import ProbingError


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Unlabelled model inputs. Rows with equal fields share a prompt, and may refer to different spans of it."""

    fields: pd.DataFrame  # One column per template field. The index is each row's origin: (source, row number).
    noise: np.ndarray | None = None  # [rows]: the string that is inserted before the first field.
    spans: np.ndarray | None = None  # [rows, 2]: the start and end character offsets of the probed span.
    span_field: str = "text"  # The field that `spans` refers to.
    sentence_indices: np.ndarray | None = None  # [rows]: if each row is a word, its sentence's index in the source.
    word_spacing: str = "spaces"  # "surface" if the sentences have the spacing that their source records.
    conversations: np.ndarray | None = None  # [rows] of `Conversation`. The only field then holds their transcripts.
    references: np.ndarray | None = None  # [rows]: the answers that each response is graded against, as they were read.
    responses: np.ndarray | None = None  # [rows] of `Response`, whose tokens follow those of the prompt.

    def __len__(self) -> int:
        return len(self.fields)

    @property
    def by_word(self) -> bool:
        """Whether each row is one word of a sentence."""
        return self.sentence_indices is not None

    @property
    def is_ungraded(self) -> bool:
        """Whether the labels are placeholders, because they depend on responses that are not generated yet."""
        return self.references is not None and self.responses is None

    @property
    def kind(self) -> str:
        return "words" if self.by_word else "texts" if self.conversations is None else "conversations"

    def select_rows(self, indices: np.ndarray) -> Self:
        arrays = {name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, fields=self.fields.iloc[indices], **arrays)

    def with_references(self, cells: pd.Series) -> Self:
        """Return a copy whose responses will be graded against `cells`, which has one value per row."""
        return replace(self, references=np.fromiter(cells, object, len(cells)))

    def with_noise(self, noise: NoiseConfig, seed: int) -> Self:
        """Return a copy with noise strings. All spans of a text get the same string, so they still share a prompt."""
        if not noise.fraction:
            return self
        noise_ids = np.arange(len(self)) if self.spans is None else factorize_sorted(join_fields(self.fields))
        return replace(self, noise=np.array(draw_noise(noise, int(noise_ids.max()) + 1, seed), object)[noise_ids])

    def should_strip(self) -> bool:
        """Return the value that `dataset.strip=auto` resolves to."""
        if self.conversations is None:
            return should_strip(self.fields)
        contents = [message.content for conversation in self.conversations for message in conversation.messages]
        return should_strip(pd.DataFrame(contents))

    def strip_whitespace(self) -> Self:
        """Return a copy without leading and trailing whitespace in its texts, and shift the spans to match."""
        if self.conversations is not None:
            conversations = [conversation.strip_contents() for conversation in self.conversations]
            transcripts = [conversation.transcript for conversation in conversations]
            fields = pd.DataFrame(transcripts, self.fields.index, self.fields.columns, object)
            return replace(self, fields=fields, conversations=np.array(conversations, object))
        fields = strip_fields(self.fields)
        if self.spans is None:
            return replace(self, fields=fields)
        shifts = [text.find(stripped) for text, stripped in zip(self.fields[self.span_field], fields[self.span_field])]
        return replace(self, fields=fields, spans=(self.spans - np.array(shifts)[:, None]).clip(0))

    def get_span_texts(self) -> np.ndarray | None:
        """Return the substring that each row's span covers, or None if there are no spans."""
        if self.spans is None:
            return None
        texts = self.fields[self.span_field]
        return np.array([text[start:end] for text, (start, end) in zip(texts, self.spans.tolist())], object)

    def factorize_span_texts(self) -> tuple[np.ndarray, list[str]]:
        """Return each row's index into the distinct case-insensitive span texts, and those texts."""
        span_texts = self.get_span_texts()
        assert span_texts is not None
        indices, distinct_texts = pd.factorize(np.array([normalize_text(text) for text in span_texts], object))
        return indices, distinct_texts.tolist()

    def render_prompts(self, template: str, text_column: str) -> Sequence[Prompt | Conversation]:
        """Return one prompt per row. Conversations stay unrendered, because they need the model's chat template."""
        noise = [""] * len(self) if self.noise is None else self.noise.tolist()
        if self.conversations is None:
            return render_prompts(template, self.fields, noise, text_column)
        if not is_identity_template(template):
            raise ProbingError(
                f"A conversation cannot be inserted into the template {template[:60]!r}. Remove dataset.template and "
                "dataset.question, and move their text into a message or into model.system_prompt."
            )
        return [conversation.with_noise(prefix) for conversation, prefix in zip(self.conversations, noise)]


@contextmanager
def name_target_in_errors(name: Hashable | None) -> Iterator[None]:
    """Prefix a `ProbingError` with the `name` of the label column that caused it, unless `name` is None."""
    try:
        yield
    except ProbingError as error:
        if name is None:
            raise
        raise ProbingError(f"Target {name!r}: {error}") from None


@dataclass(frozen=True)
class SharedTarget:
    """One of several label columns that share their rows and their split."""

    name: str
    classes: tuple[Label, ...]
    has_positive: bool
    content_hash: str
    targets: np.ndarray  # [source rows], with -1 for a row that is not in the run.


@dataclass(frozen=True, kw_only=True)
class LabelledExamples(Examples):
    """Examples with targets and groups, sorted by text so that file order affects no sample, split or noise."""

    source: str
    content_hash: str  # Computed before sampling with `dataset.limit`.
    source_row_count: int
    unlabelled_count: int  # The number of source rows that were skipped because they have no label.
    classes: tuple[Label, ...]  # Empty for regression.
    has_positive: bool  # True if there are two classes and the second is known to be the positive class.
    is_stripped: bool  # True if leading and trailing whitespace was removed from the fields.

    # Each of these arrays has one element per row.
    texts: np.ndarray | None  # None if the caller passed only activations.
    source_indices: np.ndarray  # Zero-based indices into the source.
    paper_order: np.ndarray  # The sort key for `split=paper`: by class, then by source index.
    targets: np.ndarray
    group_names: np.ndarray | None  # The normalized names of the user's groups, if any.
    user_groups: np.ndarray  # Group IDs before the groups of duplicates are merged.
    groups: np.ndarray
    duplicate_ids: np.ndarray  # Equal for rows with the same text and the same span.
    is_test: np.ndarray | None  # The user's predefined split, if any.

    # The number of words in each word-level class that was dropped as too rare.
    rare_class_counts: dict[Label, int] = field(default_factory=dict)

    metadata: tuple[MetadataColumn, ...] = ()  # The columns of `dataset.covariates` and `dataset.subgroups`.
    shared_targets: tuple[SharedTarget, ...] = ()  # The columns of `dataset.shared_labels`.
    target_index: int = 0  # The element of `shared_targets` that `targets` and `classes` describe.

    def get_metadata(self, setting: str) -> list[MetadataColumn]:
        """Return the columns of `setting`, which is "covariates" or "subgroups"."""
        return [column for column in self.metadata if column.setting == setting]

    @property
    def target_name(self) -> str | None:
        """The name of the label column, if it is one of several."""
        return self.shared_targets[self.target_index].name if self.shared_targets else None

    def select_target(self, index: int) -> Self:
        """Return the same rows with the labels of `shared_targets[index]`, or `self` if there is only one target."""
        if not self.shared_targets:
            return self
        target = self.shared_targets[index]
        rows = replace(
            self,
            target_index=index,
            content_hash=target.content_hash,
            classes=target.classes,
            has_positive=target.has_positive,
            targets=target.targets[self.source_indices],
        )
        if not (rows.by_word and rows.classes):
            return rows
        # The words of a rare class are dropped for all targets, which leaves that class without rows.
        is_empty = np.bincount(rows.targets, minlength=len(rows.classes)) == 0
        counts = {
            rows.classes[class_index]: int((target.targets == class_index).sum())
            for class_index in np.flatnonzero(is_empty)
        }
        return replace(rows.drop_classes(is_empty), rare_class_counts=counts)

    def list_targets(self) -> list[Self]:
        """Return the rows with the labels of each target that shares the split."""
        return [self.select_target(index) for index in range(len(self.shared_targets))] or [self]

    def drop_classes(self, is_dropped: np.ndarray) -> Self:
        """Return a copy without the classes in the mask `is_dropped` [classes], and renumber the targets."""
        row_counts = np.bincount(self.targets, minlength=len(self.classes))
        dropped_counts = {self.classes[index]: int(row_counts[index]) for index in np.flatnonzero(is_dropped)}
        remaining = self.select_rows(np.flatnonzero(~is_dropped[self.targets]))
        return replace(
            remaining,
            classes=tuple(label for label in self.classes if label not in dropped_counts),
            targets=(np.cumsum(~is_dropped) - 1)[remaining.targets],
            rare_class_counts={**self.rare_class_counts, **dropped_counts},
        )

    def explain_merged_groups(self) -> str:
        """Return an error message suffix if duplicates merged most of the groups or most of the rows, or else ""."""
        user_sizes = np.unique(self.user_groups, return_counts=True)[1]
        merged_sizes = np.unique(self.groups, return_counts=True)[1]
        has_dominant_group = 2 * merged_sizes.max() > len(self) and merged_sizes.max() != user_sizes.max()
        if 2 * len(merged_sizes) > len(user_sizes) and not has_dominant_group:
            return ""
        unit = "rows" if len(user_sizes) == len(self) else "groups"
        return (
            " Duplicate texts (ignoring case, punctuation and tokens beyond max_tokens) must share a group, which "
            f"merges {len(user_sizes):,} {unit} into {len(merged_sizes):,}. Remove the duplicates."
        )

    @property
    def strata(self) -> np.ndarray:
        """Each row's strata for splitting, [targets, rows]: its class, or the quintile of its regression target."""
        columns = [target.targets[self.source_indices] for target in self.shared_targets] or [self.targets]
        if self.classes:
            return np.stack(columns)
        return np.stack([np.searchsorted(np.quantile(column, [0.2, 0.4, 0.6, 0.8]), column) for column in columns])
