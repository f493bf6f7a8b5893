"""Parse and normalise file names, array names, image ids, labels and label settings."""

import os
import re
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, NamedTuple
from unicodedata import decomposition, normalize

from glyphscope.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


ANNOTATION_FILE_SUFFIXES = ".json", ".txt", ".csv", ".tsv", ".yaml", ".yml"
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".dib", ".tif", ".tiff"),
    *(".pgm", ".pbm", ".ppm", ".pnm", ".gif", ".webp"),
)
FONT_SUFFIXES = (".ttf", ".otf", ".ttc", ".pfb")
# Hugging Face's split keywords, and MNIST's `t10k`.
SPLITS_BY_KEYWORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "t10k"], "test"),
}
_SPLIT_ORDER = {"train": 0, "": 1, "validation": 2, "test": 3}

# In each list, earlier names take precedence when a table has several.
LABEL_NAMES = ["label", "labels", "class", "target", "targets", "y", "digit", "letter"]
LABEL_NAMES += ["character", "char", "category"]
GROUP_NAMES = ["group", "groups", "writer", "writers", "writer_id", "author", "font"]
GROUP_NAMES += ["user_id", "author_id", "subject", "person", "writer_name"]
ID_NAMES = ["path", "file", "filename", "file_name", "filepath", "file_path", "fname"]
ID_NAMES += ["image_path", "img_path", "image_name", "image", "img", "id", "image_id", "name"]

_ROLES_BY_TOKEN = {
    **dict.fromkeys(["image", "images", "img", "imgs", "x", "data", "fea", "idx3"], "images"),
    **dict.fromkeys(["label", "labels", "y", "target", "targets", "gnd", "idx1", "idx2"], "labels"),
    **dict.fromkeys(["pixels", "features"], "images"),
    **dict.fromkeys(["lbl", "lbls"], "labels"),
    **dict.fromkeys(["group", "groups", "writer", "writers"], "groups"),
}
_FORMAT_TOKENS = {"idx", "ubyte", "int", "gz", "xz", "bz2", "npy", "npz", "mat", "txt", "mapping"}
_FORMAT_TOKENS |= {"csv", "tsv", "dat", "h5", "hdf5", "hdf", "parquet", "arff"}

# Words that may be concatenated with a split keyword, as in `trainset` and `ytest`.
_AFFIX_PATTERN = "|".join(
    [*_ROLES_BY_TOKEN, "set", "sets", "dataset", "split", "samples", "csv", "mnist"]
)
_SPLIT_TOKEN_PATTERN = re.compile(
    rf"(?:{_AFFIX_PATTERN})?({'|'.join(SPLITS_BY_KEYWORD)})(?:{_AFFIX_PATTERN})?"
)

_SAVE_ARRAYS_HINT = "save the images and labels with numpy.savez(path, images=..., labels=...)"
_SAVE_FILES_HINT = "save the images as PNG files, in a directory for each class"
_EXTRACT_HINT = "extract it and give the directory"
# Suffixes, the format's name and the remedy. Data formats come first, as an archive or a model's
# weights may only accompany them.
_UNSUPPORTED_FORMATS = [
    (
        (".arrow", ".feather", ".ipc"),
        "Arrow files",
        "convert it to Parquet, as with Hugging Face's load_from_disk(path).to_parquet(file)",
    ),
    ((".gnt", ".pot", ".dgrl"), "CASIA's .gnt, .pot and .dgrl files", _SAVE_FILES_HINT),
    ((".mdb", ".lmdb"), "LMDB databases", _SAVE_FILES_HINT),
    ((".tfrecord", ".tfrecords"), "TFRecord files", _SAVE_ARRAYS_HINT),
    ((".7z", ".rar", ".zst"), "7z, RAR and Zstandard archives", _EXTRACT_HINT),
    ((".pt", ".pth"), "PyTorch files, whose pickles can run code,", _SAVE_ARRAYS_HINT),
    ((".pkl", ".pickle", ".joblib"), "pickles, which can run code,", _SAVE_ARRAYS_HINT),
    ((".safetensors",), "safetensors files", _SAVE_ARRAYS_HINT),
    ((".pdf", ".svg", ".heic", ".avif"), "PDF, SVG, HEIC and AVIF files", _SAVE_FILES_HINT),
    ((".zip", ".tar", ".tgz"), "archives within a directory or an archive", _EXTRACT_HINT),
]


