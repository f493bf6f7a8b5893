"""The results of the ingest and label steps. A study caches each field as a file."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class IngestMetadata:
    image_count: int
    range: tuple[float, float]  # minimum and maximum of all pixels
    ranges: list[tuple[float, float]]  # value range of each scale
    shape: list[int] | None  # height and width, if all images share them
    skipped: list[tuple[str, str]]  # name and reason of each unreadable file
    ignored: list[str]  # files that are not images, such as notes and tables
    notes: list[str]
    warnings: list[str]  # notes that are also shown as warnings
    synthetic: bool


@dataclass(frozen=True)
class IngestResult:
    records: "pd.DataFrame"  # id, label, group and part of each image, from the reader
    ingest_metadata: IngestMetadata


@dataclass(frozen=True)
class LabelCodes:
    """Integer codes with one row per retained image; by default, the labelled ones."""

    rows: np.ndarray  # index in the input
    labels: np.ndarray  # class index; -1 for an unlabelled image
    groups: np.ndarray  # group index; unique and negative for an ungrouped image
    identical: np.ndarray  # index of the first image with equal pixels


@dataclass(frozen=True)
class DatasetMetadata:
    """The metadata that planning reads. Field names are JSON keys in existing studies."""

    images: int  # number of retained images
    size: int  # side of the bitmaps, in pixels
    classes: list[str]  # empty if there are no labels
    groups: int  # number of groups
    unlabelled: int  # number of input images without a label after corrections
    keeps_unlabelled: bool  # whether `images` includes the unlabelled images
    decided: int  # number of images whose label the user assigned or confirmed
    other_files: int  # number of skipped files that are not glyph images
    notes: list[str]
    digests: dict[str, str]  # of the label, group and correction files
    synthetic: bool
    correction_warnings: list[str] = field(default_factory=list)  # on moved and missing images
    inferred_from: list[str] = field(default_factory=list)  # the evidence for inferred groups


@dataclass(frozen=True)
class LabelTable:
    codes: LabelCodes
    summary: DatasetMetadata
    patterns: "pd.DataFrame"  # row, id, label, group and part of each retained image
    decided: "pd.DataFrame"  # one row per input image, with its source label and correction
    skipped: "pd.DataFrame"  # id and reason
    unlabelled: np.ndarray  # input rows without a label
