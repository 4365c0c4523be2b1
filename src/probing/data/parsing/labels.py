"""Conversion of label strings, in their various surface forms, to classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from probing.config.schema import DatasetConfig
from probing.data.parsing.cells import format_first_origin, normalize_keyword
from probing.data.parsing.numbers import is_date, parse_number
from probing.runtime.errors import ProbingError

Label = bool | int | float | str

MAX_CLASSES = 1000
IGNORE_INDEX = "-100"  # PyTorch's cross-entropy and Hugging Face token classification skip this label.
_BOOLEAN_KEYS = dict.fromkeys(("1", "true", "yes"), "1") | dict.fromkeys(("0", "false", "no"), "0")
_POSITIVE_KEYS = {"1", "true", "t", "yes", "y", "pos", "positive"}
_NEGATIVE_KEYS = {"0", "false", "no", "not", "none", "neg", "negative"}
_CONVENTIONAL_NEGATIVE_KEYS = {"0", "-1", "false", "f", "no", "n", "neg", "negative"}
_LEADING_NEGATION = re.compile(r"(not|non|no)[ _-]")
_NEGATING_PREFIXES = ("not", "non", "no", "un", "in", "im", "il", "ir", "dis", "anti", "a")
MISSING_MARKERS = {
    *("na", "n/a", "n.a", "nan", "nat", "null", "<na>", "\\n"),
    *("#n/a", "#value!", "#ref!", "#div/0!", "#name?"),
}
# These mark a missing label only if every other label is alphanumeric. Among other symbols, they are classes.
SYMBOLIC_MISSING_MARKERS = {"-", "--", "?", "\N{EN DASH}", "\N{EM DASH}"}
_TRAILING_PERIOD = re.compile(r"(?<=[^\W\d])\.$")
_INTEGER = re.compile(r"(?P<digits>[+-]?(0|[1-9]\d*))([.,](?P<zeros>0*))?(e\+0+)?")


def normalize_label(label: object) -> str:
    """Return a key shared by equivalent surface forms, such as " Yes" and "yes", or "1", "1.0" and "1,0"."""
    text = unicodedata.normalize("NFC", normalize_keyword(str(label))).replace("\N{MINUS SIGN}", "-")
    text = _TRAILING_PERIOD.sub("", text)
    integer = _INTEGER.fullmatch(text)
    if integer and (integer["zeros"] != "000" or integer["digits"] == "0"):  # "1,000" may mean one thousand.
        return "0" if integer["digits"] == "-0" else integer["digits"].removeprefix("+")
    return text if parse_number(text) is None else text.replace(",", ".")


def _normalize_tag(tag: object) -> str:
    """Return a key for a word's label. Tag sets distinguish case, so only numbers and booleans are normalized."""
    key = normalize_label(tag)
    is_value = key in ("true", "false") or parse_number(key) is not None
    return key if is_value else unicodedata.normalize("NFC", str(tag).strip())


def match_labels(labels: Iterable[object], classes: Sequence[object], case_sensitive: bool = False) -> list[int]:
    """Return the index of each label in `classes`, or -1 if it matches none.

    An exact match takes precedence over a normalized match, so "a" and "A" can be distinct classes. With
    `case_sensitive`, "a" never matches "A", unless the classes are booleans such as "yes" and "no".
    """
    surface_forms = [str(label).strip() for label in labels]
    synonyms = _BOOLEAN_KEYS if set(map(normalize_label, classes)) <= _BOOLEAN_KEYS.keys() else {}
    get_key = _normalize_tag if case_sensitive and not synonyms else normalize_label
    class_keys = [get_key(name) for name in classes]
    index_by_name = {str(name).strip(): index for index, name in enumerate(classes)}
    index_by_key = {synonyms.get(key, key): index for index, key in reversed(list(enumerate(class_keys)))}
    index_by_form = {}
    for form in set(surface_forms):
        key = get_key(form)
        index_by_form[form] = index_by_name.get(form, index_by_key.get(synonyms.get(key, key), -1))
    return [index_by_form[form] for form in surface_forms]


