"""`glyphscope check`: limits, exit statuses, baselines, and agreement with the audit."""

import argparse
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import files
import glyphscope
import studies
from glyphscope.check.baseline import BASELINE_COLUMNS, compare_with_baseline, read_baseline
from glyphscope.check.limits import LIMIT_OPTIONS, Limit, format_option_name, parse_limits
from glyphscope.cli.check import add_check_parser, execute_check
from glyphscope.errors import InputError

NO_ANALYSES = ["--max-wrong-labels=off", "--max-systematic-errors=off", "--max-junk=off"]
BASELINE_ONLY = [*NO_ANALYSES, "--max-leaks=off"]
CHANGE_IDS = ["added", "removed", "relabelled", "moved", "moved_into_test"]


def parse_arguments(*arguments):
    parser = add_check_parser(argparse.ArgumentParser().add_subparsers())
    return parser.parse_args(list(map(str, arguments)), argparse.Namespace(passed=[]))


@pytest.fixture
def run_check(capsys):
    """A function that returns the exit status, and the JSON output's checks by id."""

    def run_command(*arguments):
        exit_status = execute_check(parse_arguments(*arguments, "--json", "--cores=1"))
        output = json.loads(capsys.readouterr().out)
        assert output["passed"] == (exit_status == 0)
        return exit_status, {check["id"]: check for check in output["checks"]}

    return run_command


def write_split_directories(directory, images, labels):
    names = [
        f"{'train' if row % 4 else 'test'}/{label}/image{row}.png"
        for row, label in enumerate(labels)
    ]
    return files.write_images(directory, images, names)


@pytest.fixture
def scans(tmp_path, small_dataset):
    return write_split_directories(tmp_path / "scans", *small_dataset)


def get_change_counts(checks):
    return [checks[check_id]["count"] for check_id in CHANGE_IDS]


def apply_changes(directory):
    """Rename one image, remove one, relabel one and move one into test."""
    paths = sorted(directory.glob("train/3/*.png"))
    paths[0].rename(directory / "train/3/renamed.png")
    paths[1].unlink()
    paths[2].rename(directory / "train/5/relabelled.png")
    paths[3].rename(directory / "test/3/moved.png")


@pytest.mark.parametrize(
    ("text", "total", "expected"),
    [
        ("0", 50, 0),
        ("5", 2, 5),
        ("1%", 199, 1),
        ("29%", 100, 29),
        (".5%", 200, 1),
        ("off", 9, None),
    ],
)
def test_limit_is_a_count_or_an_exact_percentage(text, total, expected):
    assert parse_limits({"junk": text}, False)["junk"].get_max_count(total) == expected


@pytest.mark.parametrize("text", ["0.01", "-1", "101%", "nan%", "", "1 %"])
def test_ambiguous_or_invalid_limit_is_rejected(text):
    with pytest.raises(InputError, match="--max-junk takes"):
        parse_limits({"junk": text}, False)


def test_baseline_limit_requires_a_baseline():
    with pytest.raises(InputError, match="requires --baseline"):
        parse_limits({"removed": "0"}, False)
    assert parse_limits({"removed": "0"}, True)["removed"] == Limit("0", is_explicit=True)


@pytest.mark.slow
def test_planted_faults_fail_with_the_counts_of_the_audit(tmp_path, mnist_arrays, run_check):
    images, labels = (array[:400].copy() for array in mnist_arrays)
    data = write_split_directories(tmp_path / "data", images, labels)
    assert run_check(data, "--max-wrong-labels=2%")[0] == 0

    for path in sorted(data.glob("train/1/*"))[:15]:
        path.rename(data / "train/0" / path.name)
    for path in sorted(data.glob("train/4/*"))[:3]:
        shutil.copy(path, data / "test/4")
    files.write_images(data, 0 * images[:5], [f"train/{row}/blank.png" for row in range(5)])
    (data / "train/2/empty.png").touch()
    snapshot = studies.snapshot_directory(tmp_path)
    exit_status, checks = run_check(data)
    assert exit_status == 3
    assert studies.snapshot_directory(tmp_path) == snapshot

    with pytest.warns(UserWarning, match="skipped"):
        glyphs = glyphscope.load(data)
    tables = glyphscope.audit(glyphs, analyses=["suspects", "leakage"], threads=1).tables
    expected_counts = {
        "leaks": tables["part_errors"]["with_copy"].item(),
        "wrong_labels": round(tables["label_noise"]["estimate"].item()),
        "systematic_errors": tables["systematic_errors"]["count"].sum(),
        "junk": (tables["suspects"]["kind"] == "junk").sum(),
        "unreadable": len(tables["skipped"]),
    }
    exceeded_counts = {
        check_id: check["count"]
        for check_id, check in checks.items()
        if check["status"] == "exceeded"
    }
    assert exceeded_counts == expected_counts
    assert [exceeded_counts[name] for name in ("leaks", "junk", "unreadable")] == [3, 5, 1]
    assert checks["unreadable"]["examples"][0]["id"] == "train/2/empty.png"

    options = [f"{format_option_name(name)}={count}" for name, count in expected_counts.items()]
    assert execute_check(parse_arguments(data, "--cores=1", *options)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [1, 10])
