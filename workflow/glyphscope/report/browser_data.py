"""Serialise the thumbnails, galleries and review queues that the page's script reads."""

import base64
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.pack import read_uncorrected_images
from glyphscope.dataset.store import compute_content_hashes
from glyphscope.io.corrections import Decision
from glyphscope.io.encoding import encode_pngs
from glyphscope.report.name_index import build_name_index
from glyphscope.report.parts import (
    Flags,
    Gallery,
    Item,
    Listing,
    Matrix,
    Part,
    Problem,
    Queue,
)
from glyphscope.report.views import DatasetView

_MAX_WITHDRAWN_COUNT = 1000  # one match identifies a download, so the latest lines suffice

MAX_BATCH_THUMBNAILS = 300
_MAX_THUMBNAIL_SIZE = 96  # pixels per side
_SIZE_SAMPLE_COUNT = 100  # images that are encoded to estimate the mean size of a record
_RECORD_OVERHEAD_BYTES = 150  # per image, for its entries outside its record; heuristic
# Heuristic: the number of images included per image of each listing or matrix gallery.
_PROBLEM_WEIGHT = 20
_QUEUE_WEIGHT = 500
_NEIGHBOR_WEIGHT = 20

_MAX_DECIDED_THUMBNAILS = 1000
_MIN_DATASET_THUMBNAIL_BYTES = 500_000
_MAX_COMPLETE_IMAGE_COUNT = 5000  # a dataset up to this size gets all thumbnails that fit
_NAME_BUDGET_FRACTION = 0.25  # of the byte budget; reserved for names before any thumbnail
_EXAMPLES_PER_CLASS = 6


def _compute_digest(rows: Sequence[Sequence[str]]) -> str:
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def get_decided_rows(glyphs: Glyphs) -> np.ndarray:
    return np.flatnonzero(glyphs.labelled.decided["correction"] != "")


def serialize_applied(glyphs: Glyphs, hashes: Sequence[str]) -> list[list[str]]:
    """Return [id, hash, source label, new label, action] for each applied correction."""
    records = glyphs.labelled.decided
    source_labels = set(records["source_label"].unique())
    return [
        [
            record.id,
            hashes[record.row],
            record.source_label,
            record.label if record.correction == "relabel" else "",
            "new" if record.label and record.label not in source_labels else record.correction,
        ]
        for record in records.iloc[get_decided_rows(glyphs)].itertuples()
    ]


def serialize_batch(queue: Queue, glyphs: Glyphs, hashes: Sequence[str]) -> dict[str, Any]:
    """Return [id, hash, source label, suggested label] for every item, and their digest.

    The browser stores one decision under the digest, which thus applies to no other images.
    """
    records = glyphs.labelled.decided.iloc[[item.row for item in queue.items]]
    members = [
        [image_id, hashes[item.row], label, str(item.suggested)]
        for item, image_id, label in zip(
            queue.items, records["id"], records["source_label"], strict=True
        )
    ]
    return {"digest": _compute_digest(sorted(members)), "members": members}


def serialize_withdrawn(decisions: Sequence[Decision]) -> dict[str, Any]:
    """Return the decisions that `--forget-corrections` removed, for the browser to discard."""
    rows = [
        [decision.id, decision.hash, decision.label, decision.new_label, decision.action]
        for decision in decisions[-_MAX_WITHDRAWN_COUNT:]
    ]
    return {"digest": _compute_digest(rows), "decisions": rows}


def _rank_rows(rows: Iterable[int], weight: float = 1) -> Iterator[tuple[float, int]]:
    return ((index / weight, row) for index, row in enumerate(rows))


def get_galleries(part: Part) -> list[Gallery]:
    match part:
        case Problem(gallery=Gallery() as gallery):
            return [gallery]
        case Listing():
            return [line.gallery for line in part.lines]
        case Matrix():
            return list(part.cells.values())
    return []


def _rank_images(part: Part) -> Iterator[tuple[float, int]]:
    """Yield (rank, row) for each image of `part`. Lower ranks are included first."""
    if isinstance(part, Queue):
        items = part.items[:MAX_BATCH_THUMBNAILS] if part.is_batch else part.items
        for index, item in enumerate(items):
            required_rows = [item.row] if item.twin is None else [item.row, item.twin]
            yield from ((index / _QUEUE_WEIGHT, row) for row in required_rows)
            yield from ((index / _NEIGHBOR_WEIGHT, row) for row in item.neighbours)
    for gallery in get_galleries(part):
        yield from _rank_rows(gallery.rows, _PROBLEM_WEIGHT if isinstance(part, Problem) else 1)


