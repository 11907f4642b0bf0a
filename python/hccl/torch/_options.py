"""`hccl_config`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from .._native import Config

_UNSET = 0xFFFFFFFF
_LONGEST_NAME = 32
_EXPANSION_MODES = (None, "HOST", "AI_CPU", "AIV")


@dataclass
class Options:
    """The `pg_options` of one process group. What `hccl_config` sets beats the environment."""

    hccl_config: dict[str, int | str] = field(default_factory=dict)


def configs_of(options: object, timeout: timedelta, name: str) -> tuple[Config, Config]:
    """For the links, if this group makes them, and for the group.

    `options` is None, or anything with an `hccl_config`, which may replace the `name`.
    """
    given = {} if options is None else getattr(options, "hccl_config", None)
    if not isinstance(given, Mapping):
        raise ValueError(f"pg_options is {options!r}; pass an hccl.torch.Options")
    of_links, variables = {}, {}
    for key, value in given.items():
        match key:
            case "group_name":
                if not isinstance(value, str) or len(value) > _LONGEST_NAME:
                    raise _bad(key, value, f"a string of at most {_LONGEST_NAME} characters")
                name = value or name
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
    of_group = Config(name=name, timeout=timeout.total_seconds(), variables=variables)
    return Config(variables=of_links), of_group


def _number(key: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise _bad(key, value, f"a whole number from {least} to {most}")
    return value


def _bad(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"hccl_config[{key!r}] is {value!r}; set it to {wanted}")
