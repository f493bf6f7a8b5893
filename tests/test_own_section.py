"""The example of a user's section, under the command and under `audit`."""

import shutil

import numpy as np
import pytest

import files
import studies
from glyphscope import InputError, audit, load
from glyphscope.tables import read_table

EXAMPLE = studies.ROOT / "examples" / "section"


@pytest.mark.slow
@pytest.mark.parametrize("version", studies.list_example_versions("section"))
def test_the_example_runs_and_reruns_when_it_is_edited(tmp_path, small_dataset, version):
    directory = studies.copy_example("section", version, tmp_path / "study")
    path = files.write_npz(tmp_path / "few.npz", *small_dataset)
    settings = {"datasets": [{"name": "a", "path": str(path)}], "analyses": ["ink"]}
    studies.write_config(directory, **studies.read_config(directory) | settings)
    ink = np.unpackbits(load(path).bits, axis=1).mean(axis=1)

    process = studies.run_glyphscope(directory, "run", "-o", ".")
    assert f"Images with heavy ink: {np.sum(ink > 0.3)}." in process.stdout
    table = read_table(directory / "results/a/tables/coverage.csv")
    np.testing.assert_allclose(
        table["ink"], [ink[small_dataset[1] == digit].mean() for digit in range(10)]
    )
    assert "The mean share of ink" in (directory / "results/report.html").read_text("utf-8")

    code = directory / "ink" / "coverage.py"
    code.write_text(code.read_text().replace("heavy ink", "much ink"))
    assert "Images with much ink" in studies.run_glyphscope(directory, "run", "-o", ".").stdout


def test_section_example_runs_under_audit(small_dataset):
    result = audit(
        load(*small_dataset), sections=[str(EXAMPLE / "ink")], analyses=["ink"], ink={"heavy": 1}
    )
    assert result.findings["ink"] == ["Images with heavy ink: 0."]
    assert len(result.figure("coverage").axes[0].patches) == 10


def test_duplicate_table_name_is_refused(tmp_path, small_dataset):
    directory = shutil.copytree(EXAMPLE / "ink", tmp_path / "mine")
    init_file = directory / "__init__.py"
    init_file.write_text(
        init_file.read_text().replace('("coverage",), needs', '("suspects",), needs')
    )
    with pytest.raises(InputError, match="a table called `suspects`"):
        audit(load(*small_dataset), sections=[str(directory)])
