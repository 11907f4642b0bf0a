"""`hccl.Graph`."""

import gc
import weakref

import numpy as np
import pytest

import hccl
from test_arrays import run, same


def test_a_replay_fuses_calls_and_reads_the_current_contents():
    def body(world):
        peer, alone = 1 - world.rank, world.subset([world.rank])
        parts = [np.zeros(8, np.float32) for _ in range(50)]
        copy, theirs, own = (np.full(8, -1, np.float32) for _ in range(3))
        with world.capture(alone) as graph:
            graph.copy(parts[1], copy)
            for part in parts:
                world.all_reduce(part)
            world.recv(theirs, peer, tag=5)
            world.send(copy, peer, tag=5)
            alone.all_gather(theirs, own)
        assert (graph.steps, copy[0]) == (None, -1)
        for turn in range(3):
            for index, part in enumerate(parts):
                part[:] = index + turn * world.rank
            assert graph.replay(wait=turn > 0).wait()
            assert [part[7] for part in parts] == [2 * index + turn for index in range(50)]
            same(own, np.full(8, 1 + turn * peer, np.float32))
        assert graph.steps == 5

    run(2, body)


def test_a_replay_keeps_its_arrays_and_its_place_among_collectives():
    def body(world):
        data, kept = np.ones(300_000), np.ones(300_000)
        with world.capture() as graph:
            world.all_reduce(data)
            graph.copy(data, kept)
        world.all_reduce(data, wait=False)
        request, watcher = graph.replay(wait=False), weakref.ref(data)
        del graph, data
        gc.collect()
        request.wait()
        assert (set(kept), watcher()) == ({4}, None)

    run(2, body)


def test_misuse_is_refused():
    def body(world):
        data = np.ones(4 + world.rank)
        with pytest.raises(KeyError), world.capture() as discarded:
            raise KeyError
        with world.capture() as graph:
            request = world.all_reduce(data)
            for call, words in [
                (request.wait, "captured call"),
                (request.done, "captured call"),
                (graph.replay, "unfinished"),
                (discarded.replay, "unfinished"),
                (world.capture().__enter__, "in a capture"),
                (lambda: world.recv(data), "from any rank"),
                (lambda: graph.copy(data, np.ones(9)), "differ in length"),
                (lambda: graph.copy(data[:2], data[1:3]), "overlap"),
            ]:
                with pytest.raises(ValueError, match=words):
                    call()
        with pytest.raises(ValueError, match="inside the graph's"):
            graph.copy(data, data.copy())
        with pytest.raises(ValueError, match="has been captured"):
            graph.__enter__()
        with pytest.raises(hccl.Error, match="the count is 4 on rank 0 but 5 on rank 1") as caught:
            graph.replay()
        assert (caught.value.kind, caught.value.ranks) == ("mismatch", [0, 1])

        alone = hccl.Communicator(hccl.root_info(), 0, 1)
        with alone, alone.capture() as graph:
            alone.barrier()
        with pytest.raises(hccl.Error, match="is closed"):
            graph.replay()

    run(2, body)
