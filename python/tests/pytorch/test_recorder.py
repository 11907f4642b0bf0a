"""The flight recorder, and the futures from which it learns how calls end."""

import json
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import _dump_fr_trace_json as dump_json

from hccl.torch import BackendError
from ranks import FORK

from .groups import needs_torch, run_group

pytestmark = needs_torch(2, 16)


def entries(backend="hccl"):
    trace = json.loads(c10d._dump_fr_trace_json(backend=backend))
    return [
        (it["profiling_name"].removeprefix(f"{backend}:"), it["state"], it["retired"])
        for it in trace.get("entries", [])
    ]


def test_finished_calls_are_listed_as_gloos_are():
    def body(rank):
        data, out = torch.ones(2), torch.empty(4)
        for async_op in (False, True):
            works = [
                dist.all_reduce(data, async_op=async_op),
                dist.broadcast(data, 0, async_op=async_op),
                dist.all_gather_into_tensor(out, data, async_op=async_op),
                dist.all_gather([*out.split(2)], data, async_op=async_op),
                dist.barrier(async_op=async_op),
            ]
            assert not async_op or all(work.wait() for work in works)
        (dist.send, dist.recv)[rank](data, 1 - rank)
        # Gloo's own threads tell the recorder, a moment after a wait ends.
        while dist.get_backend() == "gloo" and not all(it[2] for it in entries("gloo")):
            time.sleep(0.001)
        return entries(dist.get_backend())

    ours = run_group(2, body)
    assert [it[1:] for it in ours[0]] == [("completed", True)] * 11
    assert ours == run_group(2, body, "gloo")


def test_calls_that_bypass_it_are_listed_as_if_they_had_not(monkeypatch):
    def body(rank):
        data, out = torch.ones(2, 3), torch.empty(4, 3)
        for group in (None, dist.new_group(group_desc="other")):
            dist.all_reduce(data.int(), group=group)
            dist.barrier(group)
            (dist.send, dist.recv)[rank](data, 1 - rank, group)
            dist.all_gather_single(out, data, group)
            # Only one rank's bypasses it.
            dist.broadcast(data if rank else torch.ones(3, 2).t(), 1, group)
            dist.reduce_scatter_single(data, out, group=group, async_op=True).wait()
            dist.all_to_all_single(data, data.clone(), group=group)
        with pytest.raises(BackendError, match="count"):
            dist.all_reduce(torch.ones(1 + rank))
        traces = [
            json.loads(dump_json(backend="hccl")),
            pickle.loads(c10d._dump_fr_trace(backend="hccl")),
            pickle.loads(c10d._dump_fr_trace(onlyActive=True, backend="hccl")),
        ]
        for entry in [it for trace in traces for it in trace["entries"]]:
            entry.update({key: None for key in entry if key.startswith(("time_", "thr", "frames"))})
        return traces, dist.group.WORLD._get_backend(data.device)._shortcuts.bypassed

    by_default = run_group(2, body)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    configured = run_group(2, body)
    assert [bypassed for _, bypassed in by_default + configured] == [5, 6, 0, 0]
    assert [traces for traces, _ in by_default] == [traces for traces, _ in configured]


def test_unfinished_and_failed_calls_stay_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "rank"))

    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        dist.all_reduce(torch.ones(1), async_op=True)
        if rank == 0:
            time.sleep(0.1)
            assert entries() == [("all_reduce", "scheduled", False)]
            dist.send(torch.empty(1), 1)
        # Nothing waits for it.
        while not all(retired for *_, retired in entries()):
            time.sleep(0.001)
        group = dist.new_group()
        for call in [
            lambda: dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True).wait(),
            lambda: dist.barrier(group),
        ]:
            with pytest.raises(BackendError, match="count"):
                call()
        dist.destroy_process_group()
        assert [it[1:] for it in entries()[2:]] == [("scheduled", False)] * 2

    run_group(2, body)
    for rank in range(2):
        dumped = pickle.loads((tmp_path / f"rank{rank}").read_bytes())["entries"]
        assert [it["state"] for it in dumped] == ["completed", "completed", "scheduled"]


@pytest.mark.parametrize("buffer_size", ["2000", "0"])
def test_a_future_tells_how_a_call_has_ended(buffer_size, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", buffer_size)
    ended = FORK.Event()

    def outcome(count, group=None):
        work = dist.all_reduce(torch.ones(count), group=group, async_op=True)
        return c10d.WorkResult(work.get_future_result().wait())

    def body(rank):
        hasty = dist.new_group(timeout=timedelta(milliseconds=100))
        assert outcome(1) == c10d.WorkResult.SUCCESS
        assert outcome(1 + rank, dist.new_group()) == c10d.WorkResult.COMM_ERROR
        if rank == 0:
            assert outcome(1, hasty) == c10d.WorkResult.TIMEOUT
            ended.set()
        ended.wait()

    run_group(2, body)
