"""The `lathe` command."""

import os
import signal
import sys

from lathe import _native


def main() -> int:
    # Python's own handlers would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _native.command_line(*map(os.fsencode, sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
