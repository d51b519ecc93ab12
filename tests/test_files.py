from pathlib import Path

import pytest

from rorqual.core.errors import StartupError
from rorqual.util.files import read_text

TEXT = 'model = "Tromsø 🐋"\nport = 1\n'


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "file").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(path) == TEXT


def test_another_encoding_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "file").write_bytes("port = 1\n# Tromsø\n".encode("latin-1"))
    with pytest.raises(StartupError, match="the sheet: line 2 is not UTF-8"):
        read_text(path, "the sheet")


def test_a_path_may_begin_at_home_as_a_configuration_file_has_no_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "chat.jinja").write_text("Hi")
    assert read_text(Path("~/chat.jinja")) == "Hi"
    with pytest.raises(StartupError, match="cannot read ~nobody-here/chat"):
        read_text(Path("~nobody-here/chat.jinja"))
