"""How the process is ending."""

import sys


def script_has_failed() -> bool:
    """Whether an uncaught exception ends it. At a prompt, one ends nothing."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