def find_unlabelled(cells: pd.Series, dataset: DatasetConfig, is_regression: bool, by_word: bool) -> pd.Series:
    """Return a mask of the rows whose label is empty or, unless `dataset.classes` is set, a missing-value marker."""
    key_counts = Counter[str]()
    for form, count in cells.value_counts().items():
        key_counts[normalize_label(form)] += count
    markers = key_counts.keys() & MISSING_MARKERS
    other_keys = key_counts.keys() - markers - {""}
    if all(any(map(str.isalnum, key)) for key in other_keys - SYMBOLIC_MISSING_MARKERS):
        markers |= other_keys & SYMBOLIC_MISSING_MARKERS
    if all(key in _BOOLEAN_KEYS or parse_number(key) is not None for key in other_keys - markers - {"none"}):
        markers |= {"none"} if len(other_keys - markers) > 2 else set()
    class_keys = key_counts.keys() - markers - {"", IGNORE_INDEX}
    are_class_ids = "100" not in class_keys and all(key.isdecimal() for key in class_keys - {"-1"})
    if not is_regression and (by_word or (are_class_ids and len(class_keys) > 1)):
        markers.add(IGNORE_INDEX)
    if not is_regression and _uses_hidden_label_marker(key_counts, class_keys, dataset.format == "hub"):
        markers.add("-1")
    missing_keys = {""} if dataset.classes else {"", *markers}
    return cells.isin([form for form in cells.unique() if normalize_label(form) in missing_keys])


def _uses_hidden_label_marker(key_counts: Counter[str], keys: set[str], is_from_hub: bool) -> bool:
    """Distinguish the -1 with which Hugging Face datasets hide a label from the sentiment classes -1, 0 and 1."""
    if "-1" not in keys or not {"0", "1"} <= keys or not all(key.isdecimal() for key in keys - {"-1"}):
        return False
    return is_from_hub or len(keys) > 3 or 10 * key_counts["-1"] < min(key_counts["0"], key_counts["1"])


def find_classes(source: str, cells: pd.Series, case_sensitive: bool) -> list[str]:
    """Return the most frequent surface form of each class, in order of the classes' first occurrence."""
    surface_forms = cells.str.strip()
    form_counts = surface_forms.value_counts(sort=False)
    key_by_form = {form: normalize_label(form) for form in form_counts.index}
    if set(key_by_form.values()) <= _BOOLEAN_KEYS.keys():
        key_by_form = {form: _BOOLEAN_KEYS[key] for form, key in key_by_form.items()}
    elif case_sensitive:
        key_by_form = {form: _normalize_tag(form) for form in key_by_form}
    forms_by_key: dict[str, list[str]] = {}
    for form, key in key_by_form.items():
        forms_by_key.setdefault(key, []).append(form)
    _reject_continuous_labels(source, list(forms_by_key), len(cells))
    check_class_count(source, len(forms_by_key))
    classes = [max(sorted(forms), key=form_counts.get) for forms in forms_by_key.values()]
    _reject_numerically_equal_classes(surface_forms, classes)
    return classes


