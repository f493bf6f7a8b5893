"""Recognisers that run the user's code: a Python class or a shell command."""

import csv
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from glyphscope.config.recognisers import EstimatorHandle
from glyphscope.errors import InputError, RecogniserError
from glyphscope.io.names import get_estimator_file
from glyphscope.recognisers.task import TrainingTask
from glyphscope.recognisers.validation import PredictionColumns, PredictionValidator
from glyphscope.utils import progress

_FLAT_INPUT_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


@contextmanager
def _redirect_output(log_path: str) -> Iterator[None]:
    """Append stdout and stderr to `log_path` for the duration of the block.

    File descriptors are redirected, to include compiled libraries and child processes.
    """
    _flush_streams()
    with open(log_path, "ab") as file, ExitStack() as exit_stack:
        for descriptor in 1, 2:
            exit_stack.callback(os.close, saved_descriptor := os.dup(descriptor))
            exit_stack.callback(os.dup2, saved_descriptor, descriptor)
            os.dup2(file.fileno(), descriptor)
        exit_stack.callback(_flush_streams)
        try:
            yield
        except (Exception, SystemExit) as error:
            if not isinstance(error, InputError):
                _flush_streams()  # so that buffered output precedes the traceback
                traceback.print_exc()
            raise


@contextmanager
def capture_recogniser_errors(name: str) -> Iterator[None]:
    """Convert any failure in the block to a one-line error for the recogniser `name`.

    In a study, also redirect the block's output to the job's log.
    """
    try:
        with ExitStack() as exit_stack:
            if progress.job_log:
                exit_stack.enter_context(_redirect_output(progress.job_log))
            yield
    except InputError as error:
        raise RecogniserError(name, str(error)) from None
    except (Exception, SystemExit) as error:
        raise RecogniserError(name, f"{type(error).__name__}: {error}") from error


@contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    sys.path.insert(0, path_entry := str(directory.absolute()))
    try:
        yield
    finally:
        sys.path.remove(path_entry)


def _load_class(file: Path, name: str) -> Any:
    """Execute `file` as a module and return its attribute `name`.

    The module is named after `file` if that name is unused, so that subprocesses can import it.
    """
    if not file.is_file():
        raise InputError(f"{file}: no such file")
    path = str(file.absolute())
    existing_module = sys.modules.get(file.stem)
    is_name_available = (
        existing_module is None or getattr(existing_module, "__file__", None) == path
    )
    spec = spec_from_file_location(file.stem if is_name_available else f"user_{file.stem}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(file.read_bytes(), path, "exec"), vars(module))  # bypasses stale bytecode
    if not hasattr(module, name):
        raise InputError(f"{file} has no class `{name}`")
    return getattr(module, name)


def _create_estimator(task: TrainingTask) -> Any:
    """Return a new estimator whose unset `random_state` parameters are `task.seed`."""
    estimator_spec = task.settings["estimator"]
    arguments = task.settings["arguments"]
    if isinstance(estimator_spec, EstimatorHandle):
        factory = estimator_spec.value
    elif file := get_estimator_file(estimator_spec):
        factory = _load_class(file, estimator_spec.rpartition(":")[2])
    else:
        factory = pkgutil.resolve_name(estimator_spec)
    if isinstance(factory, type) or not hasattr(factory, "fit"):
        model = factory(**arguments)
    else:  # clone an instance, so that no fitted state leaks between folds
        from sklearn.base import clone

        model = clone(factory, safe=False)
        model = model.set_params(**arguments) if arguments else model
    if hasattr(model, "get_params"):
        seeds = {
            key: value for key, value in model.get_params().items() if key.endswith("random_state")
        }
        model.set_params(**{key: task.seed for key, value in seeds.items() if value is None})
    return model


def _get_library(model: Any) -> str:
    return str(model.fit.__module__).partition(".")[0]


def _get_final_estimator(model: Any) -> Any:
    """Return the estimator inside a scikit-learn pipeline or parameter search."""
    if _get_library(model) == "sklearn":
        if steps := getattr(model, "steps", None):
            return _get_final_estimator(steps[-1][1])
        if (estimator := getattr(model, "estimator", None)) is not None:
            return _get_final_estimator(estimator)
    return model


def _format_images(model: Any, images: np.ndarray) -> np.ndarray:
    """Return `images` flattened and scaled to [0, 1] if the library of `model` requires it."""
    if _get_library(model) in _FLAT_INPUT_LIBRARIES:
        return images.reshape(len(images), -1) / np.float32(255)
    return images


def run_estimator_recogniser(task: TrainingTask) -> np.ndarray:
    glyphs = task.glyphs
    estimator_spec = task.settings["estimator"]
    train, labels, test, inverse_order = task.shuffle_rows()
    label_names = np.array(glyphs.classes)[labels]
    validator = PredictionValidator(glyphs.classes, glyphs.ids[test])
    file = get_estimator_file(estimator_spec) if isinstance(estimator_spec, str) else None
    with (
        capture_recogniser_errors(task.name),
        _prepend_import_path(file.parent if file else Path()),
    ):
        model = _create_estimator(task)
        classes, codes = np.unique(label_names, return_inverse=True)
        takes_codes = _get_library(_get_final_estimator(model)) == "xgboost"  # rejects strings
        model.fit(
            _format_images(model, glyphs.read_grey_images(train)),
            codes if takes_codes else label_names,
        )
        test_images = _format_images(model, glyphs.read_grey_images(test))
        if not hasattr(model, "predict_proba"):
            predicted = model.predict(test_images)
            return validator.convert_labels(classes[predicted] if takes_codes else predicted)[
                inverse_order
            ]
        columns = classes if takes_codes else np.asarray(getattr(model, "classes_", classes))
        return validator.convert_probabilities(model.predict_proba(test_images), columns.tolist())[
            inverse_order
        ]


def fill_placeholders(command: str, values: Mapping[str, object]) -> str:
    """Replace each `{key}` of `values` in `command` by its shell-quoted value.

    Other braces and the shell's `${variable}` are left unchanged.
    """
    pattern = r"(?<!\$)\{(" + "|".join(values) + r")\}"
    return re.sub(pattern, lambda match: shlex.quote(str(values[match[1]])), command)


def _write_image_table(
    table_path: Path, images: np.ndarray, labels: np.ndarray | None = None
) -> list[str]:
    """Write `images` as PNG files, list them in the CSV `table_path`, and return their ids.

    The ids are new, because the dataset's ids often contain the label.
    """
    (directory := table_path.with_suffix("")).mkdir()
    ids = [f"{table_path.stem}_{index}" for index in range(len(images))]
    paths = [directory / f"{image_id}.png" for image_id in ids]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path, compress_level=1)
    columns = {"id": ids, "path": paths} | ({} if labels is None else {"label": list(labels)})
    with table_path.open("w", encoding="utf-8", newline="") as file:
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(file, lineterminator="\n").writerows(rows)
    return ids