def _select_class_examples(
    dataset: DatasetView, flagged_rows: Collection[int]
) -> dict[str, list[int]]:
    """Return seeded random rows of each class in any `Gallery.classes`.

    They come from the reference if it has the class, since the recogniser was trained on it.
    `flagged_rows` and the images under comparison are excluded.
    """
    galleries = [
        gallery for part in dataset.parts for gallery in get_galleries(part) if gallery.classes
    ]
    names = {name for gallery in galleries for name in gallery.classes}
    excluded_rows = {*flagged_rows, *(row for gallery in galleries for row in gallery.rows)}
    examples: dict[str, list[int]] = {}
    for source in dataset.glyphs, dataset.reference:
        if source is None or not names:
            continue
        order = source.permute_patterns(0)
        rows = source.rows[order] if source is dataset.glyphs else -1 - source.rows[order]
        codes = source.label_codes[order]
        for code, name in enumerate(source.classes):
            if name in names:
                candidates = (int(row) for row in rows[codes == code] if row not in excluded_rows)
                examples[name] = list(islice(candidates, _EXAMPLES_PER_CLASS))
    return examples


def _encode_thumbnail(pixels: np.ndarray) -> str:
    if max(pixels.shape) > _MAX_THUMBNAIL_SIZE:
        image = Image.fromarray(pixels)
        image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
        pixels = np.asarray(image)
    return base64.b64encode(next(encode_pngs(pixels[None]))).decode()


def _serialize_images(glyphs: Glyphs, rows: np.ndarray) -> Iterator[list[Any]]:
    """Yield [id, label, source label, part, group, height, width, PNG] for ascending `rows`."""
    records = glyphs.labelled.decided.iloc[rows]
    columns = [records[name].tolist() for name in ("id", "label", "source_label", "part", "group")]
    metadata = zip(*columns, strict=True)
    for fields, (pixels, _) in zip(metadata, read_uncorrected_images(glyphs, rows), strict=True):
        yield [*fields, *pixels.shape, _encode_thumbnail(pixels)]


