"""`glyphscope train` and `predict`. Slow imports are in the functions, so `--help` is fast."""

import argparse
import logging
import math
import shlex
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glyphscope.cli.options import (
    add_config_options,
    add_cores_option,
    add_dataset_options,
    add_encoding_option,
    merge_correction_files,
    parse_path,
    parse_thread_count,
    reject_unknown_arguments,
)
from glyphscope.errors import TORCH_INSTALL_HINT, InputError
from glyphscope.utils import progress
from glyphscope.utils.atomic import replace_all_atomic

if TYPE_CHECKING:
    import pandas as pd

    from glyphscope.dataset.glyphs import Glyphs
    from glyphscope.io.source import Source
    from glyphscope.preprocessing.records import ImageBatch
    from glyphscope.recognisers.classifier import GlyphClassifier
    from glyphscope.recognisers.model_file import SavedModel

_TRAIN_EPILOG = """examples:
  glyphscope train scans/ -o model.npz                a directory for each class
  glyphscope train study -o model.npz                 with the study's corrections applied
  glyphscope train scans/ -o model.npz --target-error 0.5% --probabilities held-out.csv

If the target error leaves many images unaccepted and PyTorch is installed, a CNN is trained too. It
takes minutes, and is kept if it lowers the held-out error. A study is first brought up to date."""

_PREDICT_EPILOG = """examples:
  glyphscope predict model.npz new-scans/ -o predictions.csv

The columns are id, predicted, confidence and accepted. Unreadable files are listed and skipped."""

# The options that say how to read DATA, which a study has in its config instead.
_DATASET_OPTIONS = "labels", "groups", "encoding", "infer_groups", "corrections"


def parse_target_error(text: str) -> float:
    """Return a percentage or a fraction as a fraction.

    >>> parse_target_error("0.5%"), parse_target_error("0.02")
    (0.005, 0.02)
    """
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction < 0.5:  # a bare 0.5 is more likely a percentage without its sign
        raise InputError(
            f"--target-error must be above 0 and below 50%, as in 0.5% or 0.005; got `{text}`"
        )
    return fraction


def _add_output_option(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "-o", "--output", required=True, type=parse_path, metavar="FILE", help=help_text
    )


def add_train_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "train",
        help="train a classifier with a reject threshold, and save it",
        description="Train a classifier on DATA, and fit the confidence at which it is accepted.",
        epilog=_TRAIN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "data", metavar="DATA", help="a directory, archive or file, a preset's name, or a study"
    )
    _add_output_option(parser, "the model file to write")
    parser.add_argument(
        "--target-error", default="1%", metavar="RATE", help="on accepted images; default: 1%%"
    )
    parser.add_argument(
        "--cnn",
        action=argparse.BooleanOptionalAction,
        help="whether to try a CNN too; default: if PyTorch is installed and shape rejects many",
    )
    parser.add_argument(
        "--probabilities",
        type=parse_path,
        metavar="FILE",
        help="also write the out-of-fold class probabilities as CSV",
    )
    add_dataset_options(parser, "decisions downloaded from a report")
    parser.add_argument(
        "--dataset", metavar="NAME", help="one of a study's sets, if it has several"
    )
    add_config_options(parser)
    return parser


def add_predict_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "predict",
        help="classify images with a saved model",
        description="Classify IMAGES, and say which predictions can be accepted without review.",
        epilog=_PREDICT_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model", type=parse_path, metavar="MODEL", help="from `glyphscope train`")
    parser.add_argument(
        "images", type=parse_path, metavar="IMAGES", help="a directory, archive or file"
    )
    _add_output_option(parser, "the CSV file to write")
    add_encoding_option(parser)
    add_cores_option(parser)
    return parser


def _print_note(message: object, *_: object) -> None:
    print(message, file=sys.stderr)


@contextmanager
def _report_progress(command: str) -> Iterator[None]:
    """Show progress bars, log messages and warnings on standard error, one line each."""
    logger = logging.getLogger("glyphscope")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    progress.job_name = command
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_note  # type: ignore[assignment]
            yield
    finally:
        progress.job_name = None
        logger.removeHandler(handler)


