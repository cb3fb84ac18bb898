"""The `miopy` command."""

import contextlib
import errno
import os
import re
import shlex
import sys
import warnings
from pathlib import Path

from miopy.cli.commands import app
from miopy.cli.output import errors
from miopy.driver_lines import logs
from miopy.errors import BadParameterError, MiopyError

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EAGAIN, errno.EPIPE)


def main() -> None:
    # Where in miopy a warning arose means nothing to whoever typed a command.
    warnings.formatwarning = lambda message, *where: f"miopy: warning: {message}\n"
    if sys.stdin is None:  # A closed one reads as empty, which each command explains.
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115
    try:
        _run(_without_log_prefix(sys.argv[1:]))
    except MiopyError as error:
        errors.print(f"miopy: {error}", markup=False, emoji=False, soft_wrap=True)
        sys.exit(2 if isinstance(error, BadParameterError) else 1)


def _run(words: list[str]) -> None:
    try:
        try:
            app(words, prog_name="miopy")
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:
        # The commands report on the files that they open themselves.
        if error.filename is not None or error.errno not in _WRITE_ERRORS:
            raise
        # Or Python would try to write the rest as it exits.
        with contextlib.suppress(OSError):
            output = sys.stdout.fileno()
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        if error.errno == errno.EPIPE:  # The reader has had enough, as `head` does.
            sys.exit(1)
        raise MiopyError(f"cannot write to standard output ({error.strerror})") from error


def _without_log_prefix(words: list[str]) -> list[str]:
    """A driver line may be pasted whole, with the program's name and whatever stands before it."""
    if not words or re.fullmatch(r"[a-z0-9]+", words[0]):
        return words
    found = logs.commands_in(shlex.join(words) if words[1:] else words[0])
    return [found[0][0], *logs.words_of(found[0][1])] if len(found) == 1 else words