def check_class_count(source: str, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise ProbingError(f"{source} has {class_count:,} classes; the limit is {MAX_CLASSES:,}. Check dataset.label.")


def order_classes(source: str, classes: Sequence[str], positive: str | None) -> tuple[list[str], bool]:
    """Return the sorted classes, and True if there are two and the second is known to be the positive class."""
    numbers = [parse_number(normalize_label(name)) for name in classes]
    ordered = sorted(classes, key=lambda name: (normalize_label(name), name))
    if None not in numbers:
        ordered.sort(key=lambda name: Decimal(normalize_label(name)))
    if positive is not None and len(ordered) > 1:
        (index,) = match_labels([positive], ordered)
        if len(ordered) != 2 or index < 0:
            raise ProbingError(
                f"dataset.positive={positive} must be one of exactly two classes, but {source} has the classes "
                f"{ordered[:9]}. Correct or omit dataset.positive."
            )
        return [ordered[1 - index], ordered[index]], True
    if len(ordered) != 2:
        return ordered, False
    first_polarity, second_polarity = _infer_polarity(*ordered), _infer_polarity(*reversed(ordered))
    if first_polarity > second_polarity:
        ordered.reverse()
    return ordered, is_conventional_pair(*ordered)


def is_conventional_pair(negative: Label, positive: Label) -> bool:
    """Return whether a convention such as 0/1 or no/yes determines the positive class.

    A negation does not: the class to detect is `hate` beside `not hate`, but `unsafe` beside `safe`.
    """
    return normalize_label(negative) in _CONVENTIONAL_NEGATIVE_KEYS and normalize_label(positive) in _POSITIVE_KEYS


def convert_class_types(classes: Sequence[str]) -> tuple[Label, ...]:
    """Convert class names to booleans or numbers if that is lossless, so that predictions have the labels' type."""
    keys = [normalize_label(name) for name in classes]
    if len(set(keys)) < len(keys):
        return tuple(classes)
    if set(keys) == {"true", "false"}:
        return tuple(key == "true" for key in keys)
    if all(re.fullmatch(r"0|-?[1-9]\d{0,18}", key) and abs(int(key)) < 2**63 for key in keys):
        return tuple(map(int, keys))
    numbers = [parse_number(key) for key in keys]
    if all(number is not None and normalize_label(number) == key for number, key in zip(numbers, keys)):
        return tuple(int(key) if key.lstrip("-").isdecimal() else float(key) for key in keys)
    return tuple(classes)


def _infer_polarity(label: str, other_label: str) -> int:
    """Return 1 if `label` is affirmative, -1 if it is negative or negates `other_label`, and 0 otherwise."""
    key, other_key = normalize_label(label), normalize_label(other_label)
    if key in _POSITIVE_KEYS or parse_number(key) == 1:
        return 1
    letters, other_letters = (re.sub(r"[\W_]", "", text) for text in (key, other_key))
    negations = {prefix + other_letters for prefix in _NEGATING_PREFIXES}
    negations.add(other_letters.removesuffix("ful") + "less")
    is_negative = key in _NEGATIVE_KEYS or _LEADING_NEGATION.match(key) or letters in negations
    return -1 if is_negative and parse_number(other_key) is None else 0


def _reject_numerically_equal_classes(surface_forms: pd.Series, classes: list[str]) -> None:
    """Raise for ambiguous pairs: 2.1 and 2.10 may be section numbers, and 1,000 may equal 1 or 1000."""
    class_by_value: dict[Decimal, str] = {}
    for name in classes:
        if parse_number(normalize_label(name)) is None:
            continue
        earlier_name = class_by_value.setdefault(Decimal(normalize_label(name)), name)
        if earlier_name != name:
            raise ProbingError(
                f"{format_first_origin(surface_forms == name)}: the label {name!r} is ambiguous, because it may be the "
                f"same number as {earlier_name!r} ({format_first_origin(surface_forms == earlier_name)}). Write both "
                "identically, or list all classes in dataset.classes."
            )


def _reject_continuous_labels(source: str, keys: list[str], row_count: int) -> None:
    numbers = np.array([parse_number(key) for key in keys], float)
    if not np.isnan(numbers).any():
        are_integers = (numbers % 1 == 0).all()
        are_class_ids = are_integers and numbers.min() in (0, 1) and numbers.max() <= len(keys) <= row_count / 5
        is_continuous = len(keys) > (20 if are_integers else 10) and not are_class_ids
    else:
        is_continuous = len(keys) > 20 and all(map(is_date, keys[:20]))
    if is_continuous:
        raise ProbingError(
            f"{source}: the labels are {len(keys):,} distinct numbers or dates, which suggests a continuous target. "
            "Add task=regression, or list the classes in dataset.classes."
        )
