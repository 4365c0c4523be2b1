"""Access to the bytes and lines of a data file, with transparent decompression."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO
from zipfile import ZipFile

import numpy as np
import pyarrow
from fsspec.compression import compr
from fsspec.utils import infer_compression

from probing.runtime.errors import ProbingError

_BLOCK_SIZE = 2**20
# A line also contains unused columns, so this limit in characters is far above the limit for one text.
_MAX_LINE_LENGTH = 2**26


@dataclass(frozen=True)
class DataFile:
    """A local file, which may be compressed, and its text encoding."""

    path: Path
    encoding: str
    reads_all_columns: bool = False  # If False, a columnar reader may skip the cells of unrequested columns.

    def __str__(self) -> str:
        return str(self.path)

    @property
    def extension(self) -> str:
        """Return the extension of the content: "csv" for rows.csv.gz, or for a ZIP archive that contains rows.csv."""
        is_archive = self.path.suffix.lower() == ".zip"
        name = PurePath(_get_only_zip_member(self.path)) if is_archive else strip_compression_suffix(self.path)
        return name.suffix.lower().lstrip(".")

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content as a binary stream."""
        compression = _get_compression(self.path)
        # `fsspec.open` is not used, because it would interpret "[", "*" and "::" in the path.
        with self.path.open("rb") as raw_stream:
            if compression == "zip":
                stream = compr["zip"](raw_stream, filename=_get_only_zip_member(self.path))
            elif compression == "zstd":
                stream = pyarrow.input_stream(raw_stream, compression="zstd")
            else:
                stream = compr[compression](raw_stream, mode="rb")
            with stream:
                yield stream

    def open_seekable(self) -> IO[bytes]:
        """Open the content for random access. A compressed file is decompressed into memory."""
        if _get_compression(self.path) is None:
            return self.path.open("rb")
        with self.open_binary() as stream:
            return io.BytesIO(stream.read())

    def iter_lines(self) -> Iterator[str]:
        """Yield the decoded lines with universal newlines, removing any byte order mark."""
        with self._open_text() as text:
            for line_number, line in enumerate(iter(partial(text.readline, _MAX_LINE_LENGTH), ""), 1):
                if len(line) == _MAX_LINE_LENGTH:
                    raise ProbingError(
                        f"{self}, row {line_number}: the line exceeds {_MAX_LINE_LENGTH:,} characters. Shorten it."
                    )
                yield line.removeprefix("\ufeff")

    def read_text(self) -> str:
        with self._open_text() as text:
            return text.read().removeprefix("\ufeff")

    def iter_unquoted_characters(self, characters: bytes, backslash_escapes: bool) -> Iterator[bytes]:
        """Yield, for each block of the file, the occurrences of `characters` that are outside double quotes.

        This counts the rows of a text file many times faster than parsing it, and in constant memory. Each block is
        decoded and then scanned as UTF-8, in which an ASCII byte is never part of another character.
        """
        ignored_characters = bytes(set(range(256)) - set(characters + b'"'))
        in_quotes = False
        with self._open_text() as text:
            while block := text.read(_BLOCK_SIZE).encode():
                while block.endswith(b"\\") and (escaped := text.read(1)):
                    block += escaped.encode()
                if backslash_escapes and b"\\" in block:
                    block = _remove_escapes(block)
                segments = block.translate(None, ignored_characters).replace(b'""', b"").split(b'"')
                yield b"".join(segments[in_quotes::2])
                in_quotes ^= len(segments) % 2 == 0

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        try:
            with self.open_binary() as stream:
                yield io.TextIOWrapper(stream, self.encoding)
        except UnicodeError as error:
            raise ProbingError(
                f"{self}{self._format_undecodable_row()}: the content is not valid {self.encoding}. Save the file as "
                "UTF-8, or set its encoding, as in dataset.encoding=cp1252 or dataset.encoding=utf-16."
            ) from error

    def _format_undecodable_row(self) -> str:
        with self.open_binary() as stream:
            lines = enumerate(io.TextIOWrapper(stream, self.encoding, errors="replace"), 1)
            return next(
                (f", row {line_number}" for line_number, line in lines if "\N{REPLACEMENT CHARACTER}" in line), ""
            )


def _remove_escapes(block: bytes) -> bytes:
    """Replace or delete backslash-escaped characters, so that an escaped quote does not end a string."""
    codes = np.frombuffer(block, np.uint8).copy()
    backslash_indices = np.flatnonzero(codes[:-1] == ord("\\"))
    if (np.diff(backslash_indices) == 1).any():  # An escaped backslash does not escape the next character.
        return block.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes[backslash_indices + 1] = ord(" ")
    return codes.tobytes()


def _get_only_zip_member(path: Path) -> str:
    with ZipFile(path) as archive:
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = [name for name in names if not PurePath(name).name.startswith(".")]  # macOS adds hidden files.
    if len(names) != 1:
        raise ProbingError(
            f"{path} contains {len(names)} files {names[:5]}, but must contain exactly one. Extract the archive, and "
            "set dataset.path to the extracted files."
        )
    return names[0]


def _get_compression(path: PurePath) -> str | None:
    """Return the name of the codec for the suffix of `path`, or None if the file is not compressed.

    Zstandard is handled by PyArrow, because fsspec supports it only with an extra package before Python 3.14.
    """
    return "zstd" if path.suffix.lower() == ".zst" else infer_compression(path.name)


def strip_compression_suffix(path: PurePath) -> PurePath:
    return path.with_suffix("") if _get_compression(path) else path
