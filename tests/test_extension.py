"""The example that uses the study as a module, with a classifier and a rule of its own."""

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.manifold import Isomap

import files
import glyphscope
import studies
from glyphscope.pipeline.study_directory import lock_study

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", studies.list_example_versions("extension"))
def test_extension_example_runs(tmp_path, mnist_arrays, version):
    directory = studies.copy_example("extension", version, tmp_path / "mine")
    is_selected = (mnist_arrays[1] == 0) | (mnist_arrays[1] == 1) | (mnist_arrays[1] == 4)
    files.write_npz(
        directory / "few.npz",
        mnist_arrays[0][is_selected][:600],
        mnist_arrays[1][is_selected][:600],
    )
    settings = yaml.safe_load((directory / "config.yaml").read_text())
    studies.write_config(
        directory, **settings | {"datasets": [{"name": "digits", "path": "few.npz"}]}
    )
    studies.run_snakemake(directory, checkout=directory)

    errors = pd.read_csv(
        directory / "results/digits/tables/classifiers.csv", index_col="classifier"
    )
    assert errors.index.tolist() == ["logistic", "knn", "forest"] and errors["error"].max() < 0.1
    coordinates = pd.read_csv(directory / "results/digits/tables/isomap.csv")
    pixels = np.unpackbits(glyphscope.load(directory / "few.npz").bits, axis=1).astype(float)
    expected = Isomap(n_neighbors=10).fit_transform(pixels)
    assert abs(np.corrcoef(coordinates["x"], expected[:, 0])[0, 1]) > 0.99


def test_a_module_without_handlers_has_a_default_target_and_a_lock(tmp_path):
    (tmp_path / "Snakefile").write_text(
        f"module study:\n    snakefile: {glyphscope.SNAKEFILE!r}\n    config: config\n\n"
        "use rule * from study\n"
    )
    with lock_study(tmp_path):
        dry_run = studies.call_snakemake(tmp_path, "-n", checkout=tmp_path)
        refused = studies.call_snakemake(tmp_path, checkout=tmp_path, status=1)
    assert "results/report.html" in dry_run.stdout
    assert "another run is working" in refused.stderr
