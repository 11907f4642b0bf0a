"""The `hccl` program."""

import signal
import sys

from ._native import run_program


def main() -> int:
    # Python's own handling would outlast the call, and pass to the ranks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return run_program(sys.argv[1:], [sys.executable, *sys.orig_argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
