"""The errors a user is meant to read. Anything else that is raised is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class VflError(Exception):
    """A problem the user can fix. The message names the cause and the fix."""


class InputError(VflError):
    """A file, setting or argument that cannot be used.

    The message may quote cells and column names, so a party logs it and never sends it.

    Attributes
    ----------
    key : str
        The setting that resolves it, if there is one.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class PartyError(VflError):
    """A party refused a request, or did not answer it.

    Attributes
    ----------
    party : str
        The party's name.
    code : str
        Why, if a caller acts on it: a refusal's name, or a reason that the label holder found.
    """

    def __init__(self, message: str, party: str = "", code: str = "") -> None:
        super().__init__(message)
        self.party = party
        self.code = code


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether NumPy, Arrow or torch raised `error` for lack of memory. Torch has no one class."""
    is_torch = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_torch)


@contextmanager
def explain_memory() -> Iterator[None]:
    """Turn a failed allocation into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        detail = " ".join(str(error).split())[:120] or "no detail"
        raise InputError(
            f"Out of memory ({detail}). Use fewer rows or columns, "
            "lower 'max_categories' or 'width', or use a machine with more memory."
        ) from error