def make_natural_sort_key(text: str) -> tuple[str, str]:
    """Return a sort key that orders digit runs by value, so that `2` precedes `10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), text), text


def _split_camel_case(name: str) -> str:
    """Return `name` in lowercase, with a space at each camelCase boundary."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _tokenise_name(name: str) -> list[str]:
    # Remove NumPy's default keys, and sizes as in `Images 3360x1024`.
    stripped_name = re.sub(r"arr_\d+$|\d+(x\d+)+", "", _split_camel_case(name))
    return re.findall(r"[^\W_]+", re.sub(r"(train|test)(ing)?", r" \1 ", stripped_name))


def _find_splits(name: str) -> list[str]:
    tokens = re.findall(r"t10k|[^\W\d_]+", _split_camel_case(name))
    return [
        SPLITS_BY_KEYWORD[match[1]]
        for token in tokens
        if (match := _SPLIT_TOKEN_PATTERN.fullmatch(token))
    ]


def parse_split_name(name: str) -> str:
    """Return the only split that `name` contains, as `Train Images` does; otherwise ""."""
    splits = set(_find_splits(name))
    return splits.pop() if len(splits) == 1 else ""


def infer_split(name: str) -> str:
    """Return the split in the file or array `name`, or else in its innermost matching directory."""
    *directories, base_name = re.split("[/:]", name)
    if re.search(r"\.t(\.(gz|bz2|xz))?$", base_name):  # LIBSVM's name for a test file
        return "test"
    splits = [*filter(None, map(parse_split_name, directories)), *_find_splits(base_name)]
    return splits[-1] if splits else ""


def get_shard_pattern(name: str) -> str:
    """Return `name` without split keywords and digits: equal for the shards of one split."""
    keywords = "|".join(sorted(SPLITS_BY_KEYWORD, key=len, reverse=True))
    return re.sub(rf"(?i){keywords}|[0-9]+", "", name)


def make_input_sort_key(name: str, split: str) -> tuple[int, tuple[str, str]]:
    """Return the sort key of a file in the input order: by `split`, then naturally by `name`."""
    return _SPLIT_ORDER[split], make_natural_sort_key(name.replace("/", "\0"))


def infer_role(name: str) -> str | None:
    """Return the role in an array's `name`: "images", "labels", "groups" or None."""
    roles = [_ROLES_BY_TOKEN[token] for token in _tokenise_name(name) if token in _ROLES_BY_TOKEN]
    return next((role for role in ("groups", "labels", "images") if role in roles), None)


def make_pairing_key(name: str) -> frozenset[str]:
    """Return the tokens of `name` other than role and format: equal for images and their labels."""
    return frozenset(
        token
        for token in _tokenise_name(name)
        if token not in _ROLES_BY_TOKEN and token not in _FORMAT_TOKENS
    )


