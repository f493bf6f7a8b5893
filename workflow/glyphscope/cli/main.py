"""The `glyphscope` command: parse the arguments, run a subcommand, and print errors as one line."""

import argparse
import gc
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from glyphscope._version import __version__
from glyphscope.cli.check import add_check_parser
from glyphscope.cli.classifier import add_predict_parser, add_train_parser
from glyphscope.cli.options import (
    add_config_options,
    add_dataset_options,
    parse_path,
)
from glyphscope.errors import InputError
from glyphscope.exporters import EXPORT_FORMATS
from glyphscope.steps.job_logs import ERROR_PREFIX

_RUN_EPILOG = """examples:
  glyphscope run scans/ -o study                    a directory for each class
  glyphscope run scans/ -o study --labels '{group}_{label}_*.png'
  glyphscope run train.csv other.npz -o study       two sets, side by side
  glyphscope run -o study                           again, after editing study/config.yaml
  glyphscope run scans/ -o study --cores 4 --config k=10

Other arguments, and all after --, go to Snakemake; put them last. --verbose shows its output.
--profile also takes the names slurm and cluster-generic."""

_COMPARE_EPILOG = """examples:
  glyphscope compare train/ scans/ -o study
  glyphscope compare train/ scans/ -o study --corrections scans-corrections.csv

--labels and --groups are the reference's. Other arguments go to Snakemake, as with `run`."""

_EXPORT_EPILOG = """examples:
  glyphscope export study -o clean                  clean/train/CLASS/..., and val and test
  glyphscope export study -o clean --format parquet --split 70/15/15
  glyphscope export study -o clean2 --extend clean  after a new batch; no old image moves

The study is first brought up to date. If you ran it with --configfile or --config, repeat them."""

_GC_THRESHOLD = 100_000  # allocations; collections while libraries load only slow the start


def add_run_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "run",
        help="study labelled glyphs and write a report (see: glyphscope run --help)",
        description="Study labelled glyphs, and write DIR/results/report.html.",
        epilog=_RUN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help="a directory, archive or file, or a preset's name"
    )
    add_study_options(parser, "")
    parser.add_argument("--papers", action="store_true", help="add the papers' sections and claims")
    return parser


def add_study_options(parser: argparse.ArgumentParser, help_suffix: str) -> None:
    """Add the options of subcommands that read data. `help_suffix` qualifies "the images"."""
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="the study directory"
    )
    add_dataset_options(parser, "decisions downloaded from the report, which the study remembers")
    parser.add_argument(
        "--no-labels",
        action="store_true",
        help=f"the images{help_suffix} have none, or ignore them",
    )
    parser.add_argument(
        "--forget-corrections", action="store_true", help="withdraw the remembered decisions"
    )
    add_config_options(parser)


def add_compare_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "compare",
        help="compare a training set with field data, and say what to label next",
        description="Say how a recogniser that learns from REFERENCE fares on FIELD, and why.",
        epilog=_COMPARE_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("reference", metavar="REFERENCE", help="the labelled training set")
    parser.add_argument("field", metavar="FIELD", help="new images, with or without labels")
    add_study_options(parser, " of FIELD")
    parser.add_argument("--field-labels", metavar="X", help="as --labels, for FIELD")
    parser.add_argument("--field-groups", metavar="X", help="as --groups, for FIELD")
    return parser


def add_export_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "export",
        help="write a study's set with corrections applied, copies removed and a clean split",
        description="Write a study's original images, corrected, in splits that do not leak.",
        epilog=_EXPORT_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("study", type=parse_path, metavar="STUDY", help="the study directory")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_path,
        metavar="DIR",
        help="a new or empty directory",
    )
    parser.add_argument(
        "--format", choices=EXPORT_FORMATS, default="folders", help="default: folders"
    )
    parser.add_argument(
        "--split",
        metavar="TRAIN/VAL/TEST",
        help="fractions of a new split; default: repair the set's own parts, or else 80/10/10",
    )
    parser.add_argument(
        "--extend",
        type=parse_path,
        metavar="OLD_EXPORT",
        help="an earlier export of this set, whose images stay in their splits",
    )
    parser.add_argument(
        "--drop-near-duplicates",
        action="store_true",
        help="keep one image per label of each cluster; default: keep all, in one split",
    )
    parser.add_argument(
        "--with-predictions",
        action="store_true",
        help="add to train the unlabelled images whose prediction is accepted",
    )
    parser.add_argument("--dataset", metavar="NAME", help="one of the study's sets; default: all")
    add_config_options(parser)
    return parser


# Handlers are imported on use, so that `--help` and `--version` start quickly.
_SUBCOMMANDS = {
    add_run_parser: "glyphscope.cli.run:execute_run",
    add_compare_parser: "glyphscope.cli.run:execute_compare",
    add_export_parser: "glyphscope.cli.export:execute_export",
    add_train_parser: "glyphscope.cli.classifier:execute_train",
    add_predict_parser: "glyphscope.cli.classifier:execute_predict",
    add_check_parser: "glyphscope.cli.check:execute_check",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "glyphscope", description="Understand a set of labelled glyphs."
    )
    parser.add_argument("--version", action="version", version=f"glyphscope {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="subcommand")
    for add_parser, handler in _SUBCOMMANDS.items():
        subparser = add_parser(subparsers)
        long_options = [name for name in subparser._option_string_actions if name.startswith("--")]
        subparser.set_defaults(known_options=long_options, handler=handler)
    return parser


def parse_options(arguments: list[str]) -> argparse.Namespace:
    """Parse `arguments`. `passed` gets those for Snakemake: unknown ones, and all after `--`."""
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown_arguments = _build_parser().parse_known_args(arguments[:separator_index])
    snakemake_arguments: list[str] = []
    if any(argument.startswith("-") for argument in unknown_arguments):
        from glyphscope.cli.snakemake_runner import split_snakemake_options

        command_arguments, snakemake_arguments = split_snakemake_options(
            arguments[:separator_index], unknown_arguments
        )
        options, unknown_arguments = _build_parser().parse_known_args(command_arguments)
    options.passed = unknown_arguments + snakemake_arguments + arguments[separator_index + 1 :]
    return options


def main() -> int:
    if sys.getfilesystemencoding() == "ascii":  # it cannot encode all dataset and class names
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})
    gc.set_threshold(_GC_THRESHOLD)
    options = parse_options(sys.argv[1:])
    try:
        return int(resolve_name(options.handler)(options))
    except (InputError, OSError) as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        is_resumable = options.subcommand in ("run", "compare", "export")
        advice = "; the same command will resume" if is_resumable else ""
        print(f"{ERROR_PREFIX}stopped{advice}", file=sys.stderr)
        return 130
