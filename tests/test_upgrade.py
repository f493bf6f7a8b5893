"""A study that a release made gives the same results as a fresh one."""

import os
import sys

import pytest

import files
import studies

pytestmark = pytest.mark.slow

TABLES = [f"results/scans/tables/{name}.csv" for name in ("labels", "classes", "error_curve")]
TARGET_ARGUMENTS = ["-C", "fractions=1", "seeds=0", "--", *TABLES]
FIRST_RUN = ["run", "scans", "--corrections", "../corrections.csv", "-o", "study"]
COMPARED_FILES = "*/tables/*.csv", "*/cache/*.npy", "*/cache/neighbors/*/*.npz"
CORRECTIONS = ["4,relabel,9", "4,drop,", "4,relabel,junk"]


@pytest.fixture(scope="module")
def fresh_study(tmp_path_factory, small_dataset):
    directory = tmp_path_factory.mktemp("upgrade") / "fresh"
    files.write_class_directories(directory / "scans", *small_dataset)
    ids = [f"4/{path.name}" for path in sorted(directory.glob("scans/4/*"))]
    lines = [f"{image_id},{rest}" for image_id, rest in zip(ids, CORRECTIONS, strict=False)]
    header = "id,label,action,new_label"
    files.write_lines(directory.parent / "corrections.csv", [header, *lines], "\n", "utf-8-sig")
    studies.run_glyphscope(directory, *FIRST_RUN, *TARGET_ARGUMENTS)
    return directory / "study"


@pytest.mark.parametrize(
    ("commit", "entry_module", "hashes_file"),
    [
        ("9626dd3", "glyphscope.cli", "scans.bindings"),  # its config names the corrections file
        (studies.LATEST_RELEASE, "glyphscope.cli.main", "scans.csv"),
    ],
)
def test_released_study_keeps_corrections_and_rebuilds_caches(
    fresh_study, small_dataset, commit, entry_module, hashes_file
):
    directory = fresh_study.parents[1] / commit
    files.write_class_directories(directory / "scans", *small_dataset)
    paths = "Snakefile", "workflow", "config", "envs", "profiles"
    release = studies.extract_release(commit, directory / "release", *paths)
    environment = os.environ | {"PYTHONPATH": str(release / "workflow"), "PYTHONWARNINGS": ""}
    old_command = [sys.executable, "-c", f"from {entry_module} import main; exit(main())"]
    studies.run_and_check([*old_command, *FIRST_RUN, *TARGET_ARGUMENTS], directory, env=environment)

    study = directory / "study"
    outputs = [study / name for name in (*TABLES, "results/scans/cache/bits.npy")]
    old_mtimes = [path.stat().st_mtime_ns for path in outputs]
    studies.run_glyphscope(directory, "run", "-o", "study", *TARGET_ARGUMENTS)
    assert not set(old_mtimes) & {path.stat().st_mtime_ns for path in outputs}
    upgraded = studies.read_results(study, *COMPARED_FILES)
    expected = studies.read_results(fresh_study, *COMPARED_FILES)
    # A cache file that only the old release wrote stays behind, and is never read.
    assert studies.list_differences({name: upgraded.get(name) for name in expected}, expected) == []
    bound_decisions = (study / "remembered_corrections" / hashes_file).read_text("utf-8")
    assert bound_decisions.count('"px') == len(CORRECTIONS)
    assert b"junk" in upgraded["results/scans/tables/classes.csv"]
