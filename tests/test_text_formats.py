import csv

import numpy as np
import pandas as pd
import pytest

import files
from glyphscope import InputError, load
from glyphscope.tables import read_table, write_table

EDGE_CASE_LABELS = [
    "NA",
    "null",
    "007",
    "7",
    "a",
    "A",
    "=",
    "-",
    "/",
    "$",
    "<b>",
    "あ",
    "ক",
    ",",
    '"',
    "#",
]

VARIATIONS = {
    "clean": lambda lines: lines,
    "no header": lambda lines: lines[1:],
    "semicolons": lambda lines: [line.replace(",", ";") for line in lines],
    "tabs": lambda lines: [line.replace(",", "\t") for line in lines[1:]],
    "spaces": lambda lines: [" " + line.replace(",", "  ") for line in lines[1:]],
    "padded": lambda lines: [line.replace(",", ", ") for line in lines],
    "quoted": lambda lines: ['"' + line.replace(",", '","') + '"' for line in lines],
    "trailing comma": lambda lines: [line + "," for line in lines],
    "blank rows": lambda lines: ["", *lines[:9], "", "," * 784, *lines[9:], ""],
    "title": lambda lines: ["Digits, batch 3", *lines],
    "padded title, no header": lambda lines: ["Digits" + "," * 784, *lines[1:]],
    "capitals": lambda lines: [lines[0].upper(), *lines[1:]],
    "commented header": lambda lines: ["# " + lines[0], *lines[1:]],
    "numbered header": lambda lines: [",".join(map(str, range(785))), *lines[1:]],
    "index": lambda lines: [f"{row - 1 if row else ''},{line}" for row, line in enumerate(lines)],
    "index, no header": lambda lines: [f"{row},{line}" for row, line in enumerate(lines[1:])],
    "row names": lambda lines: [lines[0]] + [f"{r + 1},{line}" for r, line in enumerate(lines[1:])],
    "decimal commas": lambda lines: [line.replace(",", ",0;") + ",0" for line in lines[1:]],
}


@pytest.mark.slow
@pytest.mark.parametrize("is_label_last", [False, True])
@pytest.mark.parametrize("variation", VARIATIONS)
def test_csv_dialects_load_identically(
    tmp_path, small_dataset, assert_loads_small_dataset, variation, is_label_last
):
    lines = VARIATIONS[variation](files.make_csv_lines(*small_dataset, is_label_last=is_label_last))
    assert_loads_small_dataset(files.write_lines(tmp_path / "set.csv", lines))


def test_pixel_columns_are_sorted_numerically(tmp_path, small_dataset, assert_loads_small_dataset):
    table = pd.read_csv(files.write_lines(tmp_path / "a.csv", files.make_csv_lines(*small_dataset)))
    table.sort_index(axis=1).to_csv(tmp_path / "a.csv", index=False)
    assert_loads_small_dataset(tmp_path / "a.csv")


def test_thousands_separators_in_labels_are_preserved(tmp_path, small_dataset):
    np.save(tmp_path / "x.npy", small_dataset[0])
    labels = files.write_lines(tmp_path / "truth.csv", ["label", *['"1,000"', '"5,000"'] * 60])
    assert set(load(tmp_path / "x.npy", labels=labels).labels) == {"1,000", "5,000"}


def test_bom_and_crlf_are_accepted(tmp_path, small_dataset, assert_loads_small_dataset):
    assert_loads_small_dataset(
        files.write_lines(
            tmp_path / "set.csv", files.make_csv_lines(*small_dataset), "\r\n", "utf-8-sig"
        )
    )


def test_numpy_savetxt_output_loads(tmp_path, small_dataset, assert_loads_small_dataset):
    np.savetxt(
        tmp_path / "set.txt",
        np.column_stack([small_dataset[1], small_dataset[0].reshape(120, -1) / 255]),
    )
    assert_loads_small_dataset(tmp_path / "set.txt")


def test_label_and_group_columns_are_selected_by_name(
    tmp_path, small_dataset, assert_loads_small_dataset
):
    table = pd.DataFrame(small_dataset[0].reshape(120, -1)).add_prefix("p")
    table.assign(truth=small_dataset[1], hand=small_dataset[1] % 3).to_csv(
        tmp_path / "set.csv", index=False
    )
    assert set(
        assert_loads_small_dataset(tmp_path / "set.csv", labels="Truth", groups="hand").groups
    ) == set("012")
    with pytest.raises(InputError, match="`truht` is neither a file nor a column"):
        load(tmp_path / "set.csv", labels="truht")


