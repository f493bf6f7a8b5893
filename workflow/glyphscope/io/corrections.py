"""Read a reviewer's corrections, match them to images and apply them."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from glyphscope.errors import InputError
from glyphscope.io.names import is_file_id
from glyphscope.io.text_parsing import SAMPLE_LINE_COUNT, find_column, find_delimiter, split_cells
from glyphscope.tables import unescape_cell

# Excludes `1,000`, whose comma may be a thousands separator.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+(\.|,(?!\d{3}$))?\d*|\.\d+)(e[-+]?\d{1,3})?", re.ASCII)
_MONTH_PATTERN = "(jan|feb|mar|mär|mrz|apr|may|mai|jun|jul|aug|sep|oct|okt|nov|dec|dez)[a-z]{0,6}"
_DATE_OUTPUT_PATTERN = re.compile(
    rf"\d\d?[-./ ]+{_MONTH_PATTERN}([-./ ]+\d+)?|{_MONTH_PATTERN}[-./ ]+\d+"
    r"|\d+[-./]\d\d?[-./]\d+([ t][\d:]+)?|\d\d?:\d\d(:\d\d)?( [ap]m)?"
)
_DATE_INPUT_PATTERN = re.compile(rf"\d+([-./:]\d+)+|\d*[-./ ]*{_MONTH_PATTERN}[-./ ]*\d*")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"-?\d([.,]\d+)?e[-+]\d\d+")
_FORMULA_ERROR_PATTERN = re.compile(r"#(name\?|value!|ref!|n/a|div/0!|num!|error!)|err:\d+")
_ZERO_DECIMALS_PATTERN = re.compile(r"-?\d+[.,]0+%?")

_HASH_PATTERN = re.compile(r"(px[0-9a-f]{16}(-[0-9]{1,9})?)?")

_MAX_LISTED_LINES = 10

_MAX_LISTED_CLASSES = 12


def normalise_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _collapse_whitespace(text: str) -> str:
    return " ".join(normalise_nfc(text).split()) or text


def _coerce_cell(text: str) -> Decimal | str:
    """Return a key that is equal for texts that a spreadsheet treats as equal."""
    text = _collapse_whitespace(text).casefold()
    return Decimal(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else text


def is_lossy_coercion(text: str) -> bool:
    """Return True if `text` is a date, a rounded number or a formula error."""
    return any(
        pattern.fullmatch(text.lower())
        for pattern in (_DATE_OUTPUT_PATTERN, _SCIENTIFIC_NOTATION_PATTERN, _FORMULA_ERROR_PATTERN)
    )


def has_coerced_form(text: str) -> bool:
    """Return True if `text` has the form of a value that a spreadsheet reformatted."""
    return is_lossy_coercion(text) or bool(_ZERO_DECIMALS_PATTERN.fullmatch(text))


def is_lossless_coercion(text: str, original: str) -> bool:
    """Return True if a spreadsheet saves `original` as `text` without losing its value.

    A change of case may be intentional, so it counts only for `true` and `false`.
    """
    if _coerce_cell(text) != _coerce_cell(original):
        return False
    if isinstance(_coerce_cell(text), Decimal):
        return not re.match(r"[-+]?0\d", text)  # spreadsheets never add leading zeros
    return _collapse_whitespace(text) == _collapse_whitespace(original) or text.lower() in (
        "true",
        "false",
    )


def is_possible_coercion(text: str, original: str) -> bool:
    """Return True if `text` equals `original` or may be a coercion of it, even a lossy one."""
    lowercase_text = text.lower()
    if text == original or is_lossless_coercion(text, original):
        return True
    if _DATE_OUTPUT_PATTERN.fullmatch(lowercase_text):
        return bool(_DATE_INPUT_PATTERN.fullmatch(original.lower()))
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(lowercase_text) and isinstance(
        original_value := _coerce_cell(original), Decimal
    ):
        return (
            abs(Decimal(lowercase_text.replace(",", ".")) - original_value)
            <= abs(original_value) / 100
        )
    return bool(_FORMULA_ERROR_PATTERN.fullmatch(lowercase_text)) and original.startswith(
        tuple("=+-@")
    )


class CoercedNameIndex:
    """An index of names by the value that a spreadsheet coerces them to."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_value: dict[Decimal | str, list[str]] = {}
        for name in names:
            self.add_name(name)

    def add_name(self, name: str) -> None:
        if name not in (equivalent_names := self._by_value.setdefault(_coerce_cell(name), [])):
            equivalent_names.append(name)

    def find_equivalents(self, text: str) -> list[str]:
        """Return the names that a spreadsheet treats as equal to `text`."""
        return self._by_value.get(_coerce_cell(text), [])


