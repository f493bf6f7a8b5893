"""After a change, exactly what depends on it reruns."""

import os
import shutil

import pytest
import yaml

import files
import studies

SETTINGS = {
    "datasets": [{"name": "a", "path": "scans"}, {"name": "b", "path": "b.npz"}],
    "fractions": [0.5, 1],
    "seeds": [0, 1],
    "analyses": ["error_law", "classifiers"],
    "classifiers": {"models": {"linear_svm": None, "polynomial_svm": None}},
    "figures": {"dpi": 50, "pdf": False},
}
SUMMARIES = {"claims", "page"}
pytestmark = pytest.mark.slow


class StudyCopy:
    """A finished study and the code that made it, both copied to another directory."""

    def __init__(self, original, directory):
        self.directory = shutil.copytree(original, directory / "moved here")
        self.checkout = self.directory / "code"

    def _apply_config(self, changes):
        return (
            studies.write_config(self.directory, **SETTINGS | changes)
            if changes
            else self.directory
        )

    def run_snakemake(self, *targets, **changes):
        return studies.run_snakemake(self._apply_config(changes), *targets, checkout=self.checkout)

    def list_pending_jobs(self, *targets, **changes):
        return studies.list_pending_jobs(
            self._apply_config(changes), *targets, checkout=self.checkout
        )

    def append_code(self, module, added):
        with (self.checkout / "workflow" / "glyphscope" / module).open("a") as file:
            file.write(added)


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory, mnist_arrays):
    directory = studies.write_config(tmp_path_factory.mktemp("first"), **SETTINGS)
    images, labels = (
        name[(mnist_arrays[1] == 4) | (mnist_arrays[1] == 9)] for name in mnist_arrays
    )
    files.write_class_directories(directory / "scans" / "train", images[:80], labels[:80])
    files.write_npz(directory / "b.npz", images[80:160], labels[80:160])
    for name in "workflow", "config", "envs", "profiles":
        shutil.copytree(studies.ROOT / name, directory / "code" / name)
    shutil.copy(studies.ROOT / "Snakefile", directory / "code")
    return directory, studies.run_snakemake(directory, checkout=directory / "code")


@pytest.fixture
def study(initial_run, tmp_path):
    return StudyCopy(initial_run[0], tmp_path)


def get_job_names(names, *jobs):
    return {f"{name}/{job}" for name in names for job in jobs}


def filter_jobs(first, *prefixes):
    return {job for job in first[1] if job.startswith(prefixes)}


def test_comments_and_mtimes_rerun_nothing(study):
    for file in study.checkout.rglob("*"):  # as a reinstall does
        file.touch()
    study.append_code("steps/computation.py", "# a comment\nUNUSED_BY_ANY_STEP = True\n")
    reordered = yaml.safe_dump(dict(reversed(SETTINGS.items())), sort_keys=False)
    (study.directory / "config.yaml").write_text(f"# a comment\n{reordered}k: 20\n")
    assert study.run_snakemake() == set()


def test_added_fraction_or_seed_reruns_only_its_searches(study):
    before = studies.read_results(study.directory)
    search = "shard/row_0.3_seed{0}_0of1", "merge/row_0.3_seed{0}"
    summaries = (
        get_job_names("ab", "tabulate_error_curve", "fit_log_log", "figures/error_law") | SUMMARIES
    )
    added = get_job_names("ab", *(job.format(seed) for job in search for seed in (0, 1)))
    assert study.run_snakemake(fractions=[0.3, 0.5, 1]) == added | summaries
    assert study.list_pending_jobs(fractions=[0.5]) == summaries

    summaries |= get_job_names("ab", "compare_classifiers", "figures/classifiers")
    added = get_job_names(
        "ab",
        "shard/row_0.5_seed2_0of1",
        "merge/row_0.5_seed2",
        "curve_points/row_seed2",
        "classify/logistic_plain_seed2",
        "classify/knn_plain_seed2",
    )
    assert study.run_snakemake(seeds=[0, 1, 2]) == added | summaries
    assert study.run_snakemake(seeds=[0, 1]) == summaries
    after = studies.read_results(study.directory)
    assert studies.list_differences(before, {name: after[name] for name in before}) == []


def test_added_dataset_reruns_no_other(study, initial_run):
    added = {job.replace("b/", "c/") for job in filter_jobs(initial_run, "b/")}
    datasets = [*SETTINGS["datasets"], {"name": "c", "path": "b.npz"}]
    assert study.run_snakemake(datasets=datasets) == added | SUMMARIES
    assert study.list_pending_jobs(datasets=datasets[:2]) == SUMMARIES


