"""The Python API."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import files
import studies
from glyphscope import InputError, Neighbors, audit, load, neighbors
from glyphscope.tables import write_table


def test_there_is_no_error_without_labels():
    with pytest.raises(InputError, match="without labels"):
        _ = neighbors(np.uint8([[0], [1]]), k=1).error


@pytest.mark.parametrize("missing", ["", None, np.nan])
def test_missing_groups_do_not_exclude_neighbors(missing):
    result = neighbors(np.uint8([[0], [1], [255]]), k=1, groups=[missing, missing, "w"])
    assert result.index[:, 0].tolist() == [1, 0, 1]


def test_sampled_queries_make_no_graph(tmp_path):
    result = neighbors(np.uint8([[0], [1], [3]]), k=1)
    np.savez(tmp_path / "lists.npz", **vars(result), query=[0, 1, 5])
    with pytest.raises(InputError, match="every pattern to be a query"):
        Neighbors.load(tmp_path / "lists.npz").graph()


IN_MEMORY = {
    "array": lambda images, labels: (images, labels),
    "rows on 0..1": lambda images, labels: (pd.DataFrame(images.reshape(120, -1) / 255), labels),
    "colour, one-hot": lambda images, labels: (np.stack([images] * 3, 3), np.eye(10)[labels]),
    "lists": lambda images, labels: (
        [np.pad(x, n % 3) for n, x in enumerate(images)],
        list(labels),
    ),
    "pillow": lambda images, labels: (list(map(Image.fromarray, images)), pd.Series(labels)),
}


@pytest.mark.parametrize("form", IN_MEMORY)
def test_images_in_memory_load_as_their_file_does(small_dataset, assert_loads_small_dataset, form):
    images, labels = IN_MEMORY[form](*small_dataset)
    assert_loads_small_dataset(images, labels=labels)


def test_a_set_gives_its_images_with_ink_high(small_dataset):
    images = 255 - small_dataset[0]
    groups = [None, "w1", "w2"] * 40
    glyphs = load(images, small_dataset[1], groups)
    np.testing.assert_array_equal(glyphs.images, small_dataset[0])
    np.testing.assert_array_equal(images, 255 - small_dataset[0])
    assert glyphs.groups.tolist() == ["", "w1", "w2"] * 40 and glyphs.parts is None


def test_like_reuses_normalisation_parameters(small_dataset):
    glyphs = load(*small_dataset, size=16, fit="stretch")
    field = load(1 - small_dataset[0][:7] / 255, like=glyphs)
    np.testing.assert_array_equal(field.bits, glyphs.bits[:7])
    assert field.labels is None
    with pytest.raises(InputError, match="`reference` needs labels"):
        audit(glyphs, reference=field)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: load(x), "found no labels"),
        (lambda x, y: load(x, y[1:]), "120 images need as many labels; got 119"),
        (lambda x, y: load(x[0, 0], y), "give a path, or images"),
        (lambda x, y: load("scans", y), "cannot say which file"),
        (lambda x, y: load(x, like=load(x, y), size=16), "`like` decides"),
        (lambda x, y: audit(x), "takes what `load` gives"),
        (lambda x, y: audit(load(x, y), seed=1), "did you mean `seeds`"),
        (lambda x, y: audit(load(x, y), analyses=[]).figure("forecast"), "use packing"),
    ],
)
def test_invalid_arguments_raise_input_error(small_dataset, call, message):
    with pytest.raises(InputError, match=message):
        call(*small_dataset)


@pytest.mark.slow
def test_the_command_and_audit_give_the_same_tables(tmp_path, mnist_arrays):
    rows = np.r_[np.flatnonzero(np.isin(mnist_arrays[1], [3, 5, 8]))[:400], 0, 0]
    path = files.write_npz(
        tmp_path / "a.npz", mnist_arrays[0][rows], mnist_arrays[1][rows], groups=rows % 12
    )
    models = {"linear_svm": None, "polynomial_svm": None}
    settings = {"seeds": [1], "fractions": [0.3], "classifiers": {"models": models}}
    settings |= {"search": {"max_queries": 350}, "figures": {"pdf": False, "dpi": 50}}
    studies.write_config(tmp_path / "s", datasets=[{"name": "a", "path": str(path)}], **settings)
    process = studies.run_glyphscope(tmp_path, "run", "-o", "s", "--papers")
    result = audit(load(path), papers=True, name="a", **settings)

    table_files = {file.stem: file for file in (tmp_path / "s/results").glob("a/tables/*.csv")}
    table_files["claims"] = tmp_path / "s/results/claims.csv"
    assert set(table_files) == set(result.tables) and len(table_files) > 30
    for name, table in result.tables.items():
        write_table(table, tmp_path / "table.csv")
        assert (tmp_path / "table.csv").read_bytes() == table_files[name].read_bytes(), name
    without_commands = [line for line in repr(result).splitlines() if "glyphscope." not in line]
    assert set(without_commands) <= set(process.stdout.splitlines())


@pytest.mark.slow
def test_an_audit_gives_figures_a_report_and_a_display(tmp_path, mnist_arrays):
    result = audit(
        load(mnist_arrays[0][:600], [f"<{digit}>" for digit in mnist_arrays[1][:600]]), name="scans"
    )
    assert "claims" not in result.tables and "distances" not in result.figures
    figure = result.figure("class_errors")
    heights = [bar.get_height() for bar in figure.axes[0].patches]
    assert heights == sorted(result.tables["class_errors"]["error"], reverse=True)
    figure.axes[0].set_xlabel("edited")
    figure.savefig(tmp_path / "figure.svg")
    assert "edited" in (tmp_path / "figure.svg").read_text()
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    display = result._repr_html_()
    assert page.count('<img src="data:image/png') >= 5 and "<3>" not in page
    assert "600 images in 10 classes" in display and display.count("<img") == 4
