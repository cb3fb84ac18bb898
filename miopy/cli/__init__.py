"""The `miopy` command."""

import sys

from miopy.cli.commands import app
from miopy.cli.output import errors
from miopy.errors import BadParameterError, MiopyError


def main() -> None:
    try:
        app(prog_name="miopy")
    except MiopyError as error:
        errors.print(f"miopy: {error}", markup=False, emoji=False, soft_wrap=True)
        sys.exit(2 if isinstance(error, BadParameterError) else 1)