def build_thumbnails(
    glyphs: Glyphs,
    reference: Glyphs | None,
    ranked_rows: Iterable[tuple[float, int]],
    byte_budget: int,
) -> dict[int, list[Any]]:
    """Return the records of the lowest (rank, row) pairs that fit in `byte_budget`, by row.

    A row of `reference` has the key `-1 - row`.
    """
    rows = np.array(list(dict.fromkeys(row for _, row in sorted(ranked_rows))), int)
    if len(candidate_rows := rows[rows >= 0]):
        sample_rows = np.sort(candidate_rows[:: len(candidate_rows) // _SIZE_SAMPLE_COUNT + 1])
        record_sizes = [len(str(record)) for record in _serialize_images(glyphs, sample_rows)]
        rows = rows[: int(byte_budget / (np.mean(record_sizes) + _RECORD_OVERHEAD_BYTES))]
    dataset_rows = np.sort(rows[rows >= 0])
    records = dict(zip(dataset_rows.tolist(), _serialize_images(glyphs, dataset_rows), strict=True))
    if reference is not None:
        reference_rows = np.sort(-1 - rows[rows < 0])
        keys = (-1 - reference_rows).tolist()
        records |= dict(zip(keys, _serialize_images(reference, reference_rows), strict=True))
    return records


def compute_tile_size(glyphs: Glyphs) -> float:
    """Return the side, in source pixels, that fills a tile: the 95th percentile of long sides.

    All images of a dataset share this scale, so that a `c` stays smaller than a `C`.
    """
    return float(np.quantile(glyphs.packed.boxes[:, 4:].max(axis=1), 0.95))


class BrowserData:
    """Collects one dataset's JSON for the page's script while the template renders."""

    def __init__(self, dataset: DatasetView, byte_budget: int, has_table_files: bool) -> None:
        glyphs = dataset.glyphs
        self._dataset = dataset
        self._has_table_files = has_table_files
        self._galleries: list[dict[str, Any]] = []
        self._queues = [part for part in dataset.parts if isinstance(part, Queue)]
        decided_rows = get_decided_rows(glyphs).tolist()
        self.has_review = bool(decided_rows or self._queues)
        self._hashes = compute_content_hashes(glyphs.store) if self.has_review else []
        self._applied = serialize_applied(glyphs, self._hashes)
        self._batches = {
            id(queue): serialize_batch(queue, glyphs, self._hashes)
            for queue in self._queues
            if queue.is_batch
        }
        self._flags = {
            row: text
            for part in dataset.parts
            if isinstance(part, Flags)
            for row, text in part.text_by_row.items()
        }
        self._examples = _select_class_examples(dataset, self._flags)
        # These records are never truncated, so thumbnails and names get the remaining bytes.
        record_bytes = len(json.dumps([self._applied, *self._batches.values()]))
        min_bytes = min(byte_budget, _MIN_DATASET_THUMBNAIL_BYTES)
        free_bytes = max(byte_budget - record_bytes, min_bytes)
        records = glyphs.labelled.decided
        name_bytes = len(json.dumps(build_name_index(records, _NAME_BUDGET_FRACTION * free_bytes)))
        self._thumbnails = build_thumbnails(
            glyphs, dataset.reference, self._rank_all_images(decided_rows), free_bytes - name_bytes
        )
        unused_bytes = free_bytes - len(json.dumps(self._thumbnails))
        unused_bytes -= _RECORD_OVERHEAD_BYTES * len(self._thumbnails)
        has_thumbnail = np.isin(np.arange(len(records)), list(self._thumbnails))
        self._names = build_name_index(records[~has_thumbnail], unused_bytes)

    def _rank_all_images(self, decided_rows: Sequence[int]) -> Iterator[tuple[float, int]]:
        decided_items = [Item(row, "") for row in decided_rows[:_MAX_DECIDED_THUMBNAILS]]
        for part in *self._dataset.parts, Queue("", "", 0, "", decided_items):
            yield from _rank_images(part)
        for rows in self._examples.values():
            yield from _rank_rows(rows)
        if (image_count := len(self._dataset.glyphs.labelled.decided)) <= _MAX_COMPLETE_IMAGE_COUNT:
            yield from ((np.inf, row) for row in range(image_count))

    def get_table_link(self, name: str, directory: str = "") -> Mapping[str, str]:
        """Return the link's `name` and `href`. `href` is empty if there are no table files."""
        if not self._has_table_files:
            return {"name": f'tables["{name}"]', "href": ""}
        path = f"{directory or self._dataset.name}/tables/{name}.csv"
        return {"name": f"{name}.csv", "href": quote(path)}

    def register_gallery(self, gallery: Gallery) -> int:
        """Add the rows of `gallery` that have thumbnails, and return the gallery's index."""
        is_included = np.array([row in self._thumbnails for row in gallery.rows], bool)
        if gallery.is_paired:
            is_included = is_included.reshape(-1, 2).all(axis=1).repeat(2)
        indices = np.flatnonzero(is_included).tolist()
        self._galleries.append(
            {
                "title": gallery.title,
                "rows": [gallery.rows[index] for index in indices],
                "notes": [gallery.notes[index] for index in indices if gallery.notes],
                "total": gallery.total,
                "table": gallery.table,
                "isPaired": gallery.is_paired,
                "classes": list(gallery.classes),
            }
        )
        return len(self._galleries) - 1

    def _serialize_queue(self, queue: Queue) -> dict[str, Any]:
        thumbnails = self._thumbnails
        items = [
            {
                "row": item.row,
                "note": item.note,
                "suggested": item.suggested,
                "duplicateRow": item.twin,
                "neighborRows": [row for row in item.neighbours if row in thumbnails],
            }
            for item in (queue.items[:MAX_BATCH_THUMBNAILS] if queue.is_batch else queue.items)
            if item.row in thumbnails and (item.twin is None or item.twin in thumbnails)
        ]
        return vars(queue) | {"items": items, "batch": self._batches.get(id(queue))}

    def serialize(self) -> dict[str, Any]:
        """Return the script's data. Call this after the last `register_gallery`."""
        dataset = self._dataset
        glyphs = dataset.glyphs
        reference = dataset.reference
        queues = [self._serialize_queue(queue) for queue in self._queues]
        queue_order = [problem.queue for problem in dataset.problems]
        queues.sort(key=lambda queue: [*queue_order, queue["name"]].index(queue["name"]))
        table_names = {"labels", *(record["table"] for record in [*self._galleries, *queues])}
        reference_classes = reference.classes if reference else []
        hashes = self._hashes
        return {
            "name": dataset.name,
            "imageCount": len(glyphs),
            "classes": list(dict.fromkeys([*reference_classes, *glyphs.classes])),
            "tileSizes": [
                compute_tile_size(source) for source in (glyphs, reference) if source is not None
            ],
            "images": self._thumbnails,
            "hashes": {row: hashes[row] for row in self._thumbnails if row >= 0 and hashes},
            "names": self._names,
            "inputCount": len(glyphs.labelled.decided),
            "flags": {row: text for row, text in self._flags.items() if row in self._thumbnails},
            "examples": [
                [name, [row for row in rows if row in self._thumbnails]]
                for name, rows in self._examples.items()
            ],
            "galleries": self._galleries,
            "tables": {name: self.get_table_link(name) for name in sorted(table_names) if name},
            "queues": queues,
            "applied": self._applied,
            "withdrawn": serialize_withdrawn(dataset.withdrawn),
            "corrections": glyphs.summary.digests.get("corrections", ""),
        }
