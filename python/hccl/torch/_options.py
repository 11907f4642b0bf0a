"""`hccl_config`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from .._native import Config

_UNSET = 0xFFFFFFFF
_LONGEST_NAME = 32
_HASH_SHOWN = 8
_EXPANSION_MODES = (None, "HOST", "AI_CPU", "AIV")


@dataclass
class Options:
    """The `pg_options` of one process group. What `hccl_config` sets beats the environment."""

    hccl_config: dict[str, int | str] = field(default_factory=dict)


@dataclass
class LinkOptions(Options):
    """With variables for the links, if the group makes them."""

    link_variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Settings:
    """A group's options, checked."""

    timeout: timedelta
    # PyTorch's name for the group, and the user's, which beats it.
    name: str
    own_name: str = ""
    # Without one, HCCL_CONNECT_TIMEOUT limits what follows the meeting in the store.
    join_timeout: timedelta | None = None
    variables: dict[str, str] = field(default_factory=dict)
    link_variables: dict[str, str] = field(default_factory=dict)

    def of_group(self) -> Config:
        name, timeout = self.own_name or self.name, self.timeout.total_seconds()
        return Config(name=name, timeout=timeout, variables=self.variables)

    def of_links(self) -> Config:
        """It counts only if this group makes them."""
        timeout = self.join_timeout.total_seconds() if self.join_timeout else None
        return Config(connect_timeout=timeout, variables=self.link_variables)


def name_of(name: str, description: str = "") -> str:
    """For messages. Some of PyTorch's names are hashes, of which the start is enough."""
    is_described = description not in ("", "undefined")
    return f"process group {name[:_HASH_SHOWN]}" + f" ({description})" * is_described


def settings_of(options: object, timeout: timedelta, name: str) -> Settings:
    """`options` is None, or anything with an `hccl_config`."""
    given = {} if options is None else getattr(options, "hccl_config", None)
    if not isinstance(given, Mapping):
        raise ValueError(f"pg_options is {options!r}; pass an hccl.torch.Options")
    settings = Settings(timeout, name)
    of_links, variables = settings.link_variables, settings.variables
    if isinstance(options, LinkOptions):
        of_links.update(options.link_variables)
    for key, value in given.items():
        match key:
            case "group_name":
                if not isinstance(value, str) or len(value) > _LONGEST_NAME:
                    raise _bad(key, value, f"a string of at most {_LONGEST_NAME} characters")
                settings.own_name = value
            case "hccl_buffer_size":
                variables["HCCL_BUFFSIZE"] = str(_number(key, value, 1, _UNSET - 1))
            case "qos_service_level" | "qos_traffic_class" if value == _UNSET:
                pass
            case "qos_service_level":
                of_links["HCCL_RDMA_SL"] = str(_number(key, value, 0, 7))
            case "qos_traffic_class":
                # Unlike the variable, it may have its two low bits set, which select nothing.
                of_links["HCCL_RDMA_TC"] = str(_number(key, value, 0, 255) & ~3)
            case "hccl_op_expansion_mode":
                if mode := _EXPANSION_MODES[_number(key, value, 0, 3)]:
                    variables["HCCL_OP_EXPANSION_MODE"] = mode
            case _:
                warnings.warn(f"hccl_config has the unknown key {key!r}; ignoring it", stacklevel=1)
    return settings


def _number(key: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise _bad(key, value, f"a whole number from {least} to {most}")
    return value


def _bad(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"hccl_config[{key!r}] is {value!r}; set it to {wanted}")