class ContentHash(NamedTuple):
    """The `hash` cell: `DIGEST`, or `DIGEST-N` if N images of the dataset have these pixels.

    N distinguishes a deleted duplicate from a renamed image, so that a `drop` decision is never
    transferred to the original.
    """

    digest: str
    image_count: int = 1

    @classmethod
    def parse(cls, text: str) -> "ContentHash":
        digest, _, image_count = text.partition("-")
        return cls(digest, int(image_count or 1))

    def __str__(self) -> str:
        return self.digest if self.image_count == 1 else f"{self.digest}-{self.image_count}"


class Decision(NamedTuple):
    """One line of a corrections file. The field names are its column names."""

    id: str
    label: str  # at the time of the review
    action: str
    new_label: str
    hash: str  # a ContentHash, or empty if the decision is not bound to content
    given_in: str  # the file and line
    round: int  # index of the corrections file in a study; later rounds override earlier ones

    @property
    def has_unique_hash(self) -> bool:
        return bool(self.hash) and ContentHash.parse(self.hash).image_count == 1


def _read_nonblank_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines of `path` that have content, each with its 1-based line number."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path.name}: its text is not UTF-8; save it as CSV UTF-8") from None
    return [
        (line_number, line)
        for line_number, line in enumerate(text.split("\n"), 1)
        if line.strip(' ,;\t"')
    ]


def _parse_decision(values: list[str], location: str) -> Decision:
    """Validate and parse `values`, ordered like `Decision._fields`, from the line `location`."""
    image_id, label, action, new_label, content_hash, given_in, round_text = values
    location = given_in or location
    action = action.lower()
    if action not in ("keep", "drop", "undo") and not (action in ("relabel", "new") and new_label):
        raise InputError(
            f"{location}: the action must be keep, drop, or relabel with a new_label; "
            f"got action={action!r}, new_label={new_label!r}"
        )
    if not _HASH_PATTERN.fullmatch(content_hash := content_hash.strip().lower()):
        raise InputError(
            f"{location}: `hash` must be empty or as the review wrote it; got {content_hash!r}"
        )
    round_index = int(round_text) if round_text.isdecimal() else 0
    return Decision(image_id, label, action, new_label, content_hash, location, round_index)


def read_decisions(path: Path) -> list[Decision]:
    lines = _read_nonblank_lines(path)
    delimiter, _ = find_delimiter([line for _, line in lines[:SAMPLE_LINE_COUNT]] or [""])
    rows = [(line_number, split_cells(line, delimiter)) for line_number, line in lines]
    for header_index, (_, names) in enumerate(rows):
        columns = [find_column(names, None, [name], path.name) for name in Decision._fields]
        if columns[0] is not None and columns[2] is not None:
            return [
                _parse_decision(
                    [
                        ""
                        if column is None or column >= len(row)
                        else normalise_nfc(unescape_cell(row[column]))
                        for column in columns
                    ],
                    f"{path.name}, line {line_number}",
                )
                for line_number, row in rows[header_index + 1 :]
            ]
    raise InputError(f"{path.name}: expected the header id,label,action,new_label; found none")


