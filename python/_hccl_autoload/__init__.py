"""What every `import torch` runs. It is outside `hccl`, so that it loads nothing unasked."""

import os

VARIABLE = "HCCL_REPLACE_GLOO"


def setting() -> str | None:
    """The variable's value, unless that leaves Gloo alone."""
    value = os.environ.get(VARIABLE, "").strip()
    return None if value in ("", "0") else value


def load() -> None:
    if setting() is not None:
        # Its last lines replace Gloo. If it is what imports PyTorch, they have yet to run.
        import hccl.torch  # noqa: F401
