"""Archive member names, compression methods and Git LFS pointers."""

import io
import tarfile
import zipfile

import pytest

import files
from glyphscope import InputError, load


def write_zip(path, contents):
    """Write `contents` with raw byte names and no UTF-8 flag, as Windows does."""
    placeholders = {name: str(index).rjust(len(name), "@") for index, name in enumerate(contents)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in contents.items():
            archive.writestr(placeholders[name], data)
    archive_bytes = path.read_bytes()
    for name, placeholder in placeholders.items():
        archive_bytes = archive_bytes.replace(placeholder.encode(), name)
    path.write_bytes(archive_bytes)


def write_tar(path, contents):
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as archive:
        for name, data in contents.items():
            member = tarfile.TarInfo(name.decode("latin-1"))
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(("name", "write_archive"), [("a.zip", write_zip), ("a.tar", write_tar)])
def test_member_names_are_decoded_with_the_encoding_setting(
    tmp_path, small_dataset, name, write_archive
):
    path = tmp_path / name
    png = files.encode_image(small_dataset[0][0])
    write_archive(path, {f"{character}/1.png".encode("gbk"): png for character in "一二"})
    with pytest.raises(InputError, match="`encoding`"):
        load(path)
    assert sorted(load(path, encoding="gbk").labels) == sorted("一二")
    write_archive(
        path, {b"a/1.png": png, b"b/1.png": png, "Größen.txt".encode("cp437"): b"gro\xe1"}
    )
    assert load(path).labels.tolist() == ["a", "b"]


def test_unsupported_compression_error_names_the_method(tmp_path, small_dataset):
    write_zip(path := tmp_path / "a.zip", {b"a/1.png": files.encode_image(small_dataset[0][0])})
    archive_bytes = bytearray(path.read_bytes())
    archive_bytes[archive_bytes.index(b"PK\1\2") + 10] = (
        9  # the central directory's method field; 9 is deflate64
    )
    path.write_bytes(archive_bytes)
    with pytest.raises(InputError, match="deflate64"):
        load(path)


def test_git_lfs_pointer_is_rejected(tmp_path):
    (tmp_path / "a.npz").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(InputError, match="git lfs pull"):
        load(tmp_path / "a.npz")