def test_labels_that_cannot_be_checked_fail(tmp_path, small_dataset, capsys, class_count):
    labels = np.random.default_rng(0).integers(class_count, size=120)
    data = files.write_npz(tmp_path / "data.npz", small_dataset[0], labels)
    assert execute_check(parse_arguments(data, "--cores=1")) == 3
    output = capsys.readouterr().out
    assert "NOT RUN wrong labels" in output
    assert "Could not check: --max-wrong-labels" in output


def test_explicit_leak_limit_fails_without_splits(tmp_path, small_dataset, run_check):
    data = files.write_npz(tmp_path / "data.npz", *small_dataset)
    exit_status, checks = run_check(data, *NO_ANALYSES)
    assert (exit_status, checks["leaks"]["status"]) == (0, "not_applicable")
    exit_status, checks = run_check(data, *NO_ANALYSES, "--max-leaks=0")
    assert (exit_status, checks["leaks"]["status"]) == (3, "not_possible")


def test_groups_that_span_splits_fail(tmp_path, small_dataset, run_check):
    images, labels = small_dataset
    names = [
        f"{'train' if row % 4 else 'test'}/{label}/w{row % 8 if row else 1}_{row}.png"
        for row, label in enumerate(labels)
    ]
    data = files.write_images(tmp_path / "data", images, names)
    exit_status, checks = run_check(data, "--groups", "{group}_*.png", *BASELINE_ONLY)
    assert (exit_status, checks["group_leaks"]["count"]) == (3, 1)
    assert checks["group_leaks"]["examples"][0]["id"] == names[0]


def test_written_baseline_matches_by_content(tmp_path, scans, run_check):
    baseline = tmp_path / "baseline.csv"
    run_check(scans, "--write-baseline", baseline, *BASELINE_ONLY)
    options = [scans, "--baseline", baseline, *BASELINE_ONLY]
    for index, path in enumerate(sorted(scans.glob("*/*/*"), reverse=True)):
        path.rename(path.with_name(f"{index}.png"))
    exit_status, checks = run_check(*options)
    assert (exit_status, get_change_counts(checks)) == (0, [0, 0, 0, 0, 0])

    apply_changes(scans)
    original_bytes = baseline.read_bytes()
    exit_status, checks = run_check(*options, "--write-baseline", baseline)
    assert (exit_status, get_change_counts(checks)) == (3, [0, 1, 1, 1, 1])
    assert baseline.read_bytes() == original_bytes
    assert run_check(*options, "--max-moved-into-test=1")[0] == 0

    for split in "train", "test":
        (scans / split / "7").rename(scans / split / "seven")
    exit_status, checks = run_check(*options, "--max-moved-into-test=1")
    assert (exit_status, checks["relabelled"]["status"]) == (3, "exceeded")


@pytest.fixture(scope="module")
def exported_study(tmp_path_factory, small_dataset):
    """A source, and its export with a correction, a dropped image and a new split."""
    directory = tmp_path_factory.mktemp("exported")
    source = write_split_directories(directory / "source", *small_dataset)
    corrections = files.write_lines(
        directory / "corrections.csv",
        [
            "id,label,action,new_label",
            "train/0/image1.png,0,relabel,6",
            "train/0/image2.png,0,drop,",
        ],
    )
    glyphs = glyphscope.load(source, corrections=corrections)
    glyphscope.export(glyphs, directory / "export", split="60/40")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("data_name", ["source", "export", "copy"])
def test_manifest_is_a_baseline_of_the_export_and_its_source(
    tmp_path, exported_study, run_check, version, data_name
):
    directory = shutil.copytree(exported_study, tmp_path / "study")
    manifest_path = directory / "export/manifest.csv"
    if version == 1:
        manifest = pd.read_csv(manifest_path, dtype=str)
        manifest.loc[:, :"source"].to_csv(manifest_path, index=False)
    shutil.copytree(directory / "export", directory / "copy")
    options = [directory / data_name, "--baseline", manifest_path, *BASELINE_ONLY]
    exit_status, checks = run_check(*options)
    assert (exit_status, get_change_counts(checks)) == (0, [0, 0, 0, 0, 0])
    apply_changes(directory / data_name)
    exit_status, checks = run_check(*options)
    assert (exit_status, get_change_counts(checks)) == (3, [0, 1, 1, 1, 1])
    assert checks["unreadable"]["count"] == 0


