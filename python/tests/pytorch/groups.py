"""Running test code on the ranks of a process group."""

import socket
import tempfile

import pytest
import torch
import torch.distributed as dist

from hccl.torch._version import TORCH_VERSION
from ranks import run_ranks

KEPT = []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def needs_torch(*version):
    return pytest.mark.skipif(
        version > TORCH_VERSION, reason=f"it is absent before PyTorch {version}"
    )


def run_group(size, body, backend="hccl", may_die=(), **options):
    """Returns `body(rank)` for each rank."""

    def rank_body(rank):
        dist.init_process_group(
            backend, f"file://{folder}/store", rank=rank, world_size=size, **options
        )
        if backend == "gloo":
            # It aborts the process if one of its own threads drops the last reference to it.
            KEPT.append(dist.group.WORLD)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(size, rank_body, may_die)


def on_ranks(size, **options):
    """Makes a test of a function of the rank."""

    def decorate(body):
        def test():
            run_group(size, body, **options)

        return test

    return decorate


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
