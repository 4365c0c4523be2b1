"""The reader for CoNLL-U, the Universal Dependencies format, which has one token per line."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from conllu import Token, TokenList
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_comment_line, parse_dict_value, parse_id_value, parse_line

from probing.config.schema import DatasetConfig
from probing.data.io.files import DataFile
from probing.data.io.tables import MissingColumnError, Record
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.words import SurfaceSentence, derive_document_id
from probing.runtime.errors import ProbingError

_DEFAULT_COLUMNS = {DatasetConfig.text: "form", DatasetConfig.label: "upos"}
_NEW_DOCUMENT_KEY = re.compile(r"newdoc([ _]id)?")
# Every field except ID stays a string, because a whole field such as FEATS can be a label.
_FIELD_PARSERS = {
    **dict.fromkeys(DEFAULT_FIELDS, lambda fields, index: fields[index].strip()),
    "id": lambda fields, index: parse_id_value(fields[index].strip()),
}


def read_conllu(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield one record per sentence. A token field is a list with one value per word, and a comment is a string."""
    empty_columns, available_columns = set(columns), dict.fromkeys(DEFAULT_FIELDS)
    document_id = None
    for line_number, sentence in _iter_sentences(file):
        forms = [word["form"] for word in _get_words(sentence)]
        declared_ids = [value for key, value in sentence.metadata.items() if _NEW_DOCUMENT_KEY.fullmatch(key)]
        if declared_ids or document_id is None:
            document_id = next(filter(None, declared_ids), None) or derive_document_id(forms)
        sentence.metadata["document"] = document_id
        if dataset.word_spacing == "surface":
            forms = _build_surface_sentence(f"{file}, row {line_number}", sentence)
        values = [
            forms if _resolve_column(column) == "form" else _get_column_value(sentence, column) for column in columns
        ]
        if empty_columns:
            empty_columns -= {column for column, value in zip(columns, values) if value and any(value)}
            features = [name for word in _get_words(sentence) for name in parse_dict_value(word["feats"]) or {}]
            available_columns |= dict.fromkeys([*sentence.metadata, *(f"feats.{name}" for name in features)])
        yield line_number, values
    if empty_columns and document_id:
        column = min(empty_columns, key=columns.index)
        column = _DEFAULT_COLUMNS.get(column, column)
        raise MissingColumnError(str(file), column, [name for name in available_columns if name != column])


def _iter_sentences(file: DataFile) -> Iterator[tuple[int, TokenList]]:
    """Yield each sentence, including its multiword tokens and empty nodes, with the number of its first line.

    Lines are parsed individually because `conllu.parse_incr` reports no line numbers, and merges two sentences if the
    blank line between them is missing. Here a comment or token ID 1 also starts a new sentence.
    """
    sentence, first_line_number, word_count = TokenList(), 0, 0
    for line_number, line in enumerate(map(str.strip, file.iter_lines()), 1):
        token = _parse_token(file, line_number, line) if line and not line.startswith("#") else None
        if word_count and (token is None or _is_first_token(token)):
            yield first_line_number, sentence
            sentence, first_line_number, word_count = TokenList(), 0, 0
        if not line:
            continue
        first_line_number = first_line_number or line_number
        if token is None:
            sentence.metadata.update((normalize_text(key), value) for key, value in parse_comment_line(line))
            continue
        sentence.append(token)
        if _is_word(token):
            word_count += 1
            if token["id"] != word_count:
                raise ProbingError(
                    f"{file}, line {line_number}: expected token ID {word_count} in column ID, got "
                    f"{line.split()[0]!r}. Number the words of each sentence consecutively from 1."
                )
    if word_count:
        yield first_line_number, sentence


