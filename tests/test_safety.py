"""A study never writes to its input data, and a rejected run modifies nothing."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import files
import studies
from glyphscope import InputError
from glyphscope.pipeline.study_directory import lock_study

LABEL_TABLE_PATH = "results/scans/tables/labels.csv"


@pytest.fixture
def working_directory(tmp_path, monkeypatch, small_dataset):
    monkeypatch.chdir(tmp_path)
    files.write_class_directories(tmp_path / "scans", *small_dataset)
    return tmp_path


@pytest.mark.parametrize(
    ("data", "study"),
    [
        ("scans", "scans"),
        ("scans", "scans/7"),
        ("scans", "scans/new/study"),
        ("scans", "link/7"),
        ("link", "scans/study"),
        ("scans", "elsewhere/study"),
        ("scans", "linked_results"),
        ("results/crops", "."),
        ("results/cache/cache", "."),
    ],
)
def test_study_directory_overlapping_its_data_is_rejected(working_directory, data, study):
    for directory in "elsewhere", "linked_results", "results/crops", "results/cache/cache":
        Path(directory).mkdir(parents=True)
    Path("link").symlink_to("scans")
    Path("scans/x").symlink_to(working_directory / "elsewhere")
    Path("linked_results/results").symlink_to(working_directory / "scans/7")
    before = studies.snapshot_directory(working_directory)
    with pytest.raises(InputError, match="write"):
        studies.prepare_study(data, study_directory=study)
    assert studies.snapshot_directory(working_directory) == before


def test_label_file_among_study_outputs_is_rejected(working_directory):
    (table := working_directory / "study" / LABEL_TABLE_PATH).parent.mkdir(parents=True)
    table.touch()
    with pytest.raises(InputError, match="lies where the study writes"):
        studies.prepare_study("scans", dataset_options=[{"labels": str(table)}])


def test_existing_study_inside_its_data_is_allowed_unless_it_contains_images(working_directory):
    for study in "scans/study", "scans/7":
        (working_directory / study / "results/scans/cache").mkdir(parents=True)
        (working_directory / study / "results/scans/cache/bits.npy").touch()
    studies.prepare_study("scans", study_directory="scans/study")
    assert studies.read_config(working_directory / "scans/study")["datasets"][0]["path"] == str(
        working_directory / "scans"
    )
    with pytest.raises(InputError, match="would write into its data"):
        studies.prepare_study("scans", study_directory="scans/7")


@pytest.mark.slow
def test_direct_snakemake_run_writes_nothing_to_a_class_directory(working_directory):
    config = (
        studies.write_config(working_directory, datasets=[{"name": "a", "path": ".."}])
        / "config.yaml"
    )
    before = studies.snapshot_directory(working_directory)
    directory = working_directory / "scans/7"
    process = studies.run_and_check(
        studies.build_command(directory, "--configfile", config), directory, 1
    )
    assert (
        "would write into its data" in process.stderr
        and studies.snapshot_directory(working_directory) == before
    )


@pytest.mark.slow
def test_rejected_first_run_creates_no_directory(working_directory):
    before = studies.snapshot_directory(working_directory)
    studies.run_glyphscope(
        working_directory, "run", "scans", "-o", "new/study", "--config", "k=0", status=1
    )
    assert studies.snapshot_directory(working_directory) == before


@pytest.mark.slow
def test_rejected_runs_preserve_config_and_corrections(working_directory):
    def read_user_files():
        return {path: path.read_bytes() for path in working_directory.glob("study/[cr]*/*.csv")} | {
            "config": (working_directory / "study/config.yaml").read_bytes()
        }

    def run_with_correction(label, *extra_arguments, status):
        Path("c.csv").write_text(f"id,label,action,new_label\n{image_id},7,relabel,{label}\n")
        arguments = (
            "run",
            "scans",
            "-o",
            "study",
            "--corrections",
            "c.csv",
            *extra_arguments,
            "--",
            LABEL_TABLE_PATH,
        )
        return studies.run_glyphscope(working_directory, *arguments, status=status).stderr

    image_id = f"7/{os.listdir('scans/7')[0]}"
    run_with_correction("1", status=0)
    before = read_user_files()
    assert (
        len(before) == 2
        and "relabel" in (working_directory / "study" / LABEL_TABLE_PATH).read_text()
    )
    stderr_lines = run_with_correction("02-Jan", "--labels", "{label}/*", status=1).splitlines()
    [line] = [text for text in stderr_lines if text.startswith("glyphscope: ")]
    assert "c.csv, line 2" in line and read_user_files() == before
    with lock_study(working_directory / "study"):
        assert "another run" in run_with_correction("2", "--encoding", "gbk", status=1)
    run_with_correction("2", "--dry-run", status=0)
    assert read_user_files() == before


def test_lock_succeeds_without_flock_support(tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    with lock_study(tmp_path) as file:
        assert not file.closed


@pytest.mark.slow
def test_run_succeeds_with_an_unwritable_home_directory(working_directory):
    Path("file").touch()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("XDG_")}
    environment["HOME"] = str(working_directory / "file/home")
    records = "results/scans/cache/records.parquet"
    studies.run_glyphscope(
        working_directory, "run", "scans", "-o", "study", records, env=environment
    )
    assert (working_directory / "study" / records).exists()
