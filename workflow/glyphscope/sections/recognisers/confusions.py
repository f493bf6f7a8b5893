"""Galleries of a recogniser's errors: by confusion, by class and by group."""

import pandas as pd

from glyphscope.report.formatting import format_percent
from glyphscope.report.parts import MAX_GALLERY_COUNT, Gallery, Line, Listing, Matrix

PREDICTION_NOTE_TEMPLATE = "read as {predicted}"
_MAX_MATRIX_CLASSES = 16
_MAX_MATRIX_LABEL_LENGTH = 8  # characters
_MAX_LISTING_LINES = 1000


def make_error_listing(
    title: str, errors: pd.DataFrame, misclassified: pd.DataFrame, table: str, image_table: str
) -> Listing:
    """List the classes or groups in the first column of `errors`, by descending error.

    `table` and `image_table` name the tables that `errors` and `misclassified` come from.
    """
    key = errors.columns[0]
    ranked = errors[errors["error"] > 0].sort_values("error", ascending=False, kind="stable")
    members = misclassified.groupby(key).indices
    lines = []
    for name, size, error in (
        ranked[[key, "count", "error"]].head(_MAX_LISTING_LINES).itertuples(index=False)
    ):
        images = misclassified.iloc[members.get(name, [])]
        gallery = Gallery.from_table(
            f"Misread images of {name}", images, image_table, PREDICTION_NOTE_TEMPLATE
        )
        lines.append(Line([name, f"{size:,}", format_percent(error)], gallery, error))
    columns = ["class" if key == "label" else "writer", "images", "misread"]
    return Listing(title, columns, lines, len(ranked), table)


def make_confusion_view(
    misclassified: pd.DataFrame, classes: list[str], table: str, image_table: str
) -> Matrix | Listing:
    """Return a matrix if few classes with short names are confused, and otherwise a listing."""
    indices_by_pair = misclassified.groupby(["label", "predicted"]).indices
    pairs = sorted(indices_by_pair.items(), key=lambda item: -len(item[1]))
    cells = {
        (label, predicted): Gallery.from_table(
            f"{label} read as {predicted}",
            misclassified.iloc[indices],
            image_table,
            PREDICTION_NOTE_TEMPLATE,
            classes=(label, predicted),
        )
        for (label, predicted), indices in pairs[: max(MAX_GALLERY_COUNT, _MAX_MATRIX_CLASSES**2)]
    }
    names = {name for pair in cells for name in pair}
    if 0 < len(names) <= _MAX_MATRIX_CLASSES and max(map(len, names)) <= _MAX_MATRIX_LABEL_LENGTH:
        class_names = [name for name in classes if name in names]
        return Matrix([*class_names, *sorted(names.difference(class_names))], cells)
    lines = [
        Line([gallery.title, f"{gallery.total:,}"], gallery, gallery.total)
        for gallery in cells.values()
    ]
    return Listing("Confusions", ["confusion", "images"], lines, len(pairs), table)
