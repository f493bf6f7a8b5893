"""The label step: assign labels, infer groups, and reject images of several glyphs.

The versions of one source image must stay in one split, so each inferred source becomes a group.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unicodedata import category, combining, normalize

import numpy as np
import pandas as pd
from PIL import Image

from glyphscope.dataset.glyphs import (
    can_leave_groups_out,
    encode_names,
    encode_records,
    get_class_names,
    select_records,
)
from glyphscope.dataset.records import DatasetMetadata, IngestResult, LabelTable
from glyphscope.errors import InputError
from glyphscope.io.corrections import apply_corrections
from glyphscope.io.entries import check_limit, open_entries
from glyphscope.io.hashing import hash_path_contents
from glyphscope.io.label_resolution import LabelProvenance, MissingLabelsError, resolve_labels
from glyphscope.io.label_tables import read_exported_pages, read_predicted_ids
from glyphscope.io.names import (
    IMAGE_SUFFIXES,
    LabelSpec,
    compose_unicode,
    infer_format,
    is_file_id,
    make_natural_sort_key,
    parse_split_name,
    reject_unsupported_formats,
)
from glyphscope.io.readers.pixels import convert_alpha_to_grey
from glyphscope.io.source import Source
from glyphscope.preprocessing.records import PackedImages
from glyphscope.utils.partitions import merge_partitions

# Heuristic thresholds for inferring groups from pages and file names
MIN_SOURCE_COUNT = 5  # fewer sources cannot fill the folds or splits
MAX_CLASS_FRACTION = 0.5  # exclusive; median fraction of an image's class that is in its source
# Pages with equal labels are versions of one page, unless chance or a printed form explains it.
MIN_BOXES_WITH_EQUAL_SIZES = 3
MIN_BOXES_WITH_ANY_SIZES = 6
MAX_PAGE_VERSIONS = 20
# Hamming distance between numbered versions, over that between any two images of their class.
MAX_VERSION_DISTANCE_RATIO = 0.9
MAX_COMPARED_PAIRS = 5000

_SUFFIX = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_PAGE = rf"(?i)^(.*{_SUFFIX}):[0-9]+$"
_FILE = rf"(?i)^(?:(?P<directory>.*)/)?(?P<stem>[^/]*){_SUFFIX}(?::[0-9]+)?$"
_TRANSFORM = (
    "aug|augment(?:ed|ation)?|orig(?:inal)?|rot(?:ated?|ation)?|[hv]?flip(?:ped)?|nois[ey]|"
    "blur(?:red)?|shear(?:ed)?|zoom(?:ed)?|shift(?:ed)?|scaled?|elastic|affine|warp(?:ed)?|"
    "distort(?:ed)?|jitter|bright(?:ness)?|contrast|transform(?:ed)?|perspective|copy"
)
# Each maps the stem of a version to that of its original, and they are applied in this order.
_VERSION_PATTERNS = (
    (r"^(.+)\.rf\.[0-9a-z]{20,32}$", r"\1"),  # Roboflow
    (rf"^.*?_original_(.+){_SUFFIX}_[0-9a-f-]{{36}}$", r"\1"),  # Augmentor
    (rf"^(?:{_TRANSFORM})(?:[0-9]+|[_-][0-9]+)?[_-](.*[^0-9_-].*)$", r"\1"),
    (rf"^(.+?)[ _.-]+(?:{_TRANSFORM})(?:[ _.(-].*|[0-9].*)?$", r"\1"),
)
_NUMBERED_VERSION = r"^(.*?)(?:[_-](?:v|ver|version)?[0-9]+| ?\([0-9]+\))$"  # also Keras's names
_NEUTRAL_DIRECTORY = re.compile(rf"(?i)images|output|(?:{_TRANSFORM})s?[_-]?[0-9]*")


# Heuristic thresholds for text lines and sprite sheets. Aspect ratios are width over height. A
# script's median glyph is at most about square, and each character of text adds about 0.5.
MIN_WORD_ASPECT_RATIO = 1.5
MAX_VERTICAL_WORD_ASPECT_RATIO = 0.4
# Repeated words resemble classes, so they must be longer and wider than ligatures (`ffi`), and
# more numerous than a dataset's wide symbols (`minus`, `arrow`).
MIN_REPEATED_WORD_LENGTH = 3  # graphemes
MIN_REPEATED_WORD_ASPECT_RATIO = 2.0
MIN_VOCABULARY_SIZE = 10
MIN_SHORT_WORD_VOCABULARY_SIZE = 50  # half the two-digit numbers; Latin has far fewer ligatures

MAX_SHEET_COUNT = 200  # files; one sheet for each class of an alphabet
SHEET_SAMPLE_SIZE = 3  # files
MIN_SHEET_CELL_COUNT = 20  # a glyph's strokes rarely form more than 3 x 3 separate cells
MAX_CELL_INK_FRACTION = 0.6  # the dots of a dot-matrix glyph fill pi / 4 of their cells
MIN_BAND_WIDTH = 4  # pixels; narrower ones are noise or ruled lines
MAX_GAP_INK_RATIO = 0.2  # to the mean row or column; allows adjacent glyphs to touch

_VIRAMA = 9  # Unicode's canonical combining class
_BOXES_HINT = "add boxes around the characters (docs/your-data.md)"


DROPPED = "dropped in review"
NO_LABEL = "no label"
MAX_PREVIEW_COUNT = 20  # heuristic; so few unlabelled images may be previews of another format


class SourceInference(NamedTuple):
    name: str  # completes "the groups were inferred from ..."
    sources: pd.Series  # each image's source name, or "" if it has none


def get_page_names(ids: np.ndarray | pd.Series) -> pd.Series:
    """Return the image file that each box was cropped from, or "" for an id of no box."""
    ids = pd.Series(ids, dtype=str)
    return ids.str.replace(_PAGE, r"\1", regex=True).where(ids.str.match(_PAGE), "")


def _get_directory_prefix(directory: str) -> str:
    """Return `directory` without split and augmentation names, which differ between versions."""
    names = filter(None, directory.split("/"))
    prefix_names = [
        name
        for name in names
        if not parse_split_name(name) and not _NEUTRAL_DIRECTORY.fullmatch(name)
    ]
    return "".join(f"{name}/" for name in prefix_names)


def _drop_singleton_sources(sources: pd.Series, files: pd.Series) -> pd.Series:
    """Return `sources` with "" in place of each name that occurs in only one of `files`."""
    is_first = ~files.duplicated()
    shared_sources = sources[is_first][sources[is_first].duplicated()].unique()
    return sources.where(sources.isin(shared_sources), "")


def _has_similar_versions(sources: pd.Series, labels: pd.Series, bits: np.ndarray) -> bool:
    """Return True if the `bits` of one source are closer than those of one class.

    This distinguishes version numbers from plain counters in file names.
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(sources != ""))

    def compute_mean_distance(keys: pd.Series) -> float:
        codes = pd.factorize(keys)[0]
        order = rows[np.argsort(codes[rows], kind="stable")]
        pairs = np.flatnonzero(codes[order[1:]] == codes[order[:-1]])
        pairs = pairs[:: len(pairs) // MAX_COMPARED_PAIRS + 1]
        distances = np.bitwise_count(bits[order[pairs]] ^ bits[order[pairs + 1]])
        return float(distances.sum() / max(len(pairs), 1))

    class_distance = compute_mean_distance(labels)
    return compute_mean_distance(sources) < MAX_VERSION_DISTANCE_RATIO * class_distance


def _find_equal_pages(pages: pd.Series, labels: pd.Series, packed: PackedImages) -> pd.Series:
    """Return, for each box, the first page with the same boxes and labels as its page."""
    boxes = pd.DataFrame({"label": labels, "position": pages.groupby(pages).cumcount()})
    box_counts = pages.groupby(pages).transform("size")
    is_short = (box_counts < MIN_BOXES_WITH_ANY_SIZES).to_numpy()
    boxes[["height", "width"]] = packed.boxes[:, 4:6] * is_short[:, None]
    hashes = pd.util.hash_pandas_object(boxes, index=False).groupby(pages).transform("sum")
    versions = pages.groupby(hashes)
    is_version = versions.transform("nunique").between(2, MAX_PAGE_VERSIONS)
    is_version &= (box_counts >= MIN_BOXES_WITH_EQUAL_SIZES) & (labels != "")
    return versions.transform("first").where(is_version, "")


def _propose_sources(records: pd.DataFrame, packed: PackedImages) -> Iterator[SourceInference]:
    ids, labels = records["id"], records["label"]
    is_file = ids.str.match(_FILE)
    if not is_file.any():
        return
    pages = get_page_names(ids)
    is_box = pages != ""
    files = pages.where(is_box, ids)
    stems = ids.str.replace(_FILE, r"\2", regex=True)
    directories = ids.str.replace(_FILE, r"\1", regex=True)
    prefixes = directories.map(
        {directory: _get_directory_prefix(directory) for directory in directories.unique()}
    )
    # Files of different classes are never versions of one image, so the prefix includes the label.
    has_class_prefix = (prefixes == labels + "/") | is_box | (labels == "")
    prefixes = prefixes.where(has_class_prefix, prefixes + labels + "/")
    originals = stems
    for pattern, replacement in _VERSION_PATTERNS:
        originals = originals.str.replace(f"(?i){pattern}", replacement, regex=True)
    sources = (prefixes + originals).where(is_file, "")
    sources = sources.where(sources.isin(sources[originals != stems].unique()), "")
    yield SourceInference(
        "the names of augmented versions", _drop_singleton_sources(sources, files)
    )
    if is_box.any():
        yield SourceInference("the pages", pages)
        equal_pages = _find_equal_pages(pages, labels, packed).where(is_box, "")
        yield SourceInference("pages with the same boxes and labels", equal_pages)
    originals = stems.str.replace(f"(?i){_NUMBERED_VERSION}", r"\1", regex=True)
    sources = (prefixes + originals).where(is_file & ~is_box, "")
    # An original may end in a number too, such as `scan_7` with its version `scan_7_2`.
    names = prefixes + stems
    sources = sources.mask(names.isin(sources[originals != stems].unique()), names)
    sources = _drop_singleton_sources(
        sources.where(sources.isin(sources[originals != stems].unique()), ""), files
    )
    if (sources != "").any() and _has_similar_versions(sources, labels, packed.bits):
        yield SourceInference("numbered versions in the file names", sources)


def _merge_groups(groups: pd.Series, sources: pd.Series) -> pd.Series:
    """Merge the images that share one of `groups` or `sources`.

    Each component is named after its first group, or else its first source.
    """
    components = merge_partitions(encode_names(groups), encode_names(sources))
    names = [
        column.mask(column == "").groupby(components).transform("first")
        for column in (groups, sources)
    ]
    return names[0].fillna(names[1]).fillna("")


def _is_usable(merged: pd.Series, previous: pd.Series, labels: pd.Series) -> bool:
    """Return False if `merged` leaves too few units in the dataset, or in its median class."""
    units = pd.Series(encode_names(merged))
    is_changed = merged != previous
    class_sizes = labels.groupby(labels).transform("size")
    fractions = units.groupby([units, labels]).transform("size") / class_sizes
    has_enough_units = units.nunique() >= min(
        MIN_SOURCE_COUNT, len(np.unique(encode_names(previous)))
    )
    return bool(has_enough_units and fractions[is_changed].median() < MAX_CLASS_FRACTION)


def add_inferred_groups(records: pd.DataFrame, packed: PackedImages) -> list[str]:
    """Merge the inferred sources into the `group` column of `records`, in place.

    The `inferred_from` column records the evidence that changed each group. Return the names of the
    evidence that was applied.
    """
    evidence_names = []
    for name, sources in _propose_sources(records, packed):
        if not (sources != "").any():
            continue
        merged = _merge_groups(records["group"], sources)
        is_changed = merged != records["group"]
        if is_changed.any() and _is_usable(merged, records["group"], records["label"]):
            records["group"] = merged
            records["inferred_from"] = records["inferred_from"].mask(is_changed, name)
            evidence_names.append(name)
    return evidence_names


def count_graphemes(text: str) -> int:
    """Return the approximate grapheme cluster count of `text`, without marks and joined letters."""
    text = normalize("NFC", text)
    return sum(
        category(character) not in ("Mn", "Mc", "Me", "Cf")
        and previous != "\N{ZERO WIDTH JOINER}"
        and combining(previous) != _VIRAMA
        for previous, character in zip(f" {text}", text, strict=False)
    )


def reject_text_lines(
    records: pd.DataFrame, boxes: np.ndarray, source: Source, known_classes: Collection[str]
) -> None:
    """Raise InputError if most labels transcribe several characters.

    A multi-letter label may also name one glyph, so the aspect ratios in `boxes`, the packed
    bounding boxes, must indicate text too.
    """
    labels = records["label"]
    lengths = labels.map({label: count_graphemes(label) for label in labels.unique()})
    is_text = ((lengths > 1) & ~labels.isin(known_classes)).to_numpy()
    if 2 * is_text.sum() <= (labels != "").sum():
        return
    texts = records[is_text]
    sides = np.maximum(boxes[is_text, 2:6], 1)
    ink_ratio, frame_ratio = np.median(sides[:, 1::2] / sides[:, ::2], axis=0)
    example_id, example_label = texts[["id", "label"]].iloc[0]
    vocabulary_size = texts["label"].nunique()
    if 2 * vocabulary_size > len(texts):
        is_rejected = (
            max(ink_ratio, frame_ratio) >= MIN_WORD_ASPECT_RATIO
            or max(ink_ratio, frame_ratio) <= MAX_VERTICAL_WORD_ASPECT_RATIO
        )
    elif not is_file_id(example_id) or example_label in example_id.split("/"):
        is_rejected = False  # labels from arrays and directory names are classes
    elif vocabulary_size >= MIN_SHORT_WORD_VOCABULARY_SIZE:
        is_rejected = ink_ratio >= MIN_WORD_ASPECT_RATIO
    else:
        is_rejected = (
            vocabulary_size >= MIN_VOCABULARY_SIZE
            and lengths[is_text].median() >= MIN_REPEATED_WORD_LENGTH
            and ink_ratio >= MIN_REPEATED_WORD_ASPECT_RATIO
        )
    if is_rejected:
        raise InputError(
            f"{source.path}: the images hold several characters each, such as "
            f"{example_label[:24]!r} in {example_id}, but an audit needs one glyph per image; "
            f"crop them to single characters, or {_BOXES_HINT}"
        )


def _find_bands(profile: np.ndarray) -> list[slice]:
    """Return the runs of rows or columns with foreground.

    Ruled lines add a constant to `profile`, which is subtracted.
    """
    excess = profile - profile.min()
    is_band = excess > MAX_GAP_INK_RATIO * excess.mean()
    edges = np.flatnonzero(np.diff(is_band, prepend=False, append=False)).reshape(-1, 2)
    return [slice(start, stop) for start, stop in edges if stop - start >= MIN_BAND_WIDTH]


def _is_sheet(file_contents: bytes) -> bool:
    """Return True if blank rows and columns divide the image into many cells with strokes."""
    with Image.open(io.BytesIO(file_contents)) as image:
        pixels = convert_alpha_to_grey(np.asarray(image.convert("RGBA")))[0].astype(np.float32)
    contrast = np.abs(pixels - np.median(pixels))
    is_foreground = contrast > contrast.max() / 2
    rows, columns = (_find_bands(is_foreground.mean(axis=axis)) for axis in (1, 0))
    fractions = [is_foreground[row, column].mean() for row in rows for column in columns]
    fractions = [fraction for fraction in fractions if fraction]
    return len(fractions) >= MIN_SHEET_CELL_COUNT and median(fractions) < MAX_CELL_INK_FRACTION


def make_sheet_error(name: str, cause: str) -> InputError:
    return InputError(
        f"{name}: {cause}; cut a sprite sheet or a page into one file per glyph, with a directory "
        f"for each class, or {_BOXES_HINT}"
    )


def reject_sprite_sheets(records: pd.DataFrame, source: Source) -> None:
    """Raise InputError if the sampled files each contain a grid of glyphs.

    The check applies only if `records` has few files, at most one per class.
    """
    labels = records["label"]
    if len(records) > MAX_SHEET_COUNT or labels[labels != ""].duplicated().any():
        return
    names = [name for name in records["id"] if infer_format(name) == "image"][:SHEET_SAMPLE_SIZE]
    if not names:
        return
    with open_entries(source.path, source.encoding) as entries:
        sample = [entry for entry in entries if entry.name in names]
        if sample and all(_is_sheet(entry.read_bytes()) for entry in sample):
            raise make_sheet_error(names[0], "this image holds a grid of many glyphs")


@dataclass(frozen=True)
class LabelSettings:
    labels: LabelSpec = LabelSpec()
    groups: LabelSpec = LabelSpec()
    relabel: Mapping[str, str | None] = field(default_factory=dict)
    # `relabel` without a preset's entries.
    user_relabel: Mapping[str, str | None] = field(default_factory=dict)
    corrections: Path | None = None
    synthetic: bool = False
    allow_unlabelled: bool = False  # whether unlabelled images are allowed and retained
    ignore_source_labels: bool = False  # whether the labels in the source are ignored
    reference_classes: Sequence[str] = ()  # the classes of the reference dataset
    infer_groups: bool = True


def _remap_labels(records: pd.DataFrame, mapping: Mapping[str, str | None]) -> None:
    """Rename the classes of `records` in place by `mapping`. A value of None drops a class."""
    if not mapping:
        return
    class_names = set(records["label"].unique())
    names_by_nfc = {compose_unicode(label): label for label in class_names}
    mapping = {
        names_by_nfc.get(compose_unicode(old_label), old_label): new_label
        and names_by_nfc.get(compose_unicode(new_label), new_label)
        for old_label, new_label in mapping.items()
    }
    if unknown_labels := [label for label in mapping if label not in class_names]:
        example_classes = ", ".join(sorted(class_names, key=make_natural_sort_key)[:12])
        raise InputError(
            f"relabel: no class is called {unknown_labels[0]!r}; the classes are {example_classes}"
        )
    records["label"] = records["label"].map(
        {old_label: mapping.get(old_label, old_label) or "" for old_label in class_names}
    )


def _build_skipped_table(
    ingested: IngestResult, excluded_records: pd.DataFrame, provenance: LabelProvenance
) -> pd.DataFrame:
    """Return the id and reason of each source file or row that yielded no retained image."""
    unreadable_files = ingested.ingest_metadata.skipped
    unreadable_names = {name.rpartition("/")[2] for name, _ in unreadable_files}
    missing_files = [
        name for name in provenance.missing_files if name.rpartition("/")[2] not in unreadable_names
    ]
    reasons = np.where(excluded_records["correction"] == "drop", DROPPED, NO_LABEL).tolist()
    rows = [
        *map(tuple, unreadable_files),
        *((name, "no such file") for name in missing_files),
        *zip(excluded_records["id"], reasons, strict=True),
        *provenance.unused_files.items(),
    ]
    return pd.DataFrame(rows, columns=["id", "reason"])


def _assign_labels(
    records: pd.DataFrame, source: Source, settings: LabelSettings, allow_unlabelled: bool
) -> LabelProvenance:
    """Assign labels and groups to `records`.

    If labels are missing because the input is a sprite sheet or an unsupported format, raise that
    error instead.
    """
    try:
        return resolve_labels(
            records,
            source,
            settings.labels,
            settings.groups,
            allow_unlabelled,
            settings.ignore_source_labels,
        )
    except MissingLabelsError:
        if len(records) <= MAX_PREVIEW_COUNT:
            reject_unsupported_formats(source.ignored)
        reject_sprite_sheets(records, source)
        if len(records) == 1 and infer_format(name := records["id"].iloc[0]) == "image":
            raise make_sheet_error(name, "a single image is not a set of glyphs") from None
        raise


def label_images(
    ingested: IngestResult,
    packed: PackedImages,
    source: Source,
    settings: LabelSettings,
    hashes: Sequence[str] = (),
) -> LabelTable:
    """Assign labels and groups, apply corrections, and select the retained rows.

    `hashes` has each row's content hash, and is required only with `settings.corrections`.
    """
    records = ingested.records.copy()
    source.ignored = ingested.ingest_metadata.ignored
    allow_unlabelled = settings.allow_unlabelled or settings.ignore_source_labels
    provenance = _assign_labels(records, source, settings, allow_unlabelled)
    notes = provenance.notes
    if (is_predicted := records["id"].isin(read_predicted_ids(source))).any():
        records["label"] = records["label"].mask(is_predicted, "")
        notes.append(
            f"manifest.csv marks {is_predicted.sum():,} labels as predicted, so those images are "
            "read as unlabelled."
        )
    was_unlabelled = (records["label"] == "").to_numpy()
    records["page"] = get_page_names(records["id"])
    if exported_pages := read_exported_pages(source):
        records["page"] = records["id"].map(exported_pages).fillna(records["page"])
    records["inferred_from"] = ""
    evidence = add_inferred_groups(records, packed) if settings.infer_groups else []
    if evidence:
        notes.append(
            f"Groups were inferred from {' and '.join(evidence)}; labels.csv lists them. "
            "To go without them, use --no-inferred-groups (`infer_groups: false`)."
        )
    _remap_labels(records, settings.relabel)
    reject_text_lines(records, packed.boxes, source, settings.reference_classes)
    reject_sprite_sheets(records, source)
    records["source_label"] = records["label"]
    records["correction"] = ""
    warnings: list[str] = []
    if settings.corrections:
        note, warnings = apply_corrections(
            records, settings.corrections, settings.user_relabel, settings.reference_classes, hashes
        )
        notes += [note, *warnings]
    input_records = records.rename_axis("row").reset_index()
    has_label = (input_records["label"] != "").to_numpy()
    is_unlabelled = was_unlabelled & ~has_label & (input_records["correction"] != "drop").to_numpy()
    is_selected = has_label | (is_unlabelled & allow_unlabelled)
    if not is_selected.any():
        requirement = "" if allow_unlabelled else " with a label"
        raise InputError(
            f"{source.path}: no image is left{requirement}; expected at least 1 of the "
            f"{len(records):,} images to remain after `relabel` and `corrections`"
        )

    selected_records = select_records(input_records, is_selected)
    classes = get_class_names(selected_records)
    check_limit(str(source.path), len(classes), "classes")
    if not (use_groups := can_leave_groups_out(selected_records)):
        notes.append(
            "No class occurs in two groups, so groups cannot be left out and are not used."
        )
    codes = encode_records(selected_records, packed.fingerprints, use_groups)
    files = {"labels": settings.labels.file, "groups": settings.groups.file}
    files["corrections"] = settings.corrections
    summary = DatasetMetadata(
        images=len(selected_records),
        size=packed.recipe.size,
        classes=classes,
        groups=max(0, int(codes.groups.max()) + 1),
        unlabelled=int(is_unlabelled.sum()),
        keeps_unlabelled=allow_unlabelled,
        decided=int((has_label & (input_records["correction"] != "")).sum()),
        other_files=len(provenance.unused_files),
        notes=notes,
        digests={name: hash_path_contents(file) for name, file in files.items() if file},
        synthetic=settings.synthetic or ingested.ingest_metadata.synthetic,
        correction_warnings=warnings,
        inferred_from=evidence,
    )
    skipped = _build_skipped_table(ingested, input_records[~is_selected], provenance)
    return LabelTable(
        codes, summary, selected_records, input_records, skipped, np.flatnonzero(is_unlabelled)
    )
