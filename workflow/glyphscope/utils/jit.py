"""Compile numba functions with a disk cache that jobs, nodes and installations share."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from filelock import FileLock
from llvmlite import binding
from numba.core.caching import UserProvidedCacheLocator
from numba.core.compiler_lock import global_compiler_lock

from glyphscope.utils.paths import get_user_cache_directory

CPU_FEATURES: str = (
    binding.get_host_cpu_features().flatten()
    if numba.config.CPU_FEATURES is None
    else numba.config.CPU_FEATURES
)

_dispatchers: list[Any] = []

# A helper that only compiled code may call; from Python, call its `py_func`. Disabling reference
# counting makes passing an array free, but such code cannot allocate.
jit_inline = numba.njit(
    _nrt=False,
    forceinline=True,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)


@cache
def _get_jit_cache_directory(package: Path) -> Path:
    """Return a writable cache directory, keyed by the CPU and the source files of `package`.

    numba's cache key ignores edits to helpers in other files, so every file of `package` is hashed.
    """
    digest = hashlib.sha256(f"{numba.__version__}{numba.config.CPU_NAME}{CPU_FEATURES}".encode())
    for source in [Path(__file__), *sorted(package.glob("*.py"))]:
        digest.update(source.read_bytes())
    cache_directory = get_user_cache_directory() / "compiled" / digest.hexdigest()[:16]
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="glyphscope-"))
    return cache_directory


class ContentHashCacheLocator(UserProvidedCacheLocator):
    """A cache locator keyed by source contents.

    numba's default uses the source path, so each installation would recompile.
    """

    def __init__(self, py_func: Callable[..., Any], py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._cache_path = os.fspath(_get_jit_cache_directory(Path(py_file).parent))

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        return cls(py_func, py_file)


def jit_cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """JIT-compile a `function` that Python calls, with the GIL released and a disk cache."""
    cache_directory = _get_jit_cache_directory(Path(function.__code__.co_filename).parent)
    previous_locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{ContentHashCacheLocator.__name__}"
    try:
        dispatcher = numba.njit(
            function, cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True
        )
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous_locators
    compile_unlocked = dispatcher.compile

    def compile_with_lock(signature: Any) -> Any:
        # Concurrent jobs wait for the first job's cached result instead of compiling again.
        with global_compiler_lock, ExitStack() as exit_stack:
            with suppress(OSError, NotImplementedError):  # a file system without locks
                exit_stack.enter_context(FileLock(cache_directory / f"{function.__name__}.lock"))
            return compile_unlocked(signature)

    dispatcher.compile = compile_with_lock
    _dispatchers.append(dispatcher)
    return dispatcher


def _list_cached_signatures(dispatcher: Any) -> list[Any]:
    return [signature for signature, *_ in dispatcher._cache._cache_file._load_index()]


def is_cached(dispatcher: Any) -> bool:
    """Return True if the disk cache has a signature of `dispatcher`, a `jit_cached` function."""
    return bool(_list_cached_signatures(dispatcher))


def load_cached_kernels() -> None:
    """Load every cached signature of the JIT functions imported so far, without file locks."""
    for dispatcher in _dispatchers:
        for signature in _list_cached_signatures(dispatcher):
            if signature not in dispatcher.overloads:
                type(dispatcher).compile(dispatcher, signature)