def _validate_options(options: argparse.Namespace, inputs: list[Path], outputs: list[Path]) -> int:
    """Check the arguments before any work is done, and return the thread count."""
    reject_unknown_arguments(options)
    used_paths = [path.resolve() for path in inputs]
    for path in outputs:
        if path.is_dir():
            raise InputError(f"{path}: expected the path of an output file; got a directory")
        if path.resolve() in used_paths:
            raise InputError(f"{path} is also another argument; specify a different output file")
        used_paths.append(path.resolve())
    return parse_thread_count(options.cores)


def _select_dataset(options: argparse.Namespace, datasets: list[Any]) -> str:
    from glyphscope.config.dataset import Role

    names = [dataset.name for dataset in datasets]
    labelled_names = [dataset.name for dataset in datasets if dataset.role is Role.LABELLED]
    candidates = [options.dataset] if options.dataset else labelled_names or names
    if len(candidates) != 1 or candidates[0] not in names:
        raise InputError(f"--dataset must name one of the study's sets: {', '.join(names)}")
    return str(candidates[0])


@contextmanager
def _open_study(
    options: argparse.Namespace, directory: Path, preset: str | None = None
) -> Iterator["Glyphs"]:
    """Bring the study's dataset up to date, and yield it while the study is locked."""
    from glyphscope.cli.run import run_workflow
    from glyphscope.cli.study_config import ConfigTransaction, StudyRequest, plan_request
    from glyphscope.steps import paths
    from glyphscope.steps.file_store import load_cached_glyphs

    request = StudyRequest(directory, extra_configs=options.configfile, settings=options.config)
    if preset:
        request.data = [preset]
        request.dataset_options = [{name: getattr(options, name) for name in _DATASET_OPTIONS[:-1]}]
        request.corrections = options.corrections
    with ConfigTransaction(directory) as transaction:
        try:
            update = plan_request(request)
            name = _select_dataset(options, update.datasets)
        except InputError:
            transaction.roll_back(keep_first_config=False)
            raise
        transaction.write_files(update.file_contents)
        files = {key: template.format(name=name) for key, template in paths.GLYPHS.items()}
        overrides = {"output": directory, "passed": list(files.values())}
        if run_workflow(argparse.Namespace(**vars(options) | overrides), update, is_dry_run=False):
            raise InputError(f"{options.data}: the data could not be read, so nothing was trained")
        yield load_cached_glyphs({key: str(directory / file) for key, file in files.items()})


@contextmanager
def _open_training_data(options: argparse.Namespace, threads: int) -> Iterator["Glyphs"]:
    from glyphscope.cli.study_config import read_dataset_entries
    from glyphscope.dataset.load import load
    from glyphscope.io.presets import PRESETS

    path = parse_path(options.data)
    settings = {
        name: value
        for name in _DATASET_OPTIONS
        if (value := getattr(options, name)) not in (None, [])
    }
    if path.is_dir() and (options.configfile or read_dataset_entries(path / "config.yaml")):
        if settings:
            raise InputError(
                f"{path} is a study, whose own settings apply; got a value for "
                f"`{next(iter(settings))}`, which belongs on `glyphscope run`"
            )
        with _open_study(options, path) as glyphs:
            yield glyphs
    elif options.dataset or options.configfile or options.config:
        raise InputError(f"--dataset, --config and --configfile need a study; {path} is not one")
    elif options.data in PRESETS and not path.exists():
        # The finaliser of a TemporaryDirectory would also run when Snakemake's fork exits.
        directory = Path(tempfile.mkdtemp())
        try:
            with _open_study(options, directory, options.data) as glyphs:
                yield glyphs
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    else:
        with merge_correction_files(options.corrections) as corrections:
            settings["corrections"] = corrections
            glyphs = load(path, threads=threads, **settings)
        yield glyphs


