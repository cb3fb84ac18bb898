"""The `miopy` command."""

import re
import shlex
import sys
import warnings

from miopy.cli.commands import app
from miopy.cli.output import errors
from miopy.driver_lines import logs
from miopy.errors import BadParameterError, MiopyError


def main() -> None:
    # Where in miopy a warning arose means nothing to whoever typed a command.
    warnings.formatwarning = lambda message, *where: f"miopy: warning: {message}\n"
    try:
        app(_without_log_prefix(sys.argv[1:]), prog_name="miopy")
    except MiopyError as error:
        errors.print(f"miopy: {error}", markup=False, emoji=False, soft_wrap=True)
        sys.exit(2 if isinstance(error, BadParameterError) else 1)


def _without_log_prefix(words: list[str]) -> list[str]:
    """A driver line may be pasted whole, with the program's name and whatever stands before it."""
    if not words or re.fullmatch(r"[a-z0-9]+", words[0]):
        return words
    found = logs.commands_in(shlex.join(words) if words[1:] else words[0])
    return [found[0][0], *logs.words_of(found[0][1])] if len(found) == 1 else words