def test_corrections_are_not_changes_to_the_source(exported_study, run_check):
    exit_status, checks = run_check(
        exported_study / "source",
        *("--baseline", exported_study / "export/manifest.csv"),
        *("--corrections", exported_study / "corrections.csv") * 2,
        *BASELINE_ONLY,
    )
    assert (exit_status, get_change_counts(checks)) == (0, [0, 0, 0, 0, 0])
    assert checks["relabelled"]["total"] == 119


def test_move_that_a_baseline_without_hashes_cannot_exclude_fails(
    tmp_path, exported_study, run_check
):
    data = shutil.copytree(exported_study / "export", tmp_path / "data")
    manifest = pd.read_csv(data / "manifest.csv", dtype=str)
    manifest.loc[:, :"source"].to_csv(tmp_path / "manifest.csv", index=False)
    apply_changes(data)
    exit_status, checks = run_check(data, "--baseline", tmp_path / "manifest.csv", *BASELINE_ONLY)
    assert (exit_status, checks["moved_into_test"]["status"]) == (3, "not_possible")


def test_equal_images_keep_their_labels_and_splits_when_rows_shift(tmp_path):
    rows = [("a", "train", "x"), ("a", "train", "y"), ("b", "test", "y"), ("b", "train", "z")]

    def make_table(table_rows):
        numbered_rows = [(f"data.npz:{index}", *row) for index, row in enumerate(table_rows)]
        return pd.DataFrame(numbered_rows, columns=BASELINE_COLUMNS)

    images = make_table([("b", "test", "new"), *rows[:0:-1]])
    comparison = compare_with_baseline(images, make_table(rows), tmp_path, tmp_path)
    assert comparison.added["hash"].tolist() == ["new"]
    assert comparison.removed["hash"].tolist() == ["x"]
    assert comparison.relabelled.empty
    assert comparison.moved.empty


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is not an export's manifest"),
        (b"\xff\xfe\x00", "is not an export's manifest"),
        (b"file,label\na.png,1\n", "its columns are file, label"),
        (b"id,label,split,hash\n", "lists no images"),
        (b"id,label,split,hash\na.png,1,holdout,px0\n", "has the split 'holdout'"),
        (b"id,label,split,hash\na.png,1,test,px0\n", "no image of"),
    ],
)
def test_invalid_baseline_is_rejected(tmp_path, scans, contents, message):
    (tmp_path / "baseline.csv").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        execute_check(parse_arguments(scans, "--baseline", tmp_path / "baseline.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "ID;Label;Split;Hash\r\na.png;07;test;px0\r\n;;;\r\n",
        "id, label, split, hash,\na.png, 07, test, px0,\n",
        "hash\tnote\tsplit\tlabel\tid\npx0\tseen\ttest\t07\ta.png\n",
    ],
)
def test_baseline_is_read_after_a_spreadsheet_saved_it(tmp_path, text):
    (tmp_path / "baseline.csv").write_text(text, "utf-8-sig")
    table = read_baseline(tmp_path / "baseline.csv")
    assert table[["id", "label", "split", "hash"]].to_numpy().tolist() == [
        ["a.png", "07", "test", "px0"]
    ]


def test_write_baseline_leaves_the_data_and_other_files_intact(tmp_path, scans):
    other_file = files.write_lines(tmp_path / "labels.csv", ["id,label", "a.png,1"])
    snapshot = studies.snapshot_directory(tmp_path)
    for path, message in (scans / "baseline.csv", "is inside"), (other_file, "exists"):
        with pytest.raises(InputError, match=message):
            execute_check(parse_arguments(scans, "--write-baseline", path))
    assert studies.snapshot_directory(tmp_path) == snapshot


def test_documented_commands_and_defaults_match_the_parser():
    page = (studies.ROOT / "docs/check.md").read_text("utf-8")
    commands = re.findall(r"(?m)(?:^|run: )glyphscope check (.*)", page)
    assert commands
    for command in commands:
        parse_arguments(*shlex.split(command, comments=True))
    defaults = dict(re.findall(r"(?m)^\| `(--max-[a-z-]+)` \| (\S+) \|", page))
    assert defaults == {
        format_option_name(name): option.default for name, option in LIMIT_OPTIONS.items()
    }