def _describe_cnn(classifier: "GlyphClassifier") -> list[str]:
    if not (comparison := classifier.cnn_comparison_):
        if classifier.use_cnn != "auto":
            return []
        if find_spec("torch"):
            return ["No CNN was tried, since it could accept few more images; --cnn tries one."]
        return ["No CNN was tried, since PyTorch is not installed."]
    errors = (
        f"On {comparison.image_count:,} held-out images, shape errs on "
        f"{comparison.shape_error:.2%} and the CNN on {comparison.cnn_error:.2%}"
    )
    cost = f"The CNN took {comparison.seconds:.0f} s to train"
    if not comparison.weight:
        return [
            f"{errors}. Combining them shows no gain, so the model is shape alone.",
            f"{cost}; --no-cnn skips it.",
        ]
    return [
        f"{errors}. The model combines them, and errs on {comparison.combined_error:.2%}.",
        f"{cost}. It needs PyTorch to predict, and is several times slower; --no-cnn skips it.",
    ]


def _describe_validation(classifier: "GlyphClassifier") -> list[str]:
    validation = classifier.validation_
    if not validation.image_count:
        return []  # `fit` has warned
    target = f"a target error of {100 * classifier.target_error:g}%"
    error = f"Held-out error: {validation.error:.2%} of {validation.image_count:,} images."
    if not validation.coverage:
        return [
            error,
            f"No prediction will be accepted: these images cannot confirm {target} at any "
            "confidence. Add images, correct labels, or raise --target-error.",
        ]
    return [
        error,
        f"For {target}, a confidence of at least {classifier.threshold_:.4f} is accepted: "
        f"{validation.coverage:.1%} of them, with an error of {validation.accepted_error:.2%}.",
    ]


def _tabulate_probabilities(classifier: "GlyphClassifier", glyphs: "Glyphs") -> "pd.DataFrame":
    import pandas as pd

    columns = [f"probability_{name}" for name in classifier.classes_]
    probabilities = pd.DataFrame(classifier.oof_probabilities_, columns=columns)
    table = pd.DataFrame({"id": glyphs.ids, "label": glyphs.labels})
    return pd.concat([table, probabilities], axis=1)


def execute_train(options: argparse.Namespace) -> int:
    from glyphscope.io.names import parse_label_spec

    target_error = parse_target_error(options.target_error)
    inputs = [parse_path(options.data), *options.corrections, *options.configfile]
    inputs += [parse_label_spec(spec).file for spec in (options.labels, options.groups)]
    outputs = list(filter(None, [options.output, options.probabilities]))
    threads = _validate_options(options, list(filter(None, inputs)), outputs)
    if options.cnn and not find_spec("torch"):
        raise InputError(f"--cnn needs PyTorch: {TORCH_INSTALL_HINT}")

    from glyphscope.recognisers.classifier import GlyphClassifier
    from glyphscope.tables import write_table

    start_time = time.perf_counter()
    with _report_progress("train"), _open_training_data(options, threads) as glyphs:
        if glyphs.labels is None:
            raise InputError(f"{options.data}: has no labels; specify them with --labels")
        for path in outputs:  # an unwritable directory fails here, and not after the training
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        classifier = GlyphClassifier(
            target_error, use_cnn="auto" if options.cnn is None else options.cnn, threads=threads
        ).fit(glyphs)
        classifier.save(options.output)
        if options.probabilities:
            with replace_all_atomic([options.probabilities]) as [temporary_path]:
                write_table(_tabulate_probabilities(classifier, glyphs), temporary_path)
        image_count = int((glyphs.labels != "").sum())
    print(
        f"Trained on {image_count:,} images of {len(classifier.classes_):,} classes in "
        f"{time.perf_counter() - start_time:.0f} s.",
        *_describe_cnn(classifier),
        *_describe_validation(classifier),
        f"Model: {options.output}",
        f"  $ glyphscope predict {shlex.quote(str(options.output))} IMAGES -o predictions.csv",
        sep="\n",
    )
    return 0


