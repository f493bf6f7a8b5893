"""Digests of the code behind a job: the package's, and the user's estimator or command."""

import ast
import hashlib
import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from glyphscope.io.names import get_estimator_file
from glyphscope.steps.graph import STEPS
from glyphscope.utils.paths import get_user_cache_directory

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_FILE_STORE = _PACKAGE_DIRECTORY / "steps" / "file_store.py"
_ASSET_SUFFIXES = (".html", ".css", ".js", ".mplstyle")
_CACHE_SALT = sys.version.encode() + Path(__file__).read_bytes()


class _CodeSummary(NamedTuple):
    digest: str
    imports: list[list[str]]  # for each import, the modules that it may denote, longest first
    has_relative_imports: bool


@cache
def _find_module_file(module: str) -> Path | None:
    package, *components = module.split(".")
    if package != "glyphscope" or not all(name.isidentifier() for name in components):
        return None
    base = _PACKAGE_DIRECTORY.joinpath(*components)
    return next(filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))), None)


def _summarise_tree(tree: ast.Module) -> _CodeSummary:
    imports = []
    has_relative_imports = False
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            has_relative_imports |= bool(node.level)
            imports += [[f"{node.module}.{alias.name}", f"{node.module}"] for alias in node.names]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("glyphscope."):
            imports.append([str(node.value).partition(":")[0]])
        elif isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef):
            node.body = node.body[bool(ast.get_docstring(node)) :]
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()
    return _CodeSummary(digest, imports, has_relative_imports)


def _extract_function(tree: ast.Module, function_name: str) -> ast.Module:
    """Return a module of that function and the top-level statements that it uses, transitively."""
    statements: dict[str, ast.stmt] = {}
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                statements[alias.asname or alias.name] = ast.ImportFrom(node.module, [alias], 0)
        elif isinstance(node, ast.Assign):
            statements[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.FunctionDef):
            # Neither a step's resources nor its annotations affect its outputs.
            node.decorator_list = []
            node.returns = None
            for argument in node.args.args:
                argument.annotation = None
            statements[node.name] = node
    used_names = [function_name]
    for name in used_names:  # the list grows during the loop
        names = {node.id for node in ast.walk(statements[name]) if isinstance(node, ast.Name)}
        used_names += sorted(names & statements.keys() - set(used_names))
    return ast.Module([statements[name] for name in used_names], [])


@cache
def _summarise_code(file: Path, function_name: str = "") -> _CodeSummary:
    """Summarise `file`, or one function in it. Without the disk cache a run takes 1 s longer."""
    source = file.read_bytes()
    cache_key = hashlib.sha256(_CACHE_SALT + source + function_name.encode()).hexdigest()[:32]
    cache_path = get_user_cache_directory() / "outlines" / cache_key
    with suppress(OSError, ValueError):
        return _CodeSummary(*json.loads(cache_path.read_bytes()))
    tree = ast.parse(source)
    summary = _summarise_tree(_extract_function(tree, function_name) if function_name else tree)
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(summary), "utf-8")  # a partial write fails to parse
    return summary


@cache
def _find_imported_files(file: Path, function_name: str = "") -> frozenset[Path]:
    """Return the package's files that this code imports, or names in a string."""
    summary = _summarise_code(file, function_name)
    files = [next(filter(None, map(_find_module_file, names)), None) for names in summary.imports]
    if summary.has_relative_imports:  # within a user's section
        files += file.parent.glob("*.py")
    return frozenset(filter(None, files))


@cache
def _list_assets(directory: Path) -> list[Path]:
    return [file for file in directory.iterdir() if file.suffix in _ASSET_SUFFIXES]


def _locate_function(function: Callable[..., Any]) -> tuple[Path, str]:
    return Path(inspect.getfile(function)), function.__name__


def _hash_code(functions: list[tuple[Path, str]], root_files: Iterable[Path]) -> str:
    """Hash the functions and files, all that they import, and the assets beside any such file."""
    pending = set(filter(Path.is_file, root_files))  # a section need not have every module
    pending = pending.union(*(_find_imported_files(*function) for function in functions))
    files: set[Path] = set()
    while pending:
        files |= pending
        pending = {imported for file in pending for imported in _find_imported_files(file)} - files
    digests = [_summarise_code(*function).digest for function in functions]
    digests += sorted(_summarise_code(file).digest for file in files)
    digest = hashlib.sha256("".join(digests).encode())
    assets = {asset for file in files for asset in _list_assets(file.parent)}
    for asset in sorted(assets, key=lambda asset: asset.name):
        digest.update(asset.read_bytes())
    return digest.hexdigest()[:16]


