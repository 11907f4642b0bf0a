"""This rank's part in each process group, until that or the process ends."""

import atexit
import os
import threading
from dataclasses import replace

from .._exit import script_has_failed
from .._native import Communicator, Error
from . import _memory as memory
from . import _recorder as recorder
from ._copier import Copier
from ._deferred import deferred
from ._errors import CAUGHT, BackendError, translate
from ._futures import Completer
from ._gpu import GpuCalls
from ._hooks import AbortHooks
from ._options import Settings
from ._watcher import watcher


class Membership:
    """The group's calls go to `world`.

    Unless the group was cut from a larger one, `world` is a subset of a `job` of the same ranks.
    That makes no calls, so its subsets share its links and nothing else.
    """

    def __init__(
        self, world: Communicator, settings: Settings, job: Communicator | None = None
    ) -> None:
        self.world, self.settings, self.job = world, settings, job
        self.gpu = GpuCalls.if_chosen(world, settings)
        self.completer, self.copier, self.hooks = Completer(), Copier(), AbortHooks()
        self.backend_name, self.is_recorded = "hccl", False
        # Whoever takes one of these does the thing, and never gives it back.
        self._closing, self._dumping = threading.Lock(), threading.Lock()
        self.closer: threading.Thread | None = None
        with _opening:
            _open.add(self)

    @classmethod
    def of(cls, job: Communicator, settings: Settings) -> "Membership":
        return cls(job.subset(range(job.size), settings.of_group()), settings, job)

    def rename(self, name: str) -> None:
        """All ranks do this, before any call."""
        if self.job is not None:
            self.settings = replace(self.settings, name=name)
            self.world = self.job.subset(range(self.job.size), self.settings.of_group())
            self.gpu = GpuCalls.if_chosen(self.world, self.settings)

    def shrink(self, excluded: list[int], settings: Settings) -> "Membership":
        """The result keeps the links open, whatever becomes of this."""
        if self._closing.locked():
            raise ValueError("the group is aborted or destroyed; shrink with SHRINK_ABORT instead")
        # Ranks that disagree on whether a shrink succeeded meet again only along one chain of them.
        return Membership.of((self.job or self.world).shrink(excluded), settings)

    def lost_ranks(self) -> list[int]:
        return sorted({rank for it in (self.world, self.job) if it for rank in it.lost_ranks()})

    def report(self, error: Exception) -> BackendError:
        """What to raise for one of `CAUGHT`. If the group has failed, its hooks run first."""
        if isinstance(error, Error):
            if self.is_recorded and self._dumping.acquire(blocking=False):
                recorder.dump(self.backend_name)
            self.hooks.run()
        return translate(error)

    def fail(self) -> None:
        """Fails the group on every rank."""
        self.world.abort()
        if self.gpu:
            self.gpu.abort()

    def abort(self) -> None:
        """As `fail`. Another thread then closes it, since that waits."""
        self.fail()
        self.close_soon()

    def close_soon(self) -> None:
        """As `close`, on another thread."""
        if self in _open and self._closing.acquire(blocking=False):
            # A daemon, because a callback may wait for a call that only the exit handler ends.
            closer = threading.Thread(target=self._close, name="hccl-close", daemon=True)
            try:
                closer.start()
                self.closer = closer
            except RuntimeError:  # The interpreter is ending, and starts no more threads.
                self._close()

    def close(self) -> None:
        """Finishes the collectives, and lets the callbacks of all futures run."""
        if self in _open and self._closing.acquire(blocking=False):
            self._close()

    def _close(self) -> None:
        job, self.job = self.job, None
        try:
            try:
                self.copier.finish_sequels()
                if self.gpu:
                    self.gpu.close()
            finally:
                if job is not None:
                    job.close()
                self.world.close()
        except CAUGHT as error:
            raise translate(error) from None
        finally:
            deferred.run_all()
            watcher.catch_up()
            self.completer.join()
            with _opening:
                if _open == {self}:
                    deferred.stop()
                    watcher.stop()
                    memory.release()
                _open.remove(self)


_open: set[Membership] = set()
# Keeps a new group from counting on threads that the last one is stopping.
_opening = threading.Lock()


@atexit.register
def _close_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    memberships = list(_open)
    if script_has_failed():
        # Its peers should hear of that now.
        for membership in memberships:
            membership.fail()
    for membership in memberships:
        membership.close()
    for membership in memberships:
        if membership.closer is not None:
            membership.closer.join()


def _reset() -> None:
    global _opening
    _open.clear()
    _opening = threading.Lock()


os.register_at_fork(after_in_child=_reset)