def test_ambiguous_or_missing_label_error_includes_setting(tmp_path, small_dataset):
    noise = np.random.default_rng(0).integers(10, size=(200, 65))
    np.savetxt(tmp_path / "noise.csv", noise, "%d", ",")
    with pytest.raises(InputError, match="`labels: first` or `labels: last`"):
        load(tmp_path / "noise.csv")
    assert load(tmp_path / "noise.csv", labels="last").labels.tolist() == list(
        map(str, noise[:, -1])
    )
    np.savetxt(tmp_path / "bare.csv", small_dataset[0].reshape(120, -1), "%d", ",")
    with pytest.raises(InputError, match="no labels.*`labels:`"):
        load(tmp_path / "bare.csv")


@pytest.mark.slow
@pytest.mark.parametrize("line", [1, 30, 100])
@pytest.mark.parametrize("corrupt_line", [lambda text: text[:700], lambda text: text + "x"])
def test_malformed_line_error_includes_line_number(tmp_path, small_dataset, line, corrupt_line):
    lines = files.make_csv_lines(*small_dataset)
    lines[line] = corrupt_line(lines[line])
    with pytest.raises(InputError, match=f"set.csv, line {line + 1}\\b"):
        load(files.write_lines(tmp_path / "set.csv", lines))


def test_non_utf8_text_is_rejected(tmp_path, small_dataset):
    with pytest.raises(InputError, match="UTF-8"):
        load(
            files.write_lines(
                tmp_path / "set.csv", files.make_csv_lines(*small_dataset), encoding="utf-16"
            )
        )


def test_labels_are_preserved_as_strings(tmp_path, small_dataset):
    labels = (EDGE_CASE_LABELS * 8)[:120]
    with (tmp_path / "set.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [label, *image.flat] for label, image in zip(labels, small_dataset[0], strict=True)
        )
    assert load(tmp_path / "set.csv").labels.tolist() == labels


def test_tables_round_trip_labels_and_escape_formulas(tmp_path):
    labels = [*EDGE_CASE_LABELS, "=1+1", "'=1+1", "@SUM(A1)", "-2+3", "-1", "'-1", "+x"]
    write_table(pd.DataFrame({"label": labels, "count": 1}), tmp_path / "table.csv")
    assert read_table(tmp_path / "table.csv")["label"].tolist() == labels
    cells = pd.read_csv(tmp_path / "table.csv", dtype=str, keep_default_na=False)["label"]
    assert {cell for cell in cells if cell[0] in "=+-@"} == {"=", "-", "-1"}


MANIFESTS = {
    "clean": lambda rows: ["path,label,group", *map(",".join, rows)],
    "a row of units, and floats": lambda rows: (
        ["path,label,group", "-,-,-"] + [f"{p},{y}.0,{g}" for p, y, g in rows]
    ),
    "no header": lambda rows: list(map("\t".join, rows)),
    "title, other names": lambda rows: [
        "Scans, May",
        "",
        "File Name;Class;Writer",
        *map(";".join, rows),
    ],
    "reordered, with notes": lambda rows: (
        ["Writer,note,Label,scan"] + [f'{g},"a, b",{y},{p}' for p, y, g in rows]
    ),
    "windows": lambda rows: (
        ["path, label, group"] + [", ".join(row).replace("/", "\\") for row in rows]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", MANIFESTS)
def test_manifest_layouts_load_identically(
    tmp_path, small_dataset, assert_loads_small_dataset, layout
):
    rows = [
        (f"scans/{row}.png", str(label), f"w{row % 4}")
        for row, label in enumerate(small_dataset[1])
    ]
    files.write_images(tmp_path, small_dataset[0], [row[0] for row in rows])
    manifest = files.write_lines(
        tmp_path / "list.csv", MANIFESTS[layout](rows), "\r\n", "utf-8-sig"
    )
    for glyphs in (
        assert_loads_small_dataset(manifest),
        assert_loads_small_dataset(tmp_path),
        assert_loads_small_dataset(tmp_path / "scans", labels=manifest),
    ):
        assert glyphs.groups.tolist() == [row[2] for row in rows]


def test_label_file_is_paired_by_row_order(tmp_path, small_dataset, assert_loads_small_dataset):
    np.save(tmp_path / "x.npy", small_dataset[0])
    labels = files.write_lines(tmp_path / "truth.txt", map(str, small_dataset[1]))
    groups = files.write_lines(
        tmp_path / "hands.txt", ["writer", *(f"Hand {n % 2}" for n in range(120))]
    )
    assert set(
        assert_loads_small_dataset(tmp_path / "x.npy", labels=labels, groups=groups).groups
    ) == {
        "Hand 0",
        "Hand 1",
    }
    with pytest.raises(InputError, match="119 entries for 120"):
        load(tmp_path / "x.npy", labels=files.write_lines(labels, map(str, small_dataset[1][1:])))