def _parse_token(file: DataFile, line_number: int, line: str) -> Token:
    field_count = line.count("\t") + 1
    if field_count != len(DEFAULT_FIELDS):
        raise ProbingError(
            f"{file}, line {line_number}: expected {len(DEFAULT_FIELDS)} tab-separated fields, got {field_count}. "
            "Separate the fields with tabs, and write _ for an empty field."
        )
    try:
        return parse_line(line, DEFAULT_FIELDS, _FIELD_PARSERS)
    except ParseException as error:
        raise ProbingError(f"{file}, line {line_number}: {error} Use an ID such as 2, 2-3 or 2.1.") from error


def _is_word(token: Token) -> bool:
    """Return False for a multiword token (ID 2-3) or an empty node (ID 2.1), whose ID is parsed to a tuple."""
    return not isinstance(token["id"], tuple)


def _is_first_token(token: Token) -> bool:
    return token["id"] == 1 if _is_word(token) else token["id"][:2] == (1, "-")


def _get_words(sentence: TokenList) -> list[Token]:
    return list(filter(_is_word, sentence))


def _build_surface_sentence(origin: str, sentence: TokenList) -> SurfaceSentence:
    """Return the words of `sentence` with its surface text and their character offsets in that text.

    The words of a multiword token have their own characters if they concatenate to it (do + n't). Otherwise, each of
    them spans the whole token (de + le in du).
    """
    forms = [word["form"] for word in _get_words(sentence)]
    tokens, forms_by_token, word_count = list[Token](), list[list[str]](), 0
    for token in sentence:
        first_id, separator, last_id = (token["id"], "", token["id"]) if _is_word(token) else token["id"]
        if separator == "-" and (first_id != word_count + 1 or last_id > len(forms) or not token["form"]):
            raise ProbingError(
                f"{origin}: the multiword token {first_id}-{last_id} must have a FORM, and be followed by the words "
                f"{first_id} to {last_id}. Correct its line."
            )
        if separator != "." and first_id > word_count:
            tokens.append(token)
            forms_by_token.append(forms[word_count:last_id])
            word_count = last_id

    text, spans, start = _get_surface_text(tokens, sentence.metadata.get("text") or ""), list[tuple[int, int]](), 0
    for token, token_forms in zip(tokens, forms_by_token):
        start = text.index(token["form"], start)
        end = start + len(token["form"])
        if "".join(token_forms).lower() == token["form"].lower() and sum(map(len, token_forms)) == end - start:
            spans += pairwise(accumulate(map(len, token_forms), initial=start))
        else:
            spans += [(start, end)] * len(token_forms)
        start = end
    return SurfaceSentence(forms, text, spans)


def _get_surface_text(tokens: list[Token], text_comment: str) -> str:
    """Return `text_comment` if it consists of `tokens` and whitespace, or else join `tokens` by their SpaceAfter."""
    remainder = text_comment
    for token in tokens:
        if not remainder.startswith(token["form"]):
            break
        remainder = remainder.removeprefix(token["form"]).lstrip()
    else:
        if not remainder:
            return text_comment
    separators = ["" if _parse_features(token["misc"]).get("spaceafter") == "No" else " " for token in tokens]
    return "".join(token["form"] + separator for token, separator in zip(tokens, separators)).rstrip()


def _resolve_column(column: str) -> str:
    return normalize_text(_DEFAULT_COLUMNS.get(column, column))


def _get_column_value(sentence: TokenList, column: str) -> list[str | None] | str | None:
    """Return each word's value of a field or feature (None if it is unset), or else the comment named `column`."""
    field, _, feature = _resolve_column(column).partition(".")
    if field not in DEFAULT_FIELDS:
        return sentence.metadata.get(normalize_text(column))
    values = [str(word[field]) for word in _get_words(sentence)]
    if feature:
        return [_parse_features(value).get(feature) for value in values]
    return [None if value == "_" else value for value in values]


def _parse_features(field_value: str) -> dict[str, str | None]:
    return {normalize_text(name): value for name, value in (parse_dict_value(field_value) or {}).items()}