def merge_decisions(earlier: list[Decision], later: list[Decision]) -> list[Decision]:
    """Concatenate `earlier` and `later`, omitting repeats so that reapplying a file is a no-op."""
    latest_by_id = {decision.id: decision for decision in earlier}
    latest_by_hash = {decision.hash: decision for decision in earlier}
    decision_counts = Counter(image_id for image_id, *_ in {decision[:4] for decision in later})

    def is_repeated(decision: Decision) -> bool:
        latest = latest_by_id.get(decision.id)
        if latest is None or latest[:4] != decision[:4] or decision_counts[decision.id] > 1:
            return False
        if not decision.hash:  # a repeated file without hashes keeps its first binding
            return True
        if not decision.has_unique_hash:
            return latest.hash == decision.hash
        return latest_by_hash.get(decision.hash) is latest

    first_round = 1 + max((decision.round for decision in earlier), default=0)
    return earlier + [
        decision._replace(round=first_round + decision.round)
        for decision in later
        if not is_repeated(decision)
    ]


def _escape_formula(cell: str) -> str:
    return cell if unescape_cell(f"'{cell}") != cell else f"'{cell}"


def format_decisions_csv(decisions: list[Decision]) -> str:
    """Return `decisions` as CSV with formulas escaped, and a BOM so that Excel reads UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(Decision._fields)
    writer.writerows([_escape_formula(str(cell)) for cell in decision] for decision in decisions)
    return "\ufeff" + text.getvalue()


class ImageMismatchError(InputError):
    """The images of some decisions changed, so applying them could alter other images."""


class DecisionMatches(NamedTuple):
    rows: list[int | None]  # one per decision; None if its image is not in the dataset
    moved: list[Decision]  # decisions whose image now has another id


def _find_rows_by_id(decisions: Sequence[Decision], ids: Sequence[str]) -> list[int | None]:
    """Return each decision's row in `ids`, or None if its id is missing or ambiguous."""
    rows_by_id = {normalise_nfc(image_id): row for row, image_id in enumerate(ids)}
    rows = [rows_by_id.get(decision.id) for decision in decisions]
    id_index = CoercedNameIndex(rows_by_id if None in rows else ())
    for index, decision in enumerate(decisions):
        if rows[index] is not None:
            continue
        candidate_ids = [
            candidate
            for candidate in id_index.find_equivalents(decision.id)
            if is_lossless_coercion(decision.id, candidate)
        ]
        if len(candidate_ids) == 1:
            rows[index] = rows_by_id[candidate_ids[0]]
        elif not decision.hash and (candidate_ids or is_lossy_coercion(decision.id)):
            raise InputError(
                f"{decision.given_in}: a spreadsheet seems to have changed the id "
                f"{decision.id!r}; enter it again in a column formatted as text"
            )
    return rows


def bind_decisions(
    decisions: Sequence[Decision], ids: Sequence[str], hashes: Sequence[str]
) -> list[Decision]:
    """Return `decisions` with each empty hash set to that of the image with the same id."""
    return [
        decision if decision.hash or row is None else decision._replace(hash=hashes[row])
        for decision, row in zip(decisions, _find_rows_by_id(decisions, ids), strict=True)
    ]


def _find_moved_row(decision: Decision, candidates: list[int], labels: Sequence[str]) -> int | None:
    """Return the row of the decision's image among `candidates`, or None if it is ambiguous."""
    if len(candidates) < ContentHash.parse(decision.hash).image_count:
        return None  # the image may have been deleted while its duplicates remain
    if len(candidates) > 1:
        candidates = [
            row for row in candidates if is_possible_coercion(decision.label, labels[row])
        ]
    return candidates[0] if len(candidates) == 1 else None


def _raise_mismatch(mismatches: Sequence[tuple[Decision, str]]) -> None:
    lines = [f"{decision.given_in} ({decision.id}: {cause})" for decision, cause in mismatches]
    if (unlisted_count := len(lines) - _MAX_LISTED_LINES) > 0:
        lines[_MAX_LISTED_LINES:] = [f"and {unlisted_count:,} more"]
    raise ImageMismatchError(
        f"corrections that match no single image ({len(mismatches):,}): {'; '.join(lines)}. "
        "Delete each line, or set its `id` to the intended image and empty its `hash`"
    )


