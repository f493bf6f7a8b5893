"""User-defined estimators and commands, precomputed predictions and embeddings, and the CNN."""

import re
import shlex
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import glyphscope
from files import write_class_directories, write_npz
from glyphscope.config.recognisers import NetworkSettings, RecogniserSettings
from glyphscope.errors import InputError
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.pipeline.code_digest import hash_command_code, hash_estimator_code
from glyphscope.recognisers import cnn, external
from glyphscope.recognisers.external import fill_placeholders
from glyphscope.recognisers.precomputed import read_embeddings, read_predictions
from glyphscope.recognisers.task import TrainingTask
from in_process import compute_tables
from studies import ROOT, write_config
from studies import run_glyphscope as run_cli

EXAMPLE_DIRECTORY = ROOT / "examples" / "recogniser"
PYTHON = shlex.quote(sys.executable)
# The natural and lexicographic orders differ, and naive CSV or shell handling alters some names.
CLASS_NAMES = np.array(["2", "10", "007", "NA", "a,b", '"', "é", "label", "$(x)", "{test}"])


@pytest.fixture(scope="module")
def mnist_sample(mnist_arrays):
    images, labels = mnist_arrays
    rows = np.concatenate([np.flatnonzero(labels == label)[:30] for label in np.unique(labels)])
    return images[rows], labels[rows].astype(int)


@pytest.fixture(scope="module")
def glyphs(mnist_sample):
    return glyphscope.load(mnist_sample[0], CLASS_NAMES[mnist_sample[1]])


@pytest.fixture(scope="module")
def file_glyphs(mnist_sample, tmp_path_factory):
    write_class_directories(directory := tmp_path_factory.mktemp("scans"), *mnist_sample)
    return glyphscope.load(directory)


def make_task(glyphs, seed=0, **settings):
    test = np.arange(0, len(glyphs), 3)
    train = np.setdiff1d(np.arange(len(glyphs)), test)
    recogniser_settings = RecogniserSettings(**settings).model_dump()
    return TrainingTask(
        "mine", recogniser_settings, glyphs, None, train, glyphs.label_codes[train], test, seed, 1
    )


def compute_accuracy(glyphs, probabilities):
    return np.mean(probabilities.argmax(axis=1) == glyphs.label_codes[::3])


def get_error_rates(result_tables):
    return result_tables["recognisers"].set_index("recogniser")["error"]


class StubClassifier:
    def __init__(self, make_output):
        self.answer = make_output

    def fit(self, images, labels):
        assert images.dtype == np.uint8 and images.ndim == 3 and labels.dtype.kind == "U"

    def predict_proba(self, images):
        return self.answer(len(images))


class ClassifierWithoutClassesAttribute:
    """A classifier without `classes_`, whose probability columns are in sorted label order."""

    def fit(self, images, labels):
        self.model = KNeighborsClassifier(1).fit(images.reshape(len(images), -1) / 255, labels)

    def predict_proba(self, images):
        return self.model.predict_proba(images.reshape(len(images), -1) / 255)


@pytest.mark.slow
def test_every_estimator_specification_matches_naive_cross_validation(glyphs, tmp_path):
    recognisers = {
        "named": {"estimator": "sklearn.neighbors.KNeighborsClassifier", "n_neighbors": 1},
        "given": {"estimator": KNeighborsClassifier, "arguments": {"n_neighbors": 1}},
        "instance": KNeighborsClassifier(1),
        "sorting": ClassifierWithoutClassesAttribute,
    }
    result = glyphscope.audit(glyphs, analyses=["recognisers"], recognisers=recognisers)
    pixels = glyphs.images.reshape(len(glyphs), -1) / 255
    error_count = 0
    for fold in make_group_folds(glyphs.group_codes, glyphs.copies, glyphs.label_codes, 5):
        nearest = [
            np.linalg.norm(pixels[fold.train] - pixels[row], axis=1).argmin() for row in fold.test
        ]
        error_count += np.sum(glyphs.labels[fold.train][nearest] != glyphs.labels[fold.test])
    np.testing.assert_allclose(
        get_error_rates(result.tables)[list(recognisers)], error_count / len(glyphs)
    )
    assert not hasattr(recognisers["instance"], "classes_")
    result.save_report(tmp_path / "report.html")


@pytest.mark.slow
def test_estimator_without_probabilities_supports_a_full_audit(file_glyphs):
    recognisers = {
        "svm": {"estimator": f"{EXAMPLE_DIRECTORY}/my_model.py:Recogniser", "penalty": 10}
    }
    result = glyphscope.audit(file_glyphs, recognisers=recognisers).tables
    assert 0 < get_error_rates(result)["svm"] < 0.25
    assert np.isfinite(result["suspects"].select_dtypes("number").filter(like="prob")).all(
        axis=None
    )


