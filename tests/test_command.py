"""The command's error messages and options, and its installation from a wheel."""

import json
import site
import sys
import venv

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder

import files
import studies
from glyphscope import Neighbors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["nowhere"], "nowhere: no such file or directory"),
        (["a.npz", "--config", "seed=1"], "did you mean `seeds`"),
        (["a.npz", "--config", "k", "10"], "--config takes KEY=VALUE"),
        (["a.npz", "--config", "seeds=[0"], "--config seeds: not valid YAML"),
        (["a.npz", "--labels", "digit"], "`digit` is neither a file nor an array"),
        (["a.npz", "--configfile", "empty.yaml"], "empty.yaml: holds no settings"),
        (["a.npz", "--lables", "x"], "no option --lables; did you mean --labels?"),
        (["a.npz", "--retries", "many"], "invalid int value: 'many'"),
        (["a.npz", "--encoding", "klingon"], "no encoding has that name"),
        (["a.npz", "--", "nothing.csv"], "No rule to produce nothing.csv"),
        (["page.gz"], "page.gz: this is a web page"),
    ],
)
def test_invalid_input_prints_one_line(tmp_path, small_dataset, arguments, expected_message):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    (tmp_path / "page.gz").write_text("<html>Not found</html>")
    (tmp_path / "empty.yaml").write_text("# k: 10\n")
    process = studies.run_glyphscope(tmp_path, "run", "-o", "study", *arguments, status=1)
    # These are printed if the start is slow, as with a cold JIT cache.
    progress_prefixes = "Reading a", "Normalising the images", "Checking the labels"
    [line] = (
        line for line in process.stderr.splitlines() if not line.startswith(progress_prefixes)
    )
    assert expected_message in line


def test_config_option_accepts_documented_dotted_keys(tmp_path, small_dataset):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    settings = "k=10", "normalise.size=16", "normalise.fit=frame", "classifiers.models.knn=null"
    neighbors_path = "results/a/cache/neighbors/row/1.0_seed0.npz"
    studies.run_glyphscope(
        tmp_path, "run", "a.npz", "-o", "study", "--config", *settings, "--", neighbors_path
    )
    assert Neighbors.load(tmp_path / "study" / neighbors_path).index.shape == (120, 10)
    config = json.loads((tmp_path / "study/results/provenance/run.json").read_text())["config"]
    assert config["normalise"] == {"size": 16, "fit": "frame", "ink": "auto"}
    assert list(config["classifiers"]["models"]) == ["logistic", "linear_svm", "polynomial_svm"]


def test_snakemake_reports_invalid_config_without_a_traceback(tmp_path):
    studies.write_config(tmp_path, fractions=[10])
    process = studies.call_snakemake(tmp_path, status=1)
    assert process.stderr.splitlines()[-1].startswith("glyphscope: fractions[0]")
    assert "Traceback" not in process.stderr


def test_suggested_commands_repeat_the_config_files_in_order(tmp_path, small_dataset):
    files.write_npz(
        tmp_path / "few.npz", *(np.concatenate([part, part[:30]]) for part in small_dataset)
    )
    (tmp_path / "data.yaml").write_text("datasets: [{name: few, path: few.npz}]\npapers: false\n")
    (tmp_path / "short.yaml").write_text("analyses: [duplicates]\nseeds: [0]\n")
    studies.run_snakemake(tmp_path, "--configfile", "data.yaml", "short.yaml")
    suggested_command = "glyphscope export STUDY -o clean --configfile data.yaml short.yaml\n"
    assert suggested_command in (tmp_path / "results/findings.txt").read_text("utf-8")
    studies.run_glyphscope(tmp_path, *suggested_command.replace("STUDY", ".").split()[1:])
    assert len(list(tmp_path.glob("clean/*/*/*.png"))) == len(small_dataset[1])


def test_the_inner_snakefile_has_the_default_target(tmp_path):
    dry_run = studies.call_snakemake(tmp_path, "-n", checkout=studies.ROOT / "workflow")
    assert "results/report.html" in dry_run.stdout


def test_the_wheel_runs_from_a_path_with_a_space(tmp_path, small_dataset):
    """The new environment reuses this one's dependencies, so that no network is needed."""
    [wheel] = WheelBuilder(str(studies.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    environment_directory = tmp_path / "my tools"
    venv.create(environment_directory, with_pip=True)
    studies.run_and_check(
        [
            environment_directory / "bin/python",
            "-Wignore",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            wheel,
        ],
        tmp_path,
    )
    [site_packages] = environment_directory.glob("lib/*/site-packages")
    (site_packages / "parent_environment.pth").write_text(
        "\n".join(site.getsitepackages([sys.prefix]))
    )
    files.write_class_directories(tmp_path / "it's $my {scans}", *small_dataset)
    command = [
        environment_directory / "bin/glyphscope",
        "run",
        "it's $my {scans}",
        "-o",
        "my study",
    ]
    process = studies.run_and_check(
        [*command, "--config", "analyses=[leakage]", "seeds=0"], tmp_path
    )
    assert "120 images in 10 classes" in process.stdout
    assert process.stderr.startswith("Reading it_s_my_scans\n")
    assert process.stdout.endswith("Report: my study/results/report.html\n")
    assert "The 1-NN error is" in (tmp_path / "my study/results/report.html").read_text("utf-8")
    assert (site_packages / "glyphscope/study/profiles/slurm/config.yaml").exists()


@pytest.mark.parametrize("shuffled_fraction", [0.9, 0.3])
def test_labels_near_chance_are_the_first_finding(tmp_path, mnist_arrays, shuffled_fraction):
    images = mnist_arrays[0][:600]
    labels = mnist_arrays[1][:600].copy()
    shuffled_count = int(600 * shuffled_fraction)
    labels[:shuffled_count] = np.random.default_rng(0).permutation(labels[:shuffled_count])
    files.write_npz(tmp_path / "a.npz", images, labels)
    process = studies.run_glyphscope(tmp_path, "run", "a.npz", "-o", "s", "--config", "analyses=[]")
    assert process.stdout.startswith("a: The labels agree with the images little") == (
        shuffled_fraction > 0.5
    )
