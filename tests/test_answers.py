"""The recogniser, forecast and data-value sections, on cases with a known result."""

import numpy as np
import pytest

from glyphscope import InputError, audit, load
from glyphscope.config.dataset import DatasetSettings
from glyphscope.pipeline.sources import Sources
from glyphscope.sections.spending.spending import CORRECT_LABELS_OPTION, NEW_GROUPS_OPTION

NEAREST_NEIGHBOR_SETTINGS = {
    "estimator": "sklearn.neighbors.KNeighborsClassifier",
    "arguments": {"n_neighbors": 1},
}


@pytest.fixture(scope="module")
def forecast_audit(mnist_arrays):
    glyphs = load(mnist_arrays[0][:1200], mnist_arrays[1][:1200], np.arange(1200) % 30)
    return audit(glyphs, analyses=["recognisers", "recogniser_forecast"])


@pytest.mark.slow
def test_recogniser_tables_are_consistent(forecast_audit):
    errors = forecast_audit.tables["recognisers"].set_index("recogniser")["error"]
    assert errors.index.tolist() == ["shape", "nearest"] and errors["shape"] < errors["nearest"] / 3
    shape_tables = {
        name: table.query("recogniser == 'shape'")
        for name, table in forecast_audit.tables.items()
        if "recogniser" in table
    }
    error_count = round(1200 * errors["shape"])
    assert len(shape_tables["misread"]) == shape_tables["confusions"]["count"].sum() == error_count
    for table in shape_tables["recogniser_classes"], shape_tables["recogniser_groups"]:
        assert table["count"] @ table["error"] == pytest.approx(error_count)
    assert shape_tables["recogniser_forecast"]["images"].tolist() == [1200, 2400, 12_000]
    assert shape_tables["recogniser_forecast"]["error"].iloc[0] == pytest.approx(errors["shape"])


@pytest.mark.slow
def test_forecast_approximates_the_error_of_a_larger_dataset(mnist_arrays, forecast_audit):
    larger_audit = audit(
        load(mnist_arrays[0][:2400], mnist_arrays[1][:2400]), analyses=["recognisers"]
    )
    forecast = forecast_audit.tables["recogniser_forecast"].set_index(["recogniser", "factor"])
    for row in larger_audit.tables["recognisers"].itertuples():
        current, doubled = (forecast.loc[row.recogniser, factor] for factor in (1, 2))
        assert doubled["low"] < row.high and row.low < doubled["high"]
        assert abs(doubled["error"] - row.error) < abs(current["error"] - row.error)


@pytest.mark.slow
def test_duplicates_and_groups_do_not_leak_into_training(mnist_arrays):
    """The labels are random, so only leakage through a duplicate or a group can predict them."""
    labels = np.random.default_rng(0).integers(4, size=150)
    duplicated = load(np.tile(mnist_arrays[0][:150], (2, 1, 1)), np.tile(labels, 2))
    group_labels = np.random.default_rng(0).integers(2, size=10)[mnist_arrays[1][:400]]
    grouped = load(mnist_arrays[0][:400], group_labels, groups=mnist_arrays[1][:400])
    for glyphs, min_error in (duplicated, 0.6), (grouped, 0.25):
        assert (
            audit(glyphs, analyses=["recognisers"]).tables["recognisers"]["error"].min() > min_error
        )


def get_best_options(glyphs, recogniser, **settings):
    table = audit(glyphs, analyses=["spending"], **settings).tables["spending"]
    return table.query("recogniser == @recogniser and best")["option"].tolist()


@pytest.mark.slow
def test_cleaning_is_best_for_a_recogniser_that_fits_wrong_labels(mnist_arrays):
    images = mnist_arrays[0][:1000]
    labels = mnist_arrays[1][:1000].copy()
    labels[:150] = (labels[:150] + np.random.default_rng(0).integers(1, 10, 150)) % 10
    glyphs = load(images, labels, np.arange(1000) % 20)
    assert get_best_options(glyphs, "mine", recognisers={"mine": NEAREST_NEIGHBOR_SETTINGS}) == [
        CORRECT_LABELS_OPTION
    ]


@pytest.mark.slow
def test_new_writers_are_best_when_writers_repeat_their_shapes(mnist_arrays):
    """Each synthetic writer has one digit per class, repeated three times with noise."""
    source_rows = np.concatenate(
        [np.flatnonzero(mnist_arrays[1] == digit)[:50] for digit in range(10)]
    )
    rows = np.repeat(source_rows, 3)
    rng = np.random.default_rng(0)
    images = mnist_arrays[0][rows] * rng.uniform(0.8, 1, (len(rows), 28, 28))
    glyphs = load(images, mnist_arrays[1][rows], np.repeat(np.arange(500) % 50, 3))
    assert get_best_options(glyphs, "mine", recognisers={"mine": NEAREST_NEIGHBOR_SETTINGS}) == [
        NEW_GROUPS_OPTION
    ]


def test_predictions_file_inside_the_dataset_directory_is_rejected(tmp_path):
    settings = {"path": str(tmp_path), "predictions": str(tmp_path / "out_of_fold.csv")}
    with pytest.raises(InputError, match="could be taken for the set's labels"):
        Sources(DatasetSettings(name="a", **settings))


class DegradingClassifier:
    """A 1-NN classifier that corrupts its labels if it has over 500 training images."""

    def fit(self, images, labels):
        self.images = images.reshape(len(images), -1) / 255
        self.labels = np.array(labels)
        if len(images) > 500:
            self.labels[::3] = self.labels[0]

    def predict(self, images):
        distances = np.square(self.images).sum(1) - images.reshape(-1, 784) @ self.images.T / 127.5
        return self.labels[distances.argmin(axis=1)]


@pytest.mark.slow
def test_increasing_error_curve_yields_no_forecast(mnist_arrays):
    glyphs = load(mnist_arrays[0][:1200], mnist_arrays[1][:1200])
    recognisers = {"mine": DegradingClassifier}
    result = audit(glyphs, analyses=["recogniser_forecast"], recognisers=recognisers)
    assert set(result.tables["recogniser_forecast"]["recogniser"]) == {"shape", "nearest"}
    assert "no forecast for mine: its error rises" in " ".join(
        result.findings["recogniser_forecast"]
    )


@pytest.mark.slow
def test_forecast_includes_the_label_noise_floor(mnist_arrays):
    labels = mnist_arrays[1][:2000].copy()
    labels[:100] = (labels[:100] + 3) % 10
    tables = audit(load(mnist_arrays[0][:2000], labels), analyses=["recogniser_forecast"]).tables
    forecast = tables["recogniser_forecast"].query("recogniser == 'shape' and factor == 10")
    assert forecast["error"].item() == pytest.approx(0.053, abs=0.006)