@pytest.mark.parametrize(
    ("make_output", "message"),
    [
        (lambda n: np.full((n, 10), np.nan), "NaN or infinite for 100 images"),
        (lambda n: np.full((n, 5), 0.2), "5 columns for 10 classes"),
        (lambda n: np.full((n - 1, 10), 0.1), r"shape \(99, 10\) for 100 images"),
        (lambda n: np.full((n, 10), -2.3), "softmax"),
        (lambda n: 1 / 0, "ZeroDivisionError"),
        (lambda n: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_invalid_estimator_output_is_reported(glyphs, make_output, message):
    with pytest.raises(InputError, match=f"^the recogniser `mine` failed: .*{message}"):
        external.run(make_task(glyphs, estimator=StubClassifier(make_output)))


@pytest.mark.parametrize(
    ("recognisers", "message"),
    [
        ({"mine": {"estimator": "a.B", "fold": 3}}, "did you mean `folds`"),
        ({"mine": {"estimater": "a.B"}}, "did you mean `estimator`"),
        ({"mine": {"estimator": "model.py"}}, "my_model.py:Recogniser"),
        ({"mine": {"command": "train.sh"}}, "needs its files"),
        ({"cnn": {"arguments": {"epoch": 3}}}, "did you mean `epochs`"),
        ({"shape": {"arguments": {"a": 3}}}, "takes no `arguments`"),
    ],
)
def test_invalid_recogniser_setting_is_reported(glyphs, recognisers, message):
    with pytest.raises(InputError, match=message):
        glyphscope.audit(glyphs, recognisers=recognisers)


@pytest.mark.slow
def test_command_round_trips_labels_with_special_characters(glyphs):
    training_task = make_task(
        glyphs, command=f"{PYTHON} {EXAMPLE_DIRECTORY}/train.py {{train}} {{test}} {{output}}"
    )
    rows = glyphs.images.reshape(len(glyphs), -1).astype(float)
    means = np.array(
        [
            rows[training_task.train][training_task.labels == label].mean(axis=0)
            for label in range(10)
        ]
    )
    nearest = np.linalg.norm(rows[training_task.test, None] - means, axis=2).argmin(axis=1)
    np.testing.assert_array_equal(external.run(training_task), np.eye(10)[nearest])


def test_command_input_does_not_leak_test_labels(file_glyphs, tmp_path):
    copy_command = f"cp -r $(dirname {{test}})/. {tmp_path}; "
    predict_command = (
        """awk -F, 'NR==1 {print "id,label"} NR>1 {print $1 ",3"}' {test} > {output}"""
    )
    training_task = make_task(file_glyphs, command=copy_command + predict_command)
    assert external.run(training_task)[:, 3].all()
    table = pd.read_csv(tmp_path / "test.csv")
    assert list(table) == ["id", "path"]
    assert list(table["id"]) == [f"test_{index}" for index in range(100)]
    assert table["path"].str.contains(r"/test/test_\d+\.png$").all()
    labels_by_pixels = dict(
        zip(map(np.ndarray.tobytes, file_glyphs.images), file_glyphs.label_codes, strict=True)
    )
    test_images = [Image.open(tmp_path / "test" / f"{image_id}.png") for image_id in table["id"]]
    test_labels = [labels_by_pixels[image.tobytes()] for image in test_images]
    assert np.mean(np.diff(test_labels) == 0) < 0.3  # `scans` is sorted by class


def test_placeholders_are_quoted_and_other_braces_are_preserved():
    expanded_command = fill_placeholders(
        "go {train} ${train} {a,b} {}", {"train": "it's {test}", "test": 1}
    )
    assert shlex.split(expanded_command) == ["go", "it's {test}", "${train}", "{a,b}", "{}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("echo oh no; exit 4; {output}", "status 4: oh no"),
        ("true {output}", "wrote nothing"),
        ("head -5 {test} > {output}", "lacks 96 test ids"),
        ("cp {test} {output}", "must be a column `label`"),
        ("sed '1s/path/label/; s/,\\/.*/,cat/' {test} > {output}", "`cat` is no class"),
        ("sed '1s/path/0,1/; s/,\\/.*/,1,0/' {test} > {output}", "no column for the class `2`"),
    ],
)
def test_command_failure_is_reported(file_glyphs, content, message):
    with pytest.raises(InputError, match=f"^the recogniser `mine` failed: .*{message}"):
        external.run(make_task(file_glyphs, command=content))


@pytest.mark.parametrize(
    "edited_path", ["my code/model.py", "my code/layers.py", "run.sh", "out.log"]
)
def test_digest_depends_only_on_user_code(tmp_path, monkeypatch, edited_path):
    def compute_digests():
        return [
            hash_estimator_code.__wrapped__("my code/model.py:Model"),
            hash_command_code.__wrapped__("sh run.sh {output} > out.log"),
        ]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "my code").mkdir()
    texts = {"my code/model.py": "import layers", "run.sh": "python 'my code/model.py'"}
    for name, content in (texts | {"my code/layers.py": "", "out.log": ""}).items():
        (tmp_path / name).write_text(content)
    old_digests = compute_digests()
    (tmp_path / edited_path).write_text(texts.get(edited_path, "") + "\nx = 1")
    changed = [
        old_digest != new_digest
        for old_digest, new_digest in zip(old_digests, compute_digests(), strict=True)
    ]
    assert changed == [edited_path.endswith(".py"), edited_path != "out.log"]


def make_probabilities(glyphs):
    """Return probabilities that misclassify every tenth image."""
    codes = (glyphs.label_codes + (np.arange(len(glyphs)) % 10 == 0)) % 10
    return 0.02 + 0.8 * np.eye(10)[codes]


def make_probability_table(glyphs):
    table = pd.DataFrame(make_probabilities(glyphs), columns=glyphs.classes).iloc[:, ::-1]
    return table.assign(id=glyphs.ids).sample(frac=1, random_state=0)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "hard", "tsv", "npz", "frame"])
