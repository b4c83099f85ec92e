"""Reads a text file as people save it, or says why it is not one."""

import codecs
import os
import re
from pathlib import Path

from icl_companion.errors import InputError

MAX_BYTES = 10_000_000
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_SIGNATURES = {
    b"PK\x03\x04": "a workbook, a Word document or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF file",
    b"PAR1\x15": "a Parquet file",
    b"{\\rtf": "rich text (RTF)",
}
# Western text has accents here and there. Other alphabets fill whole words with such bytes.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|(?:[\x81-\x83\xb0-\xf7][\x80-\xff]){3}")
_REMEDY = "Save the file as UTF-8 text."


def read_text(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> str:
    """A file's text, from UTF-8, UTF-16, UTF-32 or Windows-1252, with plain newlines.

    Nothing is replaced or cut: what cannot be decoded raises `InputError`, with its line.
    """
    data = _read_bytes(path, max_bytes)
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text. {_REMEDY}")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding)
        raise _refusal(path, before, f"this is not valid {encoding}") from None
    if "\0" in text:
        raise _refusal(path, text.partition("\0")[0], "a zero byte, which text does not have")
    if encoding == "Windows-1252" and (found := _NOT_WESTERN.search(data)):
        raise _refusal(path, text[: found.start()], "this is neither UTF-8 nor Windows-1252")
    # Joined files carry a byte-order mark each, and old Windows tools end a file with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", plain_newlines(text)).removesuffix("\x1a")


def plain_newlines(text: str) -> str:
    """Windows and old Mac line ends as newlines. CR CR LF is Python's `csv` on Windows."""
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)
    try:
        if file.is_dir():
            raise InputError(f"{path} is a folder, not a file.")
        with file.open("rb") as stream:
            data = stream.read(max_bytes + 1)
    except FileNotFoundError:
        where = "" if file.is_absolute() else f" in {Path.cwd()}"
        raise InputError(f"There is no file {path}{where}.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside each ASCII character.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 8 and min(even, odd) < max(even, odd) / 8:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    # One damaged byte must not turn every accent of a UTF-8 file into two wrong letters.
    readable = data.decode("utf-8", errors="ignore")
    damaged = len(data) - len(readable.encode())
    sound = len(readable) - len(readable.encode("ascii", errors="ignore"))
    return "Windows-1252" if damaged > 20 * sound else "UTF-8"


def _refusal(path: str | os.PathLike[str], before: str, cause: str) -> InputError:
    line = plain_newlines(before).count("\n") + 1
    return InputError(f"{path}, line {line}: {cause}. {_REMEDY}")