@cache
def hash_step_code(*sources: str | Path) -> str:
    """Hash the code of `sources`, which are step names and files, and of the store they use."""
    steps = [STEPS[source] for source in sources if isinstance(source, str)]
    functions = [
        (_FILE_STORE, "write_output"),
        *(_locate_function(step.function) for step in steps),
    ]
    files = [source for source in sources if isinstance(source, Path)]
    if any(step.uses_store for step in steps):
        files.append(_FILE_STORE)
    return _hash_code(functions, files)


_SCANNED_SUFFIXES = (".sh", ".bash", ".r", ".jl", ".js", ".lua", ".rb", ".pl", ".m")
_SCRIPT_SUFFIXES = (
    *_SCANNED_SUFFIXES,
    ".py",
    ".ipynb",
    ".jar",
    ".java",
    ".go",
    ".yaml",
    ".yml",
    ".toml",
)


def _find_module_path(name: str, extra_directories: list[Path]) -> Path | None:
    """Return the path of a top-level module. PYTHONPATH is relative to the study directory."""
    if name in sys.stdlib_module_names or name == "glyphscope" or not name.isidentifier():
        return None
    search_path = [
        *map(str, extra_directories),
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    ]
    directories = list(map(os.path.abspath, search_path))
    with suppress(ImportError, ValueError):
        if spec := PathFinder.find_spec(name, directories) or find_spec(name):
            return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
    return None


def _list_imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # the job reports these
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.split(".")[0]


def _hash_modules(modules: list[str], scripts: list[Path]) -> str:
    """Hash `modules`, `scripts` and all that they import, except installed libraries."""
    directories = [script.parent for script in scripts] + [Path()]
    digest = hashlib.sha256()
    pending = list(modules)
    seen = {"sklearn"}
    for script in scripts:
        digest.update(script.read_bytes())
        pending += _list_imports(script) if script.suffix == ".py" else []
    while pending:
        if (name := pending.pop()) in seen or not (
            module_path := _find_module_path(name, directories)
        ):
            continue
        seen.add(name)
        is_installed = bool({"site-packages", "dist-packages"} & set(module_path.parts))
        if is_installed and name not in modules:
            continue
        for file in filter(Path.is_file, [module_path, *sorted(module_path.rglob("*.py"))]):
            digest.update(file.read_bytes())
            pending += [] if is_installed else _list_imports(file)
    return digest.hexdigest()[:16]


@cache
def hash_estimator_code(estimator: str) -> str:
    if file := get_estimator_file(estimator):
        return _hash_modules([], [file] if file.is_file() else [])
    return _hash_modules([estimator.replace(":", ".").split(".")[0]], [])


def _find_referenced_scripts(text: str, directories: list[Path]) -> Iterator[Path]:
    """Yield the scripts that `text` names. Other files may be outputs, such as a log."""
    tokens = re.findall(r"[\w./~+-]+", text)
    with suppress(ValueError):
        tokens += shlex.split(text)  # keeps a quoted name with spaces as one token
    directories = directories + [
        Path(next_token) for token, next_token in pairwise(tokens) if token == "cd"
    ]
    for file in (
        directory / os.path.expanduser(token) for token in tokens for directory in directories
    ):
        is_program = not file.suffix and os.access(file, os.X_OK)
        if os.path.isfile(file) and (is_program or file.suffix.lower() in _SCRIPT_SUFFIXES):
            yield file


@cache
def hash_command_code(command: str) -> str:
    """Hash the scripts that `command` names, transitively, and any module after `-m`."""
    pending = list(_find_referenced_scripts(command, [Path()]))
    scripts: dict[Path, Path] = {}
    while pending:
        if (script := pending.pop()).resolve() not in scripts:
            scripts[script.resolve()] = script
            if script.suffix.lower() in _SCANNED_SUFFIXES:
                text = script.read_text("utf-8", errors="replace")
                pending += _find_referenced_scripts(text, [Path(), script.parent])
    return _hash_modules(re.findall(r"\s-m\s+(\w+)", command), list(scripts.values()))
