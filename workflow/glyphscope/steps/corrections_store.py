"""The corrections that a study keeps, in one file for each data set."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

from glyphscope.errors import InputError

if TYPE_CHECKING:
    from glyphscope.io.corrections import Decision

CORRECTIONS_DIRECTORY = "remembered_corrections"


def get_remembered_file(study_directory: Path, name: str) -> Path:
    return study_directory / CORRECTIONS_DIRECTORY / f"{name}.csv"


def get_withdrawn_file(study_directory: Path, name: str) -> Path:
    return study_directory / CORRECTIONS_DIRECTORY / f"{name}.withdrawn"


def read_withdrawn(study_directory: Path, name: str) -> list["Decision"]:
    """Return the decisions that `--forget-corrections` last removed."""
    from glyphscope.io.corrections import read_decisions

    try:
        return read_decisions(get_withdrawn_file(study_directory, name))
    except (FileNotFoundError, InputError):  # a malformed file may be why they were withdrawn
        return []


def combine_decisions(files: Sequence[list["Decision"]]) -> str:
    """Return the text of one file with the decisions of all, in which later ones prevail."""
    from glyphscope.io.corrections import format_decisions_csv, merge_decisions

    return format_decisions_csv(reduce(merge_decisions, files))


def read_corrected_ids(file: Path) -> set[str]:
    from glyphscope.io.corrections import read_decisions

    return {decision.id for decision in read_decisions(file)}


def _contains_any_id(
    ids: set[str], study_directory: Path, name: str, source: Path | None
) -> bool | None:
    """Return whether the data set has any of `ids`, or None if that needs `ingest` to run."""
    import pandas as pd

    if source and source.is_dir() and any((source / image_id).is_file() for image_id in ids):
        return True
    if (records := study_directory / "results" / name / "cache" / "records.parquet").exists():
        cached_ids = pd.read_parquet(records, columns=["id"])["id"]
        return bool(cached_ids.str.normalize("NFC").isin(ids).any())
    return False if source and source.is_dir() else None


def infer_corrected_dataset(
    file: Path, study_directory: Path, sources: Mapping[str, Path | None]
) -> str:
    """Return the data set that `file` corrects, by its file name or else by its ids."""
    from glyphscope.io.corrections import normalise_nfc

    if name_match := re.match(r"(.+)-corrections", normalise_nfc(file.name)):
        if matching_names := [
            name for name in sources if normalise_nfc(name).lower() == name_match[1].lower()
        ]:
            return matching_names[0]
        if (study_directory / "results" / name_match[1] / "cache").is_dir():
            raise InputError(
                f"{file.name} is for `{name_match[1]}`, which this run does not study; "
                "if that is not so, rename the file"
            )
    if len(sources) == 1:
        return next(iter(sources))
    ids = read_corrected_ids(file)
    matches = {
        name: _contains_any_id(ids, study_directory, name, source)
        for name, source in sources.items()
    }
    candidates = [name for name, has_match in matches.items() if has_match is not False]
    if len(candidates) == 1 and matches[candidates[0]]:
        return candidates[0]
    names = " or ".join(f"{name}-corrections.csv" for name in sources)
    raise InputError(f"{file.name}: cannot tell which data set it corrects; call it {names}")
