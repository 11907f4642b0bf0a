"""`HCCL_JAX=1`, for a script that does not import this package.

`hccl_rs_jax.pth` imports this module as Python starts. It waits for the script to import JAX.
"""

import functools
import importlib.util
import inspect
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """Finds JAX as usual, and has `_take_over` follow its import."""

    is_searching = False

    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        if name != "jax" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _take_over(module)

            spec.loader.exec_module = execute_and_take_over  # type: ignore[method-assign]
        return spec


def _take_over(jax: ModuleType) -> None:
    from . import _backend, _job

    # This process is the rank, and the workers that it starts are not.
    os.environ.pop("HCCL_JAX", None)
    _backend.install()
    original = jax.distributed.initialize

    @functools.wraps(original)
    def initialize(*arguments: Any, **options: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **options).arguments
        _job.start(original, **{name: it for name, it in given.items() if it is not None})

    jax.distributed.initialize = initialize


sys.meta_path.insert(0, _Finder())
