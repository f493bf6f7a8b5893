"""`glyphscope check`: test a dataset against limits and a baseline, for use in CI."""

import argparse
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glyphscope.check.limits import DISABLED, LIMIT_OPTIONS, format_option_name, parse_limits
from glyphscope.cli.options import (
    add_cores_option,
    add_dataset_options,
    merge_correction_files,
    parse_path,
    parse_thread_count,
    reject_unknown_arguments,
)
from glyphscope.errors import InputError

if TYPE_CHECKING:
    from glyphscope.dataset.glyphs import Glyphs

EXIT_CHECK_FAILED = 3

_CHECK_EPILOG = """examples:
  glyphscope check scans/
  glyphscope check scans/ --max-wrong-labels 2% --max-junk 10 --json
  glyphscope check scans/ --write-baseline baseline.csv
  glyphscope check scans/ --baseline baseline.csv

exit status: 0 passed; 3 a limit is exceeded, or a check could not run; 1 an error"""


def add_check_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "check",
        help="fail if a set has leaks, wrong labels, junk or unexpected changes (for CI)",
        description="Test a set against limits and a baseline, in memory.",
        epilog=_CHECK_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "data", metavar="DATA", help="a directory, archive, file or export, or a preset's name"
    )
    parser.add_argument(
        "--baseline",
        type=parse_path,
        metavar="FILE",
        help="an export's manifest.csv, or a file from --write-baseline",
    )
    parser.add_argument(
        "--write-baseline",
        type=parse_path,
        metavar="FILE",
        help="record each image's id, label, split and hash",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    add_dataset_options(parser, "decisions downloaded from a report, applied before the checks")
    parser.add_argument(
        "--no-labels", action="store_true", help="the images have none, or ignore them"
    )
    add_cores_option(parser)
    limits = parser.add_argument_group(
        "limits", f"Each is a count (5), a percentage (0.5%) or `{DISABLED}`."
    )
    for name, option in LIMIT_OPTIONS.items():
        help_text = f"{option.description}; default: {option.default}".replace("%", "%%")
        limits.add_argument(format_option_name(name), metavar="LIMIT", help=help_text)
    return parser


def _resolve_data_path(data: str) -> Path:
    """Return the path of `data`, after downloading it if it names a preset."""
    from glyphscope.io.presets import PRESETS, download_files

    path = parse_path(data)
    if path.exists() or data not in PRESETS:
        if (path / ".snakemake").is_dir() and (path / "config.yaml").is_file():
            raise InputError(f"{path} is a study; specify its data, or an export of it")
        return path
    preset = PRESETS[data]
    if preset.settings or data == "fonts":
        raise InputError(
            f"the preset `{data}` needs a study's settings; "
            "use `glyphscope run` and `glyphscope export`, and check the export"
        )
    download_files(preset.files, preset.mirrors, preset.cache_directory)
    return preset.path


def _load_dataset(path: Path, options: argparse.Namespace, threads: int) -> "Glyphs":
    from glyphscope.dataset.load import load

    # The report includes the skipped files and the warnings of `load`.
    with (
        merge_correction_files(options.corrections) as corrections,
        warnings.catch_warnings(action="ignore"),
    ):
        return load(
            path,
            False if options.no_labels else options.labels,
            options.groups,
            infer_groups=options.infer_groups is not False,
            corrections=corrections,
            encoding=options.encoding or "utf-8",
            threads=threads,
        )


def execute_check(options: argparse.Namespace) -> int:
    reject_unknown_arguments(options)
    if options.labels and options.no_labels:
        raise InputError(f"--no-labels cannot be combined with labels; got `{options.labels}`")
    limit_texts = {name: getattr(options, f"max_{name}") for name in LIMIT_OPTIONS}
    limits = parse_limits(limit_texts, has_baseline=bool(options.baseline))

    from glyphscope.check.api import Baseline, run_checks
    from glyphscope.check.baseline import read_baseline, validate_baseline_output
    from glyphscope.check.results import format_report, serialize_report

    threads = parse_thread_count(options.cores)
    data_path = _resolve_data_path(options.data)
    baseline = options.baseline and Baseline(options.baseline, read_baseline(options.baseline))
    if options.write_baseline:
        validate_baseline_output(options.write_baseline, data_path)
    glyphs = _load_dataset(data_path, options, threads)
    report = run_checks(glyphs, data_path, limits, threads, baseline, options.write_baseline)
    print(json.dumps(serialize_report(report), indent=2) if options.json else format_report(report))
    return 0 if report.has_passed else EXIT_CHECK_FAILED
