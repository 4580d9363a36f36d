"""Bytes become text in one way."""

import pytest

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import read_text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["12 µs\n", "Größe"])
def test_another_encoding_is_refused_with_the_remedy(tmp_path, encoding, text):
    (tmp_path / "file").write_text(text, encoding)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_is_also_valid_utf_8_is_not_misread(tmp_path, encoding):
    (tmp_path / "file").write_text("12\n34\n", encoding)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_text(tmp_path / "file")
