"""The command as a process of its own."""

from leanrec.cli import main, process


def run() -> None:
    """The entry point of `leanrec` and `python -m leanrec`."""
    with process.tuned():
        main()


if __name__ == "__main__":
    run()