def match_decisions(
    decisions: Sequence[Decision], ids: Sequence[str], labels: Sequence[str], hashes: Sequence[str]
) -> DecisionMatches:
    """Match `decisions` to the rows of a dataset with these `ids`, source `labels` and `hashes`.

    Raises:
        ImageMismatchError: An id now has other pixels and the reviewed image cannot be found, or
            several images could be the reviewed one. A later `undo` of the id prevents this.
    """
    matches = DecisionMatches(_find_rows_by_id(decisions, ids), [])
    rows_by_digest = defaultdict(list)
    digests = [ContentHash.parse(text).digest for text in hashes]
    for row, digest in enumerate(digests):
        rows_by_digest[digest].append(row)
    undo_rounds = {
        decision.id: decision.round for decision in decisions if decision.action == "undo"
    }
    mismatches = []
    for index, decision in enumerate(decisions):
        if not decision.hash:
            continue
        id_row = matches.rows[index]
        expected = ContentHash.parse(decision.hash)
        candidates = rows_by_digest[expected.digest]
        has_same_pixels = id_row is not None and digests[id_row] == expected.digest
        # Deleting a row shifts its id to the next row, which may be its duplicate.
        may_be_duplicate = len(candidates) < expected.image_count and not is_file_id(decision.id)
        if has_same_pixels and not may_be_duplicate:
            continue
        matches.rows[index] = _find_moved_row(decision, candidates, labels)
        if matches.rows[index] is not None:
            matches.moved.append(decision)
        elif undo_rounds.get(decision.id, -1) >= decision.round:
            continue
        elif len(candidates) >= expected.image_count:
            mismatches.append((decision, f"{len(candidates):,} other ids have its pixels"))
        elif has_same_pixels:
            mismatches.append((decision, "it or one of its copies was deleted"))
        elif id_row is not None:
            mismatches.append((decision, "the id now has other pixels"))
    if mismatches:
        _raise_mismatch(mismatches)
    return matches


class CorrectionSummary(NamedTuple):
    note: str
    warnings: list[str]  # about decisions whose image has a new id or is missing


def _resolve_new_label(decision: Decision, classes: CoercedNameIndex) -> str:
    """Return the class that `decision.new_label` refers to, reversing spreadsheet coercion."""
    text = decision.new_label
    similar_names = classes.find_equivalents(text)
    if text in similar_names or decision.action == "new":
        return text
    if len(similar_names) == 1 and is_lossless_coercion(text, similar_names[0]):
        return similar_names[0]
    if similar_names or has_coerced_form(text):
        cause = (
            f"resembles {' and '.join(map(repr, similar_names))}"
            if similar_names
            else "appears to be reformatted by a spreadsheet"
        )
        raise InputError(
            f"{decision.given_in}: no class is called {text!r}, which {cause}; "
            "set `new_label` to the exact class name, or set `action` to `new` to create a class"
        )
    return text


def _check_any_decision_matches(
    decisions: list[Decision], rows: list[int | None], path: Path
) -> None:
    """Raise InputError if no decision of the latest round matches a row of the dataset."""
    latest_indices = [
        index for index, decision in enumerate(decisions) if decision.round == decisions[-1].round
    ]
    if all(decisions[index].hash and decisions[index].action == "drop" for index in latest_indices):
        return  # dropped images are often deleted afterwards
    if all(rows[index] is None for index in latest_indices):
        first_decision = decisions[latest_indices[0]]
        file_name = first_decision.given_in.rpartition(", line")[0] or path.name
        raise InputError(
            f"{file_name}: none of its ids, such as {first_decision.id}, is in this set; "
            f"omit the file, or remove its lines from {path}"
        )


