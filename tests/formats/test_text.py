import bz2
import gzip
import lzma

import pytest

from shardwise.common.errors import InputError, ShardwiseWarning
from shardwise.formats.text import read_text

NAMES = ["é", "Größe", "€uro", "用户", "“x”", "plain", "1\x032\x033", "\x1b[32mINFO\x1b[0m"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_opens_right_however_short_or_late_its_letters_are(tmp_path, encoding):
    for name in NAMES:
        for text in (f"{name},b\n", f"rows,name\n1,{name}", "a,1\n" * 60_000 + name):
            (tmp_path / "f").write_bytes(text.replace("\n", "\r\n").encode(encoding))
            assert read_text(tmp_path / "f", 10**7) == text


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "café"), ("gbk", "商品类别"), ("cp1251", "пользователь"), ("cp932", "ユーザー")],
)
def test_another_encoding_is_detected_and_named(tmp_path, encoding, name):
    text = f"name,rows,dim\n{name},1000,16\n"
    (tmp_path / "f").write_bytes(text.encode(encoding))
    with pytest.warns(ShardwiseWarning, match="is not UTF-8, and is read as"):
        assert read_text(tmp_path / "f", 1000) == text


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_file_is_read_within_the_limit_on_its_contents(tmp_path, compress):
    (tmp_path / "f").write_bytes(packed := compress(b"a,1\n" * 1000))
    assert read_text(tmp_path / "f", 4000) == "a,1\n" * 1000
    with pytest.raises(InputError, match="larger than"):
        read_text(tmp_path / "f", 3999)
    (tmp_path / "f").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_text(tmp_path / "f", 4000)


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "f").write_bytes(b"PK\x03\x04" + bytes(range(256)) + bytes(99))
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "f", 1000)