def test_figures_rerun_on_settings_and_code(study, initial_run):
    figures = filter_jobs(initial_run, "a/figures", "b/figures")
    assert study.list_pending_jobs(figures=SETTINGS["figures"] | {"dpi": 60}) == figures | {"page"}
    study.append_code("sections/classifiers/figures.py", "CHANGED = True\n")
    assert study.list_pending_jobs(**SETTINGS) == get_job_names("ab", "figures/classifiers") | {
        "page"
    }


def test_a_classifiers_setting_reruns_that_classifier(study):
    models = SETTINGS["classifiers"]["models"] | {"logistic": {"C": [3]}}
    jobs = get_job_names(
        "ab",
        "tune/logistic_plain",
        "classify/logistic_plain_seed0",
        "classify/logistic_plain_seed1",
        "compare_classifiers",
        "figures/classifiers",
    )
    assert study.list_pending_jobs(classifiers={"models": models}) == jobs | SUMMARIES


def test_code_change_reruns_step_and_downstream_jobs(study):
    study.append_code("sections/error_law/error_law.py", "CHANGED = True\n")
    assert (
        study.list_pending_jobs()
        == get_job_names("ab", "fit_log_log", "figures/error_law") | SUMMARIES
    )


def test_shard_code_change_reruns_merge(study, initial_run):
    steps_file = study.checkout / "workflow/glyphscope/steps/computation.py"
    steps_file.write_text(steps_file.read_text().replace("(glyphs.order,", "(glyphs.order[:],"))
    searches = filter_jobs(initial_run, *get_job_names("ab", "shard", "merge", "curve_points"))
    downstream_jobs = get_job_names(
        "ab", "tabulate_error_curve", "fit_log_log", "figures/error_law"
    )
    assert study.list_pending_jobs() == searches | downstream_jobs | SUMMARIES


def test_a_normalising_setting_reruns_that_set_as_a_fresh_run_would(study, initial_run, tmp_path):
    datasets = [SETTINGS["datasets"][0], SETTINGS["datasets"][1] | {"fit": "stretch"}]
    assert (
        study.run_snakemake(datasets=datasets)
        == filter_jobs(initial_run, "b/") - {"b/ingest"} | SUMMARIES
    )
    fresh = studies.write_config(tmp_path / "fresh", **SETTINGS | {"datasets": datasets[1:]})
    shutil.copy(study.directory / "b.npz", fresh)
    studies.run_snakemake(fresh, *studies.read_results(study.directory, "b/tables/*.csv"))
    rerun_tables, fresh_tables = (
        studies.read_results(directory, "b/tables/*.csv") for directory in (study.directory, fresh)
    )
    assert studies.list_differences(rerun_tables, fresh_tables) == []
    assert studies.list_differences(
        rerun_tables, studies.read_results(initial_run[0], "b/tables/*.csv")
    )


def test_an_image_that_is_removed_reruns_its_set(study, initial_run):
    next((study.directory / "scans/train/4").iterdir()).unlink()
    assert study.run_snakemake() == filter_jobs(initial_run, "a/") | SUMMARIES
    assert "a: 79 images" in (study.directory / "results/findings.txt").read_text()


@pytest.mark.parametrize("change", ["added", "edited", "touched"])
def test_input_content_changes_rerun_ingest(study, change):
    image, other, *_ = (study.directory / "scans/train/4").iterdir()
    if change == "touched":
        os.utime(study.directory / "b.npz", (1e9, 1e9))
    else:
        shutil.copy(other, image if change == "edited" else image.with_name("new.png"))
    targets = [f"results/{name}/cache/records.parquet" for name in "ab"]
    assert study.list_pending_jobs(*targets) == (set() if change == "touched" else {"a/ingest"})


def test_a_table_is_a_target_of_its_own(study, initial_run):
    shutil.rmtree(study.directory / "results")
    jobs = study.run_snakemake("results/b/tables/classes.csv")
    assert jobs == get_job_names("b", "ingest", "pack", "copies", "label", "overview_tables")
    jobs = study.run_snakemake("overview")
    overview_jobs = get_job_names("a", "ingest", "pack", "copies", "label", "overview_tables")
    assert jobs == overview_jobs | get_job_names("ab", "labels_tables", "figures/overview")


def test_page_depends_on_all_tables(study):
    for table in "labels", "error_curve":  # which the page does not show
        (study.directory / f"results/a/tables/{table}.csv").unlink()
    (study.directory / "results/report.html").unlink()
    jobs = study.run_snakemake("results/report.html")
    assert jobs == get_job_names("a", "labels_tables", "tabulate_error_curve") | {"page"}
    assert study.list_pending_jobs() == set()