def _iter_readable_batches(source: "Source") -> Iterator[tuple[list[str], "ImageBatch"]]:
    """Yield the ids and images of each batch. Unusable images are added to `source.skipped`."""
    import numpy as np

    from glyphscope.io.readers import read_batches
    from glyphscope.preprocessing.records import make_image_batch

    for batch in read_batches(source):
        if not batch.ids:
            continue
        images = make_image_batch(batch.images)
        invalid_indices = images.find_non_finite().tolist()
        source.skipped += [(batch.ids[index], "a pixel is not finite") for index in invalid_indices]
        if not invalid_indices:
            yield list(batch.ids), images
        elif len(indices := np.delete(np.arange(len(batch.ids)), invalid_indices)):
            yield [batch.ids[index] for index in indices.tolist()], images.select_images(indices)


def predict_source(saved: "SavedModel", source: "Source") -> "pd.DataFrame":
    """Return the id, predicted class, confidence and novelty flags of each readable image.

    Only a few batches of pixels are in memory at a time.
    """
    import pandas as pd
    from threadpoolctl import threadpool_limits

    from glyphscope.utils.parallel import map_in_threads

    def predict_batch(batch: tuple[list[str], "ImageBatch"]) -> pd.DataFrame:
        ids, images = batch
        probabilities, is_outlier, is_atypical = saved.model.score_images(images)
        predicted = saved.classes[probabilities.argmax(axis=1)].astype(str)
        confidence = probabilities.max(axis=1)
        table = pd.DataFrame({"id": ids, "predicted": predicted, "confidence": confidence})
        return table.assign(is_outlier=is_outlier, is_atypical=is_atypical)

    threads = 1 if saved.model.network else source.threads  # PyTorch's settings are global
    with threadpool_limits(1, "blas"):
        tables = list(map_in_threads(predict_batch, _iter_readable_batches(source), threads))
    if not tables:
        cause = "".join(f" ({name}: {reason})" for name, reason in source.skipped[:1])
        raise InputError(f"{source.path}: expected images; found none that can be read{cause}")
    return pd.concat(tables, ignore_index=True)


def _describe_predictions(saved: "SavedModel", table: "pd.DataFrame") -> Iterator[str]:
    accepted = table["accepted"]
    yield f"Accepted {accepted.sum():,} of {len(table):,} predictions ({accepted.mean():.1%})."
    if math.isinf(saved.model.threshold):
        yield "This model accepts nothing: its training set could not confirm its target error."
    if outlier_count := table["is_outlier"].sum():
        yield f"Blank or unlike the training set, and so not accepted: {outlier_count:,}."
    drift = saved.model.novelty_model.detect_drift(table["is_atypical"].to_numpy())
    if drift.has_drifted:
        yield (
            f"Warning: this batch has drifted. {drift.atypical_fraction:.0%} of its images are "
            f"atypical, against {drift.expected_fraction:.0%} in training, so the target error of "
            f"{100 * saved.params['target_error']:g}% may not hold. Label some of them and train "
            "again."
        )


def execute_predict(options: argparse.Namespace) -> int:
    threads = _validate_options(options, [options.model, options.images], [options.output])

    from glyphscope.config.dataset import DatasetSettings
    from glyphscope.config.fields import validate_settings
    from glyphscope.io.source import Source
    from glyphscope.recognisers.model_file import SavedModel
    from glyphscope.tables import write_table

    settings = {"name": "images", "path": ".", "encoding": options.encoding or "utf-8"}
    saved = SavedModel.load(options.model)
    shape = saved.model.input_shape
    source = Source(
        options.images,
        shape=shape if shape and shape[0] != shape[1] else None,  # a square is inferred
        external_roles=["labels"],
        encoding=validate_settings(DatasetSettings, settings).encoding,
        skip_oversized=True,
        threads=threads,
    )
    with _report_progress("predict"):
        table = predict_source(saved, source)
    table["accepted"] = table["confidence"] >= saved.model.threshold
    with replace_all_atomic([options.output]) as [temporary_path]:
        write_table(table[["id", "predicted", "confidence", "accepted"]], temporary_path)
    for note in [*source.warnings, *(f"Skipped {name}: {why}" for name, why in source.skipped)]:
        _print_note(note)
    print(*_describe_predictions(saved, table), sep="\n")
    if source.skipped:
        print(f"Skipped as unreadable, and absent from the table: {len(source.skipped):,}.")
    print(f"Predictions: {options.output}")
    return 0
