import codecs
import os
import resource
from pathlib import Path

import pytest

from warploom.errors import ArgumentError
from warploom.files import encode_like, read_text, write_whole


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_common_encodings_read_alike(tmp_path: Path, encoding: str, newline: str) -> None:
    path = tmp_path / "my größe.txt"
    path.write_bytes(f"größe{newline}é{newline}".encode(encoding))
    assert read_text(path) == "größe\né\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x" * 17, "larger than the limit of 16 bytes"),
        (b"\x7fELF\x02\x01\x00\x00", "binary data"),
        (codecs.BOM_UTF16_LE + b"a\x00b", "not valid utf-16"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path: Path, data: bytes, message: str) -> None:
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ArgumentError, match=message):
        read_text(tmp_path / "file", limit=16)


def test_an_unreadable_path_is_named(tmp_path: Path) -> None:
    with pytest.raises(ArgumentError, match=r"cannot read .*absent: no such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(ArgumentError, match="is a directory"):
        read_text(tmp_path)


def test_writing_makes_directories_and_leaves_only_the_file(tmp_path: Path) -> None:
    path = tmp_path / "new dir" / "file"
    write_whole(path, b"old")
    write_whole(path, "größe")
    assert path.read_bytes() == "größe".encode()
    assert list(path.parent.iterdir()) == [path]


def test_writing_follows_a_link(tmp_path: Path) -> None:
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_whole(tmp_path / "link", b"data")
    assert (tmp_path / "real").read_bytes() == b"data"


def test_a_failed_write_leaves_the_old_file(tmp_path: Path) -> None:
    write_whole(tmp_path / "file", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ArgumentError, match=r"cannot write .*file: file too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
        try:
            write_whole(tmp_path / "file", b"half and more")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_private_file_stays_private(tmp_path: Path) -> None:
    (tmp_path / "file").touch(0o600)
    write_whole(tmp_path / "file", b"new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_and_not_replaced(tmp_path: Path) -> None:
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"through")
        assert (reader.read(), pipe.is_fifo()) == (b"through", True)


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "n" * 300])
def test_a_name_that_no_file_can_have_is_refused(tmp_path: Path, name: str) -> None:
    with pytest.raises(ArgumentError, match="cannot write"):
        write_whole(tmp_path / name, b"")


def test_windows_punctuation_is_not_read_as_control_codes(tmp_path: Path) -> None:
    (tmp_path / "file").write_bytes("“5 €”…".encode("cp1252"))
    assert read_text(tmp_path / "file") == "“5 €”…"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_text_is_encoded_like_a_file_with_mixed_line_ends(encoding: str) -> None:
    assert encode_like("é\n", "größe\r\nb\n".encode(encoding)) == "é\r\n".encode(encoding)


def test_a_file_in_place_of_a_directory_is_named(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(ArgumentError, match="file is not a directory"):
        write_whole(tmp_path / "file" / "inner", b"")
