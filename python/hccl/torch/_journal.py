"""Listing the calls that bypass the dispatcher in the flight recorder's dumps.

The recorder hears of calls only from the dispatcher, and takes several times as long as a small
one. So these go into a journal, which is merged into each dump that Python asks for.
"""

import functools
import json
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._C import _distributed_c10d as c10d

from .._native import Journal, Shortcuts
from ._options import Settings
from ._rebinding import rebind
from ._shortcuts import METHODS

# PyTorch's own, unless the user sets another, and then no call bypasses the recorder.
_CAPACITY = 2000
_DTYPES = {
    "bool": "Bool", "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int",
    "int64": "Long", "uint16": "UInt16", "uint32": "UInt32", "uint64": "UInt64",
    "float16": "Half", "bfloat16": "BFloat16", "float32": "Float", "float64": "Double",
}  # fmt: skip

_Entry = dict[str, Any]


@dataclass(eq=False)
class Journaled:
    """A group. A later one may have its name."""

    backend: str
    name: str
    description: str
    settings: Settings
    shortcuts: Shortcuts
    since_ns: int = field(default_factory=time.time_ns)


_journal = Journal(_CAPACITY)
_groups: defaultdict[tuple[str, str], list[Journaled]] = defaultdict(list)


def journal_for(group: Journaled) -> tuple[Journal, Journaled]:
    _extend_dumps()
    _groups[group.backend, group.name].append(group)
    return _journal, group


@functools.cache
def _extend_dumps() -> None:
    originals: Any = c10d
    as_pickle, as_json = originals._dump_fr_trace, originals._dump_fr_trace_json

    @functools.wraps(as_pickle)
    def dump(
        includeCollectives: bool | None = None,
        includeStackTraces: bool | None = None,
        onlyActive: bool | None = None,
        backend: str = "gloo",
    ) -> bytes:
        trace = pickle.loads(as_pickle(includeCollectives, includeStackTraces, False, backend))
        blanks: _Entry = {"frames": []} if includeStackTraces is not False else {}
        if includeCollectives is not False:
            _merge(trace, backend, bool(onlyActive), lambda it: it, blanks)
        return pickle.dumps(trace)

    @functools.wraps(as_json)
    def dump_json(
        includeCollectives: bool | None = None,
        onlyActive: bool | None = None,
        backend: str = "gloo",
    ) -> bytes:
        trace = json.loads(as_json(includeCollectives, False, backend))
        blanks = {f"time_discovered_{moment}_ns": 0 for moment in ("started", "completed")}
        if includeCollectives is not False:
            _merge(trace, backend, bool(onlyActive), str, blanks)
        return json.dumps(trace).encode()

    replaced: list[tuple[object, object]] = [(as_pickle, dump), (as_json, dump_json)]
    if reset := getattr(originals, "_reset_fr_trace", None):

        @functools.wraps(reset)
        def reset_both(*arguments: Any, **named: Any) -> None:
            reset(*arguments, **named)
            _journal.clear()

        replaced.append((reset, reset_both))
    rebind(*replaced)


def _merge(
    trace: dict[str, Any],
    backend: str,
    only_active: bool,
    as_status: Callable[[int], object],
    blanks: _Entry,
) -> None:
    """Adds the journal's entries to a whole `trace`. The formats differ in the last arguments."""
    recorded: list[_Entry] = trace.get("entries", [])
    bypassed = [it for it in _journal.entries() if it["group"].backend == backend]
    entries = list(recorded)
    for group in [it for (name, _), its in list(_groups.items()) if name == backend for it in its]:
        if not group.shortcuts.bypassed:
            continue
        ours = [it for it in bypassed if it["group"] is group]
        theirs = [it for it in recorded if _group_of(it, backend) is group]
        added = [_as_recorded(it) | blanks for it in ours]
        merged = sorted(theirs + added, key=lambda it: it["time_created_ns"])
        _renumber(merged, ours[0]["bypassed"] - 1 if ours else group.shortcuts.bypassed)
        if merged and (status := trace.get("pg_status", {}).get(str(merged[-1]["pg_id"]))):
            completed = [it["op_id"] for it in merged if it["state"] == "completed"]
            status["last_enqueued_collective"] = as_status(merged[-1]["op_id"])
            status["last_completed_collective"] = as_status(max(completed, default=-1))
        entries += added
    if bypassed:
        entries = sorted(entries, key=lambda it: it["time_created_ns"])[-_CAPACITY:]
        for number, entry in enumerate(entries, recorded[0]["record_id"] if recorded else 0):
            entry["record_id"] = number
    if entries:
        trace["entries"] = [it for it in entries if not (only_active and it["retired"])]


def _group_of(entry: _Entry, backend: str) -> Journaled | None:
    named = _groups.get((backend, entry["process_group"][0]), [])
    return next((it for it in reversed(named) if it.since_ns <= entry["time_created_ns"]), None)


def _renumber(entries: list[_Entry], bypassed: int) -> None:
    """Counts one group's calls of both kinds together. So many were `bypassed` before the first."""
    pg_id = next((it["pg_id"] for it in entries if "pg_id" in it), -1)
    last: _Entry | None = None
    for entry in entries:
        if "pg_id" in entry:
            entry["collective_seq_id"] += bypassed
            entry["op_id"] += bypassed
        else:
            entry["pg_id"] = pg_id
            bypassed += 1
            if last is not None:
                entry["collective_seq_id"] = last["collective_seq_id"] + 1
                entry["p2p_seq_id"], entry["op_id"] = last["p2p_seq_id"], last["op_id"] + 1
        last = entry


def _as_recorded(call: _Entry) -> _Entry:
    group: Journaled = call["group"]
    dtypes = [_DTYPES.get(call["dtype"], call["dtype"])]
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        "process_group": (group.name, group.description),
        "profiling_name": f"{group.backend}:{METHODS[call['method']]}",
        "collective_seq_id": call["number"],
        "p2p_seq_id": 0,
        "op_id": call["number"] - 1,
        "is_p2p": False,
        "input_sizes": [call["input_shape"]],
        "input_dtypes": dtypes,
        "output_sizes": [call["output_shape"]],
        "output_dtypes": dtypes,
        "state": "completed" if call["has_succeeded"] else "scheduled",
        "retired": call["has_succeeded"],
        "thread_id": str(call["thread"]),
        "thread_name": threads.get(call["thread"], ""),
        "time_created_ns": call["time_ns"],
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "timeout_ms": round(group.settings.timeout.total_seconds() * 1000),
    }