def strip_compression_suffix(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", name)


def infer_format(name: str) -> str | None:
    """Return the data format that the file `name` indicates, or None."""
    name = name.lower().rpartition("/")[2]
    if name.endswith(IMAGE_SUFFIXES):
        return "image"
    if name.endswith(FONT_SUFFIXES):
        return "font"
    name = strip_compression_suffix(name)
    for file_format, pattern in (
        ("arrays", r"[-._]idx\d?([-._](ubyte|int))?$|[-._]ubyte$|\.(npy|npz|mat|h5|hdf5?)$"),
        ("arff", r"\.arff$"),
        ("parquet", r"\.(parquet|pq)$"),
        ("delimited", r"\.(csv|tsv)$"),
        ("libsvm", r"\.(libsvm|svm|svmlight|scale|t)$|^usps$"),
    ):
        if re.search(pattern, name):
            return file_format
    return None


def is_file_id(image_id: str) -> bool:
    """Return True if `image_id` is a file path, and False if it has the form `FILE:INDEX`."""
    return not re.search(r":[0-9]+$", image_id)


@cache
def _infer_innermost_split(directory: str) -> str:
    return next(filter(None, map(parse_split_name, reversed(directory.split("/")))), "")


def infer_split_from_id(image_id: str) -> str:
    """Return the split named by the innermost matching directory of `image_id`, or ""."""
    return _infer_innermost_split(image_id.rpartition("/")[0])


def _get_format_suffix(name: str) -> str:
    """Return the suffix of `name`, ignoring compression and volume numbers as in `a.7z.001`."""
    path = PurePosixPath(strip_compression_suffix(name.lower()))
    path = path.with_suffix("") if path.suffix[1:].isdigit() else path
    return path.suffix.partition("-")[0]


def reject_unsupported_formats(file_names: Iterable[str]) -> None:
    """Raise InputError, with a conversion hint, if any of `file_names` has such a format."""
    examples = {_get_format_suffix(name): name for name in sorted(file_names, reverse=True)}
    for suffixes, format_name, remedy in _UNSUPPORTED_FORMATS:
        for suffix in filter(examples.__contains__, suffixes):
            raise InputError(f"{examples[suffix]}: {format_name} are not read; {remedy}")


@cache
def _is_singleton(character: str) -> bool:
    """Return True if `character` has a singleton decomposition, as the ohm sign has to omega."""
    return len(decomposition(character).split()) == 1


def compose_unicode(text: str) -> str:
    """Return `text` in NFC, except for singletons: ohm and omega may be distinct classes."""
    if text.isascii():
        return text
    runs = (("".join(run), is_singleton) for is_singleton, run in groupby(text, _is_singleton))
    return "".join(run if is_singleton else normalize("NFC", run) for run, is_singleton in runs)


def unify_unicode_forms(names: "pd.Series") -> "pd.Series":
    """Map equivalent `names` to their composed form, or to a shorter form that occurs in them."""
    distinct = sorted((name for name in names.unique() if not name.isascii()), key=len)
    canonical_forms: dict[str, str] = {}
    for name in distinct:
        canonical_forms.setdefault(compose_unicode(name), min(compose_unicode(name), name, key=len))
    replacements = {
        name: canonical_name
        for name in distinct
        if (canonical_name := canonical_forms[compose_unicode(name)]) != name
    }
    return names.map(lambda name: replacements.get(name, name)) if replacements else names


class LabelSpec(NamedTuple):
    """A parsed `labels` or `groups` setting: a path pattern, or else a file, a column or both."""

    pattern: str | None = None
    file: Path | None = None
    column: str | None = None


def parse_label_spec(value: str | os.PathLike[str] | Literal[False] | None) -> LabelSpec:
    """Parse `value`. An existing path takes precedence over a pattern or a column name."""
    if value is None or value is False:
        return LabelSpec()
    text = os.fspath(value)
    prefix, _, column = text.rpartition(":")
    full_path, file = (Path(os.path.expanduser(name)) for name in (text, prefix))
    if os.path.exists(full_path):
        return LabelSpec(file=full_path)
    if prefix and os.path.isfile(file):
        return LabelSpec(file=file, column=column or None)
    if "{" in text and "}" in text and isinstance(value, str):
        return LabelSpec(pattern=text)
    if file.suffix[1:].isalpha():
        return LabelSpec(file=file, column=column or None)
    looks_like_path = os.sep in text or full_path.suffix[1:].isalpha() or not isinstance(value, str)
    return LabelSpec(file=full_path) if looks_like_path else LabelSpec(column=text)


def list_external_roles(
    labels: LabelSpec, groups: LabelSpec, without_labels: bool = False
) -> list[str]:
    """Return the roles ("labels", "groups") that a reader need not find in the data."""
    specs = {"labels": labels, "groups": groups}
    external_roles = [role for role, spec in specs.items() if spec.file or spec.pattern]
    return ["labels", *external_roles] if without_labels else external_roles


def get_estimator_file(estimator: str) -> Path | None:
    """Return the file of an `estimator` of the form `FILE.py:CLASS`, or None for other forms."""
    file = estimator.rpartition(":")[0]
    return Path(file).expanduser() if file.endswith(".py") else None
