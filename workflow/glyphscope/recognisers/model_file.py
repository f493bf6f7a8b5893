"""The model file: a NumPy .npz archive of numeric arrays and a JSON header, without pickle."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from glyphscope._version import __version__
from glyphscope.errors import TORCH_INSTALL_HINT, InputError
from glyphscope.recognisers.trained_model import Components, TrainedModel
from glyphscope.utils.atomic import replace_atomic

FORMAT_VERSION = 1
_FORMAT_NAME = "glyphscope-model"
_HEADER_KEY = "glyphscope_header"
_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_ENTRY_SIZE = 128  # bytes that contain the name of an archive's first entry


def _compute_checksum(metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    hasher = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name}:{array.dtype.str}:{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def _write_model_file(path: Path, metadata: Mapping[str, Any], components: Components) -> None:
    """Write JSON-serialisable `metadata` and the arrays of `components` to `path`, atomically."""
    arrays = {
        f"{component}/{name}": array
        for component, component_arrays in components.items()
        for name, array in component_arrays.items()
    }
    metadata = json.loads(json.dumps(metadata, default=lambda value: np.asarray(value).tolist()))
    header = {
        "format": _FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "glyphscope_version": __version__,
        "checksum": _compute_checksum(metadata, arrays),
        "metadata": metadata,
    }
    # The header is the first entry, by which a truncated model is told from a foreign file.
    entries: dict[str, Any] = {_HEADER_KEY: np.array(json.dumps(header)), **arrays}
    if path.is_dir():
        raise InputError(f"{path}: expected the path of a model file; got a directory")
    with replace_atomic(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **entries)


def _read_archive(file: BinaryIO, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with np.load(file, allow_pickle=False) as archive:
        header = json.loads(archive[_HEADER_KEY].item())
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path}: has model format version {header['format_version']}, from the newer "
                f"glyphscope {header.get('glyphscope_version')}, but glyphscope {__version__} "
                f"reads up to version {FORMAT_VERSION}; upgrade glyphscope"
            )
        arrays = {name: archive[name] for name in archive.files if name != _HEADER_KEY}
    if header["checksum"] != _compute_checksum(header["metadata"], arrays):
        raise zipfile.BadZipFile("checksum mismatch")
    return header["metadata"], arrays


def _read_model_file(path: Path) -> tuple[dict[str, Any], Components]:
    """Return the metadata and components that `_write_model_file` wrote.

    Raises:
        InputError: If `path` is missing, not a model, damaged, or of a newer format version.
    """
    if not path.is_file():
        cause = "a directory" if path.is_dir() else "no such file"
        raise InputError(f"{path}: expected a model file; found {cause}")
    with path.open("rb") as file:
        head = file.read(_FIRST_ENTRY_SIZE)
        file.seek(0)
        is_model = head.startswith(_ZIP_MAGIC) and _HEADER_KEY.encode() in head
        try:
            metadata, arrays = _read_archive(file, path)
        except InputError:
            raise
        except Exception:  # zipfile and NumPy have no single exception type for corruption
            if is_model:
                raise InputError(
                    f"{path}: the model file is damaged or truncated; copy it or train it again"
                ) from None
            raise InputError(
                f"{path}: not a glyphscope model; expected a file from `glyphscope train` or "
                "`GlyphClassifier.save`"
            ) from None
    components: Components = {}
    for key, array in arrays.items():
        component, _, name = key.partition("/")
        components.setdefault(component, {})[name] = array
    return metadata, components


class SavedModel(NamedTuple):
    """The contents of a model file. Unlike `GlyphClassifier`, it loads without scikit-learn."""

    model: TrainedModel
    classes: np.ndarray
    params: dict[str, Any]  # of `GlyphClassifier`

    def save(self, path: Path) -> None:
        metadata, components = self.model.to_components()
        is_object = self.classes.dtype == object
        classes = np.array(self.classes.tolist()) if is_object else self.classes
        if classes.dtype == object:
            raise InputError(
                "only labels that are strings or numbers can be saved; "
                f"got {type(classes[0]).__name__}"
            )
        components["labels"] = {"classes": classes, "is_object": np.array(is_object)}
        _write_model_file(path, metadata | {"params": self.params}, components)

    @classmethod
    def load(cls, path: Path) -> "SavedModel":
        metadata, components = _read_model_file(path)
        if "network" in components and not find_spec("torch"):
            raise InputError(
                f"{path}: this model includes a CNN, which needs PyTorch: {TORCH_INSTALL_HINT}; or "
                "train it again with --no-cnn"
            )
        labels = components["labels"]
        classes = labels["classes"].astype(object) if labels["is_object"] else labels["classes"]
        return cls(TrainedModel.from_components(metadata, components), classes, metadata["params"])
