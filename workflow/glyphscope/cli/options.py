"""The options that several subcommands share, and their validation."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from glyphscope.errors import InputError


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def add_encoding_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of the data's text; default: utf-8")


def add_cores_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--cores", default="all", metavar="N", help="default: all")


def add_dataset_options(parser: argparse.ArgumentParser, corrections_help: str) -> None:
    """Add the options that say how to read labelled data. Each is None or [] if omitted."""
    parser.add_argument(
        "--labels", metavar="X", help="a file, a column, or a path pattern with {label}"
    )
    parser.add_argument("--groups", metavar="X", help="writers or fonts: as --labels, with {group}")
    parser.add_argument(
        "--no-inferred-groups",
        dest="infer_groups",
        action="store_const",
        const=False,
        help="do not group the boxes of a page, or the versions of an image",
    )
    add_encoding_option(parser)
    parser.add_argument(
        "--corrections",
        action="append",
        default=[],
        type=parse_path,
        metavar="FILE",
        help=corrections_help,
    )


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of subcommands that run a study."""
    add_cores_option(parser)
    parser.add_argument(
        "--configfile",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="FILE",
        help="more settings",
    )
    parser.add_argument(
        "-C",
        "--config",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="settings for this run, such as k=10 or search.max_queries=20000",
    )
    parser.add_argument("--profile", help=argparse.SUPPRESS)


def reject_unknown_arguments(options: argparse.Namespace) -> None:
    """Raise `InputError` on arguments that a subcommand with a study would pass to Snakemake."""
    if options.passed:
        raise InputError(
            f"{options.subcommand} does not take {options.passed[0]}; "
            f"see glyphscope {options.subcommand} --help"
        )


def parse_thread_count(cores: str) -> int:
    from glyphscope.utils.parallel import resolve_thread_count

    if cores != "all" and not (cores.isdecimal() and int(cores)):
        raise InputError(f"--cores must be a positive integer or `all`; got `{cores}`")
    return resolve_thread_count(None if cores == "all" else int(cores))


@contextmanager
def merge_correction_files(files: Sequence[Path]) -> Iterator[Path | None]:
    """Yield one file with the decisions of all `files`, in which later ones prevail."""
    from glyphscope.io.corrections import read_decisions
    from glyphscope.steps.corrections_store import combine_decisions

    for file in files:
        if not file.is_file():
            raise InputError(f"{file}: no such file")
    if len(files) < 2:
        yield files[0] if files else None
        return
    with tempfile.TemporaryDirectory() as directory:
        merged_file = Path(directory, "corrections.csv")
        merged_file.write_text(combine_decisions(list(map(read_decisions, files))), "utf-8")
        yield merged_file
