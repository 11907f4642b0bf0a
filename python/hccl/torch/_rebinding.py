"""Putting an object of ours in the place of one of PyTorch's."""

import sys
from types import ModuleType


def rebind(*pairs: tuple[object, object]) -> None:
    """Each pair is the old and the new. Every module that has imported one has its own name."""
    by_id = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any other way to them would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            found = [(name, id(it)) for name, it in list(names.items()) if id(it) in by_id]
            names.update({name: by_id[key] for name, key in found})
