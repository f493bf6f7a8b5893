"""How the command's options and environment reach Snakemake, a scheduler and a job."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import yaml
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from snakemake.cli import parse_args as parse_snakemake_arguments

import files
import glyphscope
import studies
from glyphscope.cli.main import parse_options
from glyphscope.utils.paths import WORKFLOW_ROOT

MODEL_SOURCE = """
import numpy as np

class Model:
    def fit(self, images, labels):
        self.label = labels[0]
        with open("draws.txt", "a") as file:
            print(np.random.randint(10**9), file=file)

    def predict(self, images):
        return [self.label] * len(images)
"""
NO_PASSWD_ENTRY = "import pwd\ndef getpwuid(uid): raise KeyError(uid)\npwd.getpwuid = getpwuid\n"


def write_executable(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("qstat", "expected"),
    [
        ("echo 'job_state = Q'", "running"),
        ("echo 'job_state = R'", "running"),
        ("echo 'job_state = C'; echo 'exit_status = 0'", "success"),
        ('[ "$1" = -x ] || exit 35; echo "job_state = F"; echo "Exit_status = 0"', "success"),
        ('[ "$1" = -x ] || exit 35; echo "job_state = F"; echo "Exit_status = 271"', "failed"),
        ("echo 'qstat: cannot connect to server' >&2; exit 1", "running"),
        ("echo 'qstat: Unknown Job Id' >&2; exit 153", "success"),
        ("exit 127", "failed"),
    ],
)
def test_pbs_status_command(tmp_path, qstat, expected):
    _, profile = parse_snakemake_arguments(
        ["--profile", str(WORKFLOW_ROOT / "profiles/cluster-generic")]
    )
    write_executable(tmp_path / "qstat", qstat)
    command = f"{profile.cluster_generic_status_cmd} '1.server'"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert (
        subprocess.check_output(command, shell=True, env=environment, text=True) == f"{expected}\n"
    )


@pytest.mark.parametrize(
    ("arguments", "data", "passed"),
    [
        ("-n --retries 1", [], "-n --retries 1"),
        ("-n scans", ["scans"], "-n"),
        ("--retries 1 scans", ["scans"], "--retries 1"),
        ("--set-resources a:gpu=1 b:gpu=1 --cores 2", [], "--set-resources a:gpu=1 b:gpu=1"),
    ],
)
def test_values_of_snakemakes_options_are_not_data(arguments, data, passed):
    options = parse_options(["run", "-o", "study", *arguments.split()])
    assert (options.data, options.passed) == (data, passed.split())


@pytest.mark.slow
def test_run_in_a_container_with_a_users_recogniser(tmp_path, small_dataset):
    """One study, without a passwd entry and under an ASCII locale."""
    images, labels = (np.concatenate([values, values[:1]]) for values in small_dataset)
    files.write_npz(tmp_path / "zähler.npz", images, labels)
    (tmp_path / "sitecustomize.py").write_text(NO_PASSWD_ENTRY)
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    recognisers = {"mine": {"estimator": f"{tmp_path}/model.py:Model", "curve": False, "folds": 2}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"recognisers": recognisers}))
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("USER", "LOGNAME", "USERNAME")
    }
    environment |= {"PYTHONPATH": str(tmp_path), "LC_ALL": "C", "PYTHONUTF8": "0"}
    settings = [
        "--configfile",
        f"{tmp_path}/mine.yaml",
        "--config",
        "analyses=[duplicates,recognisers]",
    ]

    def run_command(*arguments):
        command = [
            f"{os.path.dirname(sys.executable)}/glyphscope",
            "run",
            "-o",
            "study",
            *arguments,
        ]
        process = subprocess.run(
            [*command, *settings], cwd=tmp_path, env=environment, capture_output=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.decode()

    assert f"glyphscope export study -o clean {shlex.join(settings)}" in run_command("zähler.npz")
    draws = (tmp_path / "study/draws.txt").read_text().split()
    assert len(set(draws)) == len(draws) == 2
    (table := tmp_path / "study/results/zähler/tables/classes.csv").unlink()
    run_command("results/zähler/tables/classes.csv")
    assert table.exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_xgboost_gets_class_numbers(small_dataset, is_pipeline):
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, n_jobs=1)
    model = make_pipeline(StandardScaler(), model) if is_pipeline else model
    is_selected = small_dataset[1] < 3
    glyphs = glyphscope.load(
        small_dataset[0][is_selected],
        np.array(["zero", "one", "two"])[small_dataset[1][is_selected]],
    )
    audit = glyphscope.audit(glyphs, analyses=["recognisers"], recognisers={"xgb": model})
    assert audit.tables["recognisers"].set_index("recogniser")["error"]["xgb"] < 0.4


@pytest.mark.slow
def test_downloads_figures_and_the_page_run_on_the_submitting_host(tmp_path):
    (tmp_path / "Snakefile").write_text(
        f'include: "{studies.ROOT}/Snakefile"\nprint(*workflow._localrules)\n'
    )
    output = studies.call_snakemake(tmp_path, "--list-rules", checkout=tmp_path).stdout
    local_rules, *lines = output.splitlines()
    figure_rules = {line.split()[0] for line in lines if "_figures " in line}
    assert {"error_law_figures", "overview_figures"} < figure_rules
    assert figure_rules | {"download", "claims", "page", "paper_bundle"} <= set(local_rules.split())
    assert "shard" not in local_rules.split()


@pytest.mark.slow
def test_a_group_has_one_dataset_and_no_search_before_its_last_checkpoint(tmp_path, small_dataset):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    studies.write_config(tmp_path, datasets=[{"name": name, "path": "a.npz"} for name in "ab"])
    studies.run_snakemake(tmp_path, "results/a/cache/summary.json")
    targets = [f"results/{name}/tables/outlier_counts.csv" for name in "ab"]
    profile = studies.ROOT / "profiles/cluster-generic"
    output = studies.call_snakemake(tmp_path, *targets, "--dry-run", "--profile", profile).stdout
    assert len(set(re.findall(r"Group job (\S+)", output))) == 2
    assert "rule shard" not in output and "checkpoint copies" in output


@pytest.mark.slow
def test_a_cluster_job_repeats_no_earlier_job_of_its_rule(tmp_path, small_dataset):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    datasets = [{"name": "a", "path": "a.npz"}, {"name": "b", "path": "a.npz", "reference": "a"}]
    studies.write_config(tmp_path, datasets=datasets)
    studies.run_snakemake(tmp_path, "results/b/cache/summary.json")
    node_options = "--target-jobs", "label:name=b", "--allowed-rules", "label", "--force"
    assert studies.run_snakemake(tmp_path, *node_options, "--mode", "remote") == {"b/label"}


@pytest.mark.slow
def test_a_gpu_for_one_rule_is_requested_by_its_jobs_alone(tmp_path, small_dataset):
    files.write_npz(tmp_path / "a.npz", *small_dataset)
    write_executable(tmp_path / "bin/qsub", f'echo "$@" >> {tmp_path}/submitted; exit 1')
    submit = f"{tmp_path}/bin/qsub {{rule}} {{resources.gpu}}"
    studies.run_glyphscope(
        tmp_path, "run", "a.npz", "-o", "study", "--", "results/a/tables/classes.csv"
    )
    options = ["--cluster-generic-submit-cmd", submit, "--retries", "0", "--keep-going"]
    options += ["--default-resources", "gpu=0", "--set-resources", "features:gpu=1"]
    target = "results/a/tables/recognisers.csv"
    studies.run_glyphscope(
        tmp_path, "run", "-o", "study", "--profile", "cluster-generic", target, *options, status=1
    )
    lines = (tmp_path / "submitted").read_text().splitlines()
    gpus = dict(line.split()[:2] for line in lines)
    assert gpus.pop("features") == "1" and set(gpus.values()) == {"0"}


@pytest.mark.slow
def test_a_local_run_leaves_no_scheduler_timer(tmp_path):
    """The timers of Snakemake's job rate limit slow a long run and delay its exit."""
    (tmp_path / "Snakefile").write_text(
        f"include: {str(WORKFLOW_ROOT / 'Snakefile')!r}\n"
        "import threading\n"
        "rule probe:\n    output: 'probe'\n    shell: 'touch {output}'\n"
        "onsuccess:\n"
        "    print('timers:', sum(type(t) is threading.Timer for t in threading.enumerate()))\n"
    )
    command = studies.build_command(tmp_path, "probe", checkout=tmp_path)
    assert "timers: 0" in studies.run_and_check(command, tmp_path).stdout
