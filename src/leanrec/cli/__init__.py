"""The `leanrec` command. Results go to stdout; progress, notes and errors go to stderr."""

import sys

from leanrec.cli.process import reconfigure_stdout
from leanrec.errors import LeanRecError


def main() -> None:
    """Run the command line. A mistake of the user's is one message and exit status 2."""
    from leanrec.cli.commands import app  # only once the process is tuned

    reconfigure_stdout(errors="backslashreplace")
    try:
        app(prog_name="leanrec")
    except (LeanRecError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
