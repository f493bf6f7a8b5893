"""`glyphscope export`: update a study's datasets, and export them with corrections applied."""

import argparse
from contextlib import chdir
from pathlib import Path

from glyphscope.cli.run import run_workflow
from glyphscope.cli.study_config import ConfigTransaction, StudyRequest, plan_request
from glyphscope.config.dataset import DatasetSettings, Role
from glyphscope.errors import InputError
from glyphscope.io import label_tables
from glyphscope.io.entries import check_outside_sources
from glyphscope.io.hashing import Origin
from glyphscope.io.source import Source
from glyphscope.model_selection.fractions import Fractions, parse_fractions
from glyphscope.pipeline.sources import Sources
from glyphscope.steps import paths
from glyphscope.utils.atomic import check_output_directory, create_directory_atomic

_REQUIRED_FILES = [*paths.get_table_paths("splits").values(), *paths.GLYPHS.values()]
_PREDICTIONS_FILE = paths.get_table_path("predictions")


def _validate_export_options(options: argparse.Namespace) -> None:
    if options.passed:
        raise InputError(f"export does not take {options.passed[0]}; see glyphscope export --help")
    if not options.study.is_dir() or not (
        options.configfile or (options.study / "config.yaml").is_file()
    ):
        raise InputError(
            f"{options.study} is not a study with a config.yaml; make one with `glyphscope run "
            "DATA -o STUDY`, or name its config with --configfile"
        )
    check_output_directory(options.output)
    if options.extend:
        if not options.extend.is_dir():
            raise InputError(f"--extend: {options.extend} is not a directory")
        check_outside_sources(options.output, [options.extend])


def _find_previous_export(directory: Path | None, name: str) -> Path | None:
    """Return the export of the dataset `name`, which is a subdirectory if there are several."""
    if directory and (directory / name / label_tables.MANIFEST_FILE_NAME).is_file():
        return directory / name
    return directory


def _get_origin(dataset: DatasetSettings, study_directory: Path) -> Origin:
    with chdir(study_directory):
        sources = Sources(dataset)
        return Origin(Source(sources.path, **sources.get_ingest_settings()))


def _write_exports(
    origins: dict[str, Origin], options: argparse.Namespace, fractions: Fractions | None
) -> None:
    from glyphscope.exporters.api import ExportOptions, write_export
    from glyphscope.pipeline.code_digest import hash_step_code
    from glyphscope.sections import splits
    from glyphscope.steps.file_store import load_cached_glyphs, make_memoizer
    from glyphscope.tables import read_table

    # The digest of the job `splits_tables`, so that its duplicate searches are reused
    code_digest = hash_step_code("analyse", Path(splits.__file__).with_name("splits.py"))
    lines = []
    with create_directory_atomic(options.output) as temporary_directory:
        for name, origin in origins.items():
            files = {
                key: str(options.study / template.format(name=name))
                for key, template in paths.GLYPHS.items()
            }
            output_directory = (
                temporary_directory / name if len(origins) > 1 else temporary_directory
            )
            output_directory.mkdir(exist_ok=True)
            previous_export = _find_previous_export(options.extend, name)
            predictions = None
            if options.with_predictions:
                predictions = read_table(options.study / _PREDICTIONS_FILE.format(name=name))
            export_options = ExportOptions(
                options.format,
                fractions,
                previous_export,
                options.drop_near_duplicates,
                predictions,
                make_memoizer(options.study, name, code_digest, [files["bits"]]),
            )
            try:
                result = write_export(
                    load_cached_glyphs(files), origin, output_directory, export_options
                )
            except InputError as error:
                hint = "; --dataset exports one set alone" if len(origins) > 1 else ""
                raise InputError(f"{name}: {error}{hint}") from None
            lines += [name, *(f"  {finding}" for finding in result.findings), ""]
    print(*lines, f"Export: {options.output}", sep="\n")


def execute_export(options: argparse.Namespace) -> int:
    fractions = None if options.split is None else parse_fractions(options.split)
    _validate_export_options(options)
    study_directory = options.study
    with ConfigTransaction(study_directory) as transaction:
        try:
            update = plan_request(
                StudyRequest(
                    study_directory, extra_configs=options.configfile, settings=options.config
                )
            )
            origins = {
                dataset.name: _get_origin(dataset, study_directory) for dataset in update.datasets
            }
            check_outside_sources(
                options.output, [origin.source.path for origin in origins.values()]
            )
            labelled_names = [
                dataset.name for dataset in update.datasets if dataset.role is Role.LABELLED
            ]
            if options.dataset not in (None, *origins):
                raise InputError(
                    f"--dataset: no set is called `{options.dataset}`; use {', '.join(origins)}"
                )
            names = [options.dataset] if options.dataset else labelled_names or list(origins)
            for dataset in update.datasets:
                if options.with_predictions and dataset.name in names and dataset.reference:
                    raise InputError(
                        f"--with-predictions: `{dataset.name}` is a field set, whose predictions "
                        "are never accepted; run it as a set of its own, without `reference`"
                    )
        except InputError:
            transaction.roll_back(keep_first_config=False)
            raise
        selected_origins = {name: origins[name] for name in names}
        transaction.write_files(update.file_contents)
        files = [*_REQUIRED_FILES, *([_PREDICTIONS_FILE] if options.with_predictions else [])]
        targets = [file.format(name=name) for name in selected_origins for file in files]
        run_options = argparse.Namespace(
            **vars(options) | {"output": study_directory, "passed": targets}
        )
        if run_workflow(run_options, update, is_dry_run=False):
            return 1
        _write_exports(selected_origins, options, fractions)
    return 0