def apply_corrections(
    records: pd.DataFrame,
    path: Path,
    merged_classes: Mapping[str, str | None],
    reference_classes: Sequence[str] = (),
    hashes: Sequence[str] = (),
) -> CorrectionSummary:
    """Apply the decisions in `path` to the `label` and `correction` columns of `records`.

    Args:
        records: One row per image, with `id`, `label` and `correction`; modified in place.
        path: The corrections file.
        merged_classes: Old to new name of each class merged since the review; decisions use it.
        reference_classes: Classes of a reference dataset, which are not reported as new.
        hashes: The content hash of each row.
    """
    decisions = sorted(read_decisions(path), key=lambda decision: decision.round)
    source_labels = records["label"].tolist()
    applied_actions = records["correction"].tolist()
    rows, moved = match_decisions(decisions, records["id"].tolist(), source_labels, hashes)
    _check_any_decision_matches(decisions, rows, path)
    merge_targets = {
        normalise_nfc(old_name): new_name or ""
        for old_name, new_name in merged_classes.items()
        if old_name not in merged_classes.values()
    }
    labels_by_name = {
        normalise_nfc(label): label for label in [*reference_classes, *set(source_labels)] if label
    } | merge_targets
    declared_classes = [decision.new_label for decision in decisions if decision.action == "new"]
    classes = CoercedNameIndex([*labels_by_name, *declared_classes])

    def is_reviewed_label(decision: Decision, label: str) -> bool:
        names = [
            normalise_nfc(label),
            *(old_name for old_name, new_name in merge_targets.items() if new_name == label),
        ]
        return any(is_possible_coercion(decision.label, name) for name in names)

    labels = list(source_labels)
    applied_rounds: dict[int, int] = {}
    last_rounds = {row: decision.round for row, decision in zip(rows, decisions, strict=True)}
    for row, decision in zip(rows, decisions, strict=True):
        if row is None:
            continue
        action = decision.action.replace("new", "relabel")
        result_label = ""
        if action == "relabel":
            classes.add_name(class_name := _resolve_new_label(decision, classes))
            result_label = labels_by_name.get(class_name, class_name)
        elif action == "undo":
            action = ""
            result_label = source_labels[row]
        elif action == "keep":
            result_label = source_labels[row]
            if (
                decision.label
                and not is_reviewed_label(decision, result_label)
                and is_reviewed_label(decision, labels[row])
            ):
                # The reviewer saw the corrected label, so `keep` confirms the earlier correction.
                action = applied_actions[row]
                result_label = labels[row]
        if applied_rounds.get(row) == decision.round and labels[row] != result_label:
            raise InputError(
                f"{decision.given_in}: an earlier line has a conflicting decision for {decision.id}"
            )
        # Row ids shift when a source is edited; a mismatch of the reviewed label detects that.
        is_checked = decision.label and source_labels[row] and decision.round == last_rounds[row]
        is_fixed_in_source = action == "relabel" and source_labels[row] == result_label
        is_label_irrelevant = decision.has_unique_hash and decision.action in ("drop", "undo")
        if is_checked and not (
            is_fixed_in_source
            or is_label_irrelevant
            or is_reviewed_label(decision, source_labels[row])
            or is_reviewed_label(decision, labels[row])
        ):
            raise InputError(
                f"{decision.given_in}: {decision.id} was reviewed as {decision.label!r} but is now "
                f"{source_labels[row]!r}; if it is still the same image, clear the line's `label`"
            )
        labels[row] = result_label
        applied_actions[row] = action
        applied_rounds[row] = decision.round
    records["label"] = labels
    records["correction"] = applied_actions
    unmatched = [
        decision
        for row, decision in zip(rows, decisions, strict=True)
        if row is None and decision.action != "undo"
    ]
    warnings = [
        _format_warning(affected, text)
        for affected, text in [
            (moved, "Corrections that followed their image to another id"),
            (unmatched, "Corrections that were not applied, since their image is not in the set"),
        ]
        if affected
    ]
    return CorrectionSummary(
        _format_summary(
            applied_actions, sorted(set(labels) - {*source_labels, *reference_classes, ""})
        ),
        warnings,
    )


def _format_warning(decisions: list[Decision], text: str) -> str:
    image_count = len({decision.id for decision in decisions})
    return f"{text}: {image_count:,}, such as {decisions[0].id} ({decisions[0].given_in})."


def _format_summary(applied_actions: list[str], new_classes: list[str]) -> str:
    counts = ", ".join(
        f"{applied_actions.count(action):,} {action}" for action in ("keep", "relabel", "drop")
    )
    note = f"Applied the corrections: {counts}."
    if new_classes:
        ellipsis = ", ..." if len(new_classes) > _MAX_LISTED_CLASSES else ""
        note += f" New classes: {', '.join(new_classes[:_MAX_LISTED_CLASSES])}{ellipsis}."
    return note
