"""Exceptions that are reported to the user as a message, without a traceback."""

TORCH_INSTALL_HINT = "in the checkout, run pip install '.[cnn]'"
NOT_POSSIBLE = "not_possible"  # the only key or column in the output of an unsupported analysis


class InputError(ValueError):
    """A file, setting or argument that the user can correct."""


class RecogniserError(InputError):
    """A user-supplied recogniser class or command failed. Its output is in the job's log."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the recogniser `{name}` failed: {' '.join(reason.split())[:300]}")


class NotPossible(Exception):
    """The data cannot support an analysis. The report displays the reason."""

    @property
    def sentence(self) -> str:
        return f"Not possible: {self}."
