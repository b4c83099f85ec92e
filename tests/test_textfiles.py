import codecs
import gzip

import pytest

from icl_companion.errors import InputError
from icl_companion.textfiles import read_text

TEXT = "text\nThe café charged “€5” for crème brûlée…\nlast\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "a.txt").write_bytes(data)
        return read_text(tmp_path / "a.txt", **options)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_to_save_gives_the_same_text(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == TEXT


def test_marks_of_joined_files_and_a_final_control_z_are_dropped(read):
    assert read(2 * TEXT.encode("utf-8-sig") + b"\x1a") == 2 * TEXT


def test_an_empty_file_is_empty_text(read):
    assert read(b"") == read(codecs.BOM_UTF16_BE) == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode() + "café".encode("cp1252"), "line 4: this is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 3: this is not valid UTF-16-LE"),
        (b"one\r\ntwo \x81", "line 2: this is not valid Windows-1252"),
        (b"text\n" + "плохой".encode("cp1251"), "line 2: this is neither UTF-8 nor Windows-1252"),
        ("text\nとてもよい".encode("shift-jis"), "line 2: .*Save the file as UTF-8"),
        (b"a long first line\nthen\0", "line 2: a zero byte"),
        (b"PK\x03\x04", "is a workbook"),
        (gzip.compress(b"text"), "is a gzip archive"),
        (b"{\\rtf1 text}", "is rich text"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_the_limit_is_exact(read):
    assert read(b"12345", max_bytes=5) == "12345"
    with pytest.raises(InputError, match="limit of 5 bytes"):
        read(b"123456", max_bytes=5)


def test_a_missing_file_says_where_it_was_sought(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"no file a.csv in .*{tmp_path.name}"):
        read_text("a.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