def _run_shell_command(command: str) -> None:
    """Run `command` in bash and copy its output to stderr. Raise `InputError` if it fails."""
    # Append this interpreter's directory, as a fallback if PATH has no `python`.
    search_path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    with subprocess.Popen(
        ["bash", "-o", "pipefail", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PATH": search_path, "PYTHONUNBUFFERED": "1"},
        errors="replace",
    ) as process:
        last_line = ""
        for line in process.stdout or ():
            sys.stderr.write(line)
            last_line = line.strip() or last_line
    if process.returncode:
        detail = f": {last_line}" if last_line else ""
        raise InputError(f"its command exited with status {process.returncode}{detail}")


def _read_output(output_path: Path, ids: list[str]) -> PredictionColumns:
    """Return the columns of the CSV `output_path` except `id`, with rows in the order of `ids`."""
    if not output_path.is_file():
        raise InputError("its command wrote nothing to {output}; expected a CSV table")
    with output_path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = list(filter(None, csv.reader(file))) or [[]]
    if "id" not in header:
        raise InputError(f"its output has no column `id`; the header is `{','.join(header)}`")
    if ragged_rows := [row for row in rows if len(row) != len(header)]:
        raise InputError(
            f"its output has {len(header)} columns in the header, "
            f"but {len(ragged_rows[0])} in a row"
        )
    id_column = header.index("id")
    rows_by_id = {row[id_column]: row for row in rows}
    if missing_ids := [image_id for image_id in ids if image_id not in rows_by_id]:
        raise InputError(
            f"its output lacks {len(missing_ids):,} test ids, such as {missing_ids[0]}"
        )
    if len(rows) != len(ids):
        raise InputError(f"its output has {len(rows):,} rows for {len(ids):,} test images")
    return {
        column_name: [rows_by_id[image_id][index] for image_id in ids]
        for index, column_name in enumerate(header)
        if index != id_column
    }


def run_command_recogniser(task: TrainingTask) -> np.ndarray:
    glyphs = task.glyphs
    train, labels, test, inverse_order = task.shuffle_rows()
    label_names = np.array(glyphs.classes, object)[labels]
    with tempfile.TemporaryDirectory(prefix="glyphscope-") as directory:
        files = {name: Path(directory, f"{name}.csv") for name in ("train", "test", "output")}
        _write_image_table(files["train"], glyphs.read_grey_images(train), label_names)
        ids = _write_image_table(files["test"], glyphs.read_grey_images(test))
        values = {**files, "seed": task.seed, "threads": task.threads}
        with capture_recogniser_errors(task.name):
            _run_shell_command(fill_placeholders(task.settings["command"], values))
            columns = _read_output(files["output"], ids)
            validator = PredictionValidator(glyphs.classes, ids)
            return validator.convert_columns(columns, sorted(set(label_names)))[inverse_order]


def run(task: TrainingTask) -> np.ndarray:
    if task.settings["estimator"]:
        return run_estimator_recogniser(task)
    return run_command_recogniser(task)