@pytest.mark.slow
def test_predictions_are_joined_by_id(file_glyphs, tmp_path, file_format):
    table = make_probability_table(file_glyphs)
    file = tmp_path / f"own.{file_format.replace('hard', 'csv')}"
    probabilities = table[file_glyphs.classes]
    label_table = table[["id"]].assign(
        label=file_glyphs.labels[table.index], predicted=probabilities.idxmax(axis=1)
    )
    {
        "csv": lambda: table.to_csv(file),
        "parquet": lambda: table.to_parquet(file, index=False),
        "hard": lambda: label_table.to_csv(file, index=False),
        "tsv": lambda: label_table[["id", "predicted"]].to_csv(
            file, sep="\t", index=False, header=False
        ),
        "npz": lambda: np.savez(file, ids=table["id"].to_numpy(str), probabilities=probabilities),
        "frame": lambda: None,
    }[file_format]()
    result = compute_tables(
        file_glyphs, "recognisers", predictions=table if file_format == "frame" else file
    )
    assert get_error_rates(result)["predictions"] == pytest.approx(0.1)
    assert set(result["misread"].query("recogniser == 'predictions'")["id"]) == set(
        file_glyphs.ids[::10]
    )


def test_array_is_matched_by_position_in_either_class_order(glyphs, file_glyphs, tmp_path):
    for order in np.arange(10), np.argsort(glyphs.classes):
        np.save(file := tmp_path / "own.npy", make_probabilities(glyphs)[:, order])
        np.testing.assert_allclose(
            read_predictions(glyphs, {"file": file}), make_probabilities(glyphs), 1e-5
        )
    with pytest.raises(InputError, match="order of image files is undefined"):
        read_predictions(file_glyphs, {"file": file})
    with pytest.raises(InputError, match="299 rows for 300 images"):
        read_predictions(glyphs, {"values": make_probabilities(glyphs)[1:]})


def test_relabel_applies_to_predictions(file_glyphs):
    table = make_probability_table(file_glyphs).rename(columns={"0": "O"}).assign(junk=0.0)
    probabilities = read_predictions(
        file_glyphs, {"values": table, "relabel": {"O": "0", "junk": None}}
    )
    np.testing.assert_allclose(probabilities, make_probabilities(file_glyphs), 1e-5)


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table, _: table[3:], "lacks 3 of the 300 images"),
        (lambda table, _: table.assign(id=np.sort(table["id"])), "no better than chance"),
        (lambda table, _: table.assign(cat=0), "`cat` is no class"),
        (lambda table, _: table.assign(**{"3": np.nan}), "NaN"),
        (lambda table, _: pd.concat([table, table[:1].assign(**{"3": 0})]), "twice"),
        (
            lambda _, glyphs: pd.DataFrame({"id": glyphs.ids, "label": glyphs.labels}),
            "be out-of-fold",
        ),
    ],
)
def test_invalid_predictions_are_rejected(file_glyphs, tmp_path, corrupt_table, message):
    corrupt_table(make_probability_table(file_glyphs), file_glyphs).to_csv(
        tmp_path / "own.csv", index=False
    )
    with pytest.raises(InputError, match=f"^predictions: .*{message}"):
        read_predictions(file_glyphs, {"file": tmp_path / "own.csv"})


