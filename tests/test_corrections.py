"""Parsing of corrections files, and their persistence in a study."""

import unicodedata

import pandas as pd
import pytest

import files
import studies
from glyphscope import InputError
from glyphscope.io.corrections import apply_corrections
from glyphscope.pipeline.sources import Sources
from glyphscope.sections.config import resolve_config

HEADER = "id,label,action,new_label"
LABELS_BY_ID = {"a": "1", "b": "2", "c": "3", "=d": "4"}


def correct_labels(path, labels=LABELS_BY_ID, merged=None):
    records = pd.DataFrame({"id": list(labels), "label": list(labels.values()), "correction": ""})
    apply_corrections(records, path, merged or {})
    return records["label"].tolist()


def write_corrections(path, *lines, header=HEADER):
    return files.write_lines(path, [header, *lines], "\r\n", "utf-8-sig")


def test_spreadsheet_csv_dialect_is_parsed(tmp_path):
    lines = "a;1;Relabel;007", "", "b;2;drop;", "c;3;keep", "'=d;4;relabel;'=x", "gone;1;drop;"
    path = write_corrections(tmp_path / "c.csv", *lines, header="ID;Label;Action;New label")
    assert correct_labels(path) == ["007", "", "3", "=x"]


def test_corrections_follow_merged_classes(tmp_path):
    path = write_corrections(tmp_path / "c.csv", "a,l,drop,", "b,2,relabel,l")
    assert correct_labels(path, merged={"l": "1"}) == ["", "1", "3", "4"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a,9,drop,"], "reviewed as '9' but is now '1'"),
        (["a,9,keep,"], "reviewed as '9' but is now '1'"),
        (["a,1,delete,"], "line 2: the action"),
        (["a,1,drop,", "a,1,keep,"], "line 3: an earlier line"),
        (["z,1,drop,"], "none of its ids"),
        (["a,1,drop,", "1.23457E+11,2,drop,"], "line 3: a spreadsheet seems to have changed"),
    ],
)
def test_invalid_corrections_are_rejected(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        correct_labels(write_corrections(tmp_path / "c.csv", *lines))


@pytest.mark.parametrize(
    ("name", "coerced_text"),
    [
        ("07", "7"),
        ("7", "7.0"),
        ("7", '"7,00"'),
        ("1E3", "1000"),
        ("1e3", "1.00E+03"),
        ("true", "TRUE"),
        ("small a", "small\u00a0 a "),
        ("é", unicodedata.normalize("NFD", "é")),
    ],
)
def test_lossless_coercion_is_reversed_in_every_column(tmp_path, name, coerced_text):
    path = write_corrections(
        tmp_path / "c.csv", f"a,x,relabel,{coerced_text}", f"{coerced_text},{coerced_text},drop,"
    )
    assert correct_labels(path, {"a": "x", name: name, "c": name}) == [name, "", name]


@pytest.mark.parametrize(
    ("classes", "coerced_text"),
    [
        (["07", "007"], "7"),
        (["A"], "a"),
        (["7"], "07"),
        (["1-2"], "02-Jan"),
        (["MAR1"], "Mar-01"),
        (["1/2"], "1/2/2024"),
        (["+x"], "#NAME?"),
        (["123456789012"], "1.23457E+11"),
        (["8"], "7.0"),
    ],
)
def test_irreversible_coercion_is_rejected_unless_action_is_new(tmp_path, classes, coerced_text):
    labels = {"a": "x", "b": "x"} | {f"of {name}": name for name in classes}
    with pytest.raises(InputError, match="line 2: no class is called .* `new`"):
        correct_labels(write_corrections(tmp_path / "c.csv", f"a,x,relabel,{coerced_text}"), labels)
    new_class_file = write_corrections(
        tmp_path / "c.csv", f"a,x,relabel,{coerced_text}", f"b,x,new,{coerced_text}"
    )
    assert correct_labels(new_class_file, labels) == [coerced_text, coerced_text, *classes]


def test_reviewed_label_coerced_to_a_date_still_matches(tmp_path):
    assert correct_labels(
        write_corrections(tmp_path / "c.csv", "a,02-Jan,drop,"), {"a": "1-2"}
    ) == [""]
    with pytest.raises(InputError, match="reviewed as"):
        correct_labels(tmp_path / "c.csv", {"a": "x"})


def test_classes_with_equal_coerced_values_remain_distinct(tmp_path):
    path = write_corrections(
        tmp_path / "c.csv", "a,07,relabel,7", "b,7,relabel,07", "c,o,relabel,O"
    )
    assert correct_labels(path, {"a": "07", "b": "7", "c": "o", "d": "O"}) == ["7", "07", "O", "O"]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "one/a", "one/b", "two/a", "two/z":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def get_effective_labels(directory, name="one"):
    """Return the labels that the study's next run would assign to the dataset `name`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory / "study")
        settings = studies.read_config(directory / "study")
        [dataset] = (
            candidate
            for candidate in resolve_config(settings)[0].datasets
            if candidate.name == name
        )
        if "corrections" not in (sources := Sources(dataset)).digests:
            return list(LABELS_BY_ID.values())
        return correct_labels(sources.label_files["corrections"])


def test_study_persists_corrections_until_withdrawn(working_directory):
    file = write_corrections(
        working_directory / "c.csv", "a,1,relabel,007", "b,2,drop,", "'=d,4,relabel,'=x"
    )
    studies.prepare_study("one", corrections=[file])
    first_snapshot = studies.snapshot_directory(working_directory / "study")
    studies.prepare_study("one", corrections=[file])
    file.unlink()
    studies.prepare_study("one")
    assert studies.snapshot_directory(working_directory / "study") == first_snapshot
    assert get_effective_labels(working_directory) == ["007", "", "3", "=x"]

    plan = studies.prepare_study(
        corrections=[write_corrections(file, "a,1,relabel,7", "b,2,keep,", "c,3,drop,")]
    )
    assert get_effective_labels(working_directory) == ["007", "2", "", "=x"]
    assert "1 earlier" in plan.notes[0]
    studies.prepare_study(corrections=[write_corrections(file, "a,007,keep,", "'=d,'=x,relabel,1")])
    assert get_effective_labels(working_directory) == ["007", "2", "", "1"]
    studies.prepare_study(
        corrections=[write_corrections(file, "c,3,relabel,1")], forget_corrections=True
    )
    assert get_effective_labels(working_directory) == ["1", "2", "1", "4"]
    studies.prepare_study(forget_corrections=True)
    assert get_effective_labels(working_directory) == ["1", "2", "3", "4"]
    [withdrawn] = working_directory.glob("study/*/one.withdrawn")
    assert correct_labels(withdrawn) == ["1", "2", "1", "4"]


def test_second_file_from_another_dataset_is_rejected(working_directory):
    studies.prepare_study(
        "one", corrections=[write_corrections(working_directory / "c.csv", "a,1,drop,")]
    )
    studies.prepare_study(
        "one", corrections=[write_corrections(working_directory / "c.csv", "z,1,drop,")]
    )
    with pytest.raises(InputError, match="c.csv: none of its ids"):
        get_effective_labels(working_directory)


def test_stored_corrections_override_the_configured_file(working_directory):
    dataset = {"name": "one", "path": str(working_directory / "one"), "corrections": "mine.csv"}
    config = (
        studies.write_config(working_directory / "study", datasets=[dataset]) / "config.yaml"
    ).read_bytes()
    write_corrections(working_directory / "study/mine.csv", "a,1,drop,", "b,2,drop,")
    studies.prepare_study(
        "one", corrections=[write_corrections(working_directory / "c.csv", "b,2,relabel,3")]
    )
    assert get_effective_labels(working_directory) == ["", "3", "3", "4"]
    write_corrections(working_directory / "study/mine.csv", "c,3,drop,")
    assert get_effective_labels(working_directory) == ["1", "3", "", "4"]
    assert (working_directory / "study/config.yaml").read_bytes() == config


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("one-corrections (2).csv", "a,1,drop,", ["", "2", "3", "4"]),
        ("c.csv", "b,2,drop,", ["1", "", "3", "4"]),
    ],
)
def test_corrections_apply_only_to_the_matching_dataset(working_directory, name, line, expected):
    studies.prepare_study(
        "two", "one", corrections=[write_corrections(working_directory / name, line)]
    )
    assert get_effective_labels(working_directory) == expected and get_effective_labels(
        working_directory, "two"
    ) == [
        "1",
        "2",
        "3",
        "4",
    ]


def test_corrections_matching_two_datasets_are_rejected(working_directory):
    with pytest.raises(InputError, match="call it one-corrections.csv or two-corrections.csv"):
        studies.prepare_study(
            "one", "two", corrections=[write_corrections(working_directory / "c.csv", "a,1,drop,")]
        )


def test_corrections_do_not_apply_to_another_dataset_of_the_same_name(working_directory):
    studies.prepare_study(
        "one", corrections=[write_corrections(working_directory / "c.csv", "a,1,drop,")]
    )
    (working_directory / "two/one").mkdir()
    with pytest.raises(InputError, match="corrections for another `one`"):
        studies.prepare_study("two/one")
    assert "no data set is called `one`" in studies.prepare_study("two").notes[0]


def test_first_release_config_and_corrections_are_migrated(working_directory):
    """That release put the downloaded file's path in the config, which later runs regenerate."""
    (working_directory / "study").mkdir()
    (working_directory / "one").rename(working_directory / "study/one")
    (working_directory / "study/config.yaml").write_text(
        "# Add any settings, then run `glyphscope run -o` with this folder again.\n"
        "# unedited: 9abbcf780fb7\n"
        "datasets:\n- name: one\n  path: ./one\n  corrections: ./one-corrections.csv\n"
    )
    (working_directory / "study/one-corrections.csv").write_text(
        f'\ufeff{HEADER}\n"a","1","relabel","junk"\n"b","2","drop",""\n"\'=d","4","keep",""\n',
        "utf-8",
    )
    assert get_effective_labels(working_directory) == ["junk", "", "3", "4"]
    studies.prepare_study("study/one")
    (working_directory / "study/one-corrections.csv").unlink()
    assert get_effective_labels(working_directory) == ["junk", "", "3", "4"]