@pytest.mark.slow
def test_embeddings_are_joined_by_id_and_used_as_features(file_glyphs, tmp_path):
    noise = np.random.default_rng(0).normal(size=(len(file_glyphs), 10))
    for vectors, low, high in (
        (noise, 0.8, 1),
        (noise + 8 * np.eye(10)[file_glyphs.label_codes], 0, 0.02),
    ):
        table = pd.DataFrame(vectors).assign(
            id=file_glyphs.ids, label=file_glyphs.label_codes * 100
        )
        table[::-1].to_csv(tmp_path / "own.csv", index=False)
        result = compute_tables(file_glyphs, "recognisers", embeddings=tmp_path / "own.csv")
        assert low <= get_error_rates(result)["embeddings"] <= high
    with pytest.raises(InputError, match="^embeddings: .*NaN"):
        read_embeddings(file_glyphs, {"values": noise * np.nan})


@pytest.mark.slow
def test_cnn_is_accurate_and_deterministic_per_seed(glyphs):
    pytest.importorskip("torch")
    first, repeated, new_digest = (
        cnn.run(make_task(glyphs, seed, arguments={"epochs": 10})) for seed in (0, 0, 1)
    )
    assert compute_accuracy(glyphs, first) > 0.6
    assert np.array_equal(first, repeated) and not np.array_equal(first, new_digest)


@pytest.mark.slow
@pytest.mark.parametrize("image_shape", [(3, 40), (48, 48)])
def test_restored_cnn_predicts_a_single_image_as_in_a_batch(image_shape):
    pytest.importorskip("torch")
    images = np.random.default_rng(0).integers(256, size=(3, *image_shape), dtype=np.uint8)
    model = cnn.fit_network(images, np.arange(3), 4, NetworkSettings(epochs=1, batch=2), 0, 1)
    restored = cnn.NetworkClassifier.from_arrays(model.to_arrays())
    expected = model.predict_proba(images)[:1]
    np.testing.assert_allclose(restored.predict_proba(images[:1]), expected, atol=1e-4)


def test_cnn_without_pytorch_reports_the_install_command(glyphs, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"pip install '\.\[cnn\]'"):
        cnn.run(make_task(glyphs))


@pytest.mark.slow
def test_study_reruns_edited_recognisers_and_reports_failures(mnist_sample, tmp_path):
    def run_study(status=0):
        logs = directory / "logs"
        modification_times = {log: log.stat().st_mtime_ns for log in logs.rglob("*.log")}
        target = "results/set/tables/recognisers.csv"
        process = run_cli(directory, "run", "-o", ".", "--", target, status=status)
        updated = [
            log
            for log in logs.rglob("*.log")
            if modification_times.get(log) != log.stat().st_mtime_ns
        ]
        return process.stderr, {log.stem.split("_")[0] for log in updated} - {"recognisers"}

    directory = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "my study")
    fast_settings = {"folds": 2, "curve": False}
    write_npz(tmp_path / "set.npz", *mnist_sample)
    np.save(directory / "own.npy", np.where(np.arange(300) % 10, mnist_sample[1], 0))
    recognisers = {
        "svm": {"estimator": "my_model.py:Recogniser"} | fast_settings,
        "means": {"command": "echo {a,b}; python train.py {train} {test} {output}"} | fast_settings,
    }
    recognisers["means"]["command"] = recognisers["means"]["command"].replace("python", PYTHON)
    datasets = [{"name": "set", "path": "../set.npz", "predictions": "own.npy"}]
    write_config(directory, datasets=datasets, recognisers=recognisers)
    assert run_study()[1] >= {"svm", "means", "shape", "predictions"}
    assert "\na b\n" in (directory / "logs/set/train/means_all_seed0_fold0.log").read_text()

    np.save(directory / "own.npy", np.where(np.arange(300) % 5, mnist_sample[1], 0))
    (directory / "train.py").write_text((EXAMPLE_DIRECTORY / "train.py").read_text() + "print()\n")
    assert run_study()[1] == {"means", "predictions"}

    (directory / "my_model.py").write_text(
        "print('warming up')\nraise RuntimeError('no\\nweights')"
    )
    stderr, updated = run_study(status=1)
    [line] = [line for line in stderr.splitlines() if line.startswith("glyphscope:")]
    log = re.fullmatch(r".* `svm` failed: RuntimeError: no weights \(see (.*)\)", line)[1]
    assert updated == {"svm"} and "Traceback" not in stderr and "warming up" not in stderr
    assert re.search("warming up.*my_model.py", (directory / log).read_text(), re.DOTALL)
