"""The monitor of a process's hand-written loops, where a peer may be anywhere in the user's code.

So that no rank has to guess where, each announces the collectives that it calls, until their kind
has become routine. A rank whose pass has ended waits only ahead of a kind that its peer announces.
"""

import atexit
import contextlib
import threading
import time
from typing import Any

from shimkit._shards import verdict
from shimkit._shards.collectives import Groups
from shimkit._shards.interceptor import intercepting, optional_modules, will_wait
from shimkit._shards.message import Reporter, logged_if_strict
from shimkit._shards.monitor import Monitor, innermost
from shimkit._shards.notes import Phase

_EXIT_PATIENCE = 0.5  # Seconds that a rank stays while a peer is in a pass, and the job goes on.

_monitors: list["LoopMonitor"] = []  # At most one. It has no end.


class LoopMonitor(Monitor):
    def __init__(self, reporter: Reporter, groups: Groups) -> None:
        super().__init__(reporter, groups, run=0)
        self.owner = threading.get_ident()
        self._peer_was_in_pass = False
        self._modules_seen: object = None
        if self.peers:
            self._intercept()
            atexit.register(self._before_exit)

    def close(self) -> None:
        atexit.unregister(self._before_exit)
        super().close()

    def begin_pass(self) -> int:
        """Return the step that it begins at."""
        self._intercept()
        self.forget_calls()
        self.update(open_passes=self.progress.open_passes + 1, fetched=0)
        return self.progress.step

    def hand_out(self, number: int) -> None:
        self.update(fetched=number)
        if number == 1:
            self.post()

    def leave_pass(self) -> None:
        self.forget_calls()
        self.update(open_passes=self.progress.open_passes - 1, fetched=0)

    def report_pass(
        self, reporter: Reporter, epoch: int, first_step: int, length: int, *, ran_out: bool
    ) -> None:
        step = self.progress.step if self.progress.step > first_step else None
        if self is not loop_monitor() or not (self.peers and (ran_out or step)):
            self.post()  # A look at the first batch, or an abandoned iterator being collected.
            return
        self.reporter = reporter
        self.update(length=length)
        self.end_pass(epoch, step, ran_out=ran_out, was_empty=not length)
        if ran_out:
            self.check_next_collective()
        notes = [] if self.has_warned else self.peers.read()
        self._peer_was_in_pass = any(note.progress.open_passes for note in notes)
        with contextlib.nullcontext() if ran_out else logged_if_strict():
            self.peers.warn_of_drift(notes)

    def _intercept(self) -> None:
        if self.peers and self._modules_seen != optional_modules():
            self._modules_seen = optional_modules()
            self._interceptor.close()
            self._interceptor.enter_context(intercepting(self._before_collective))

    def _check_groups(self, groups: set[str]) -> None:
        self.unchecked = groups

    def _before_collective(self, group: Any, kind: str) -> None:
        if not self.peers or self.is_paused or self.phase is Phase.BACKWARD:
            return
        name, unchecked = self.peers.groups.name_of(group), self.unchecked
        if name not in unchecked or not will_wait(kind):
            if self.count_call(name, kind):
                self.announce(name)
                self.post()
            return
        for peer in self.check_before(kind, name):
            if verdict.has_called(peer, kind):
                if peer.progress.open_passes > self.progress.open_passes:
                    self.unchecked = unchecked  # This call meets one of its step. The next may not.
            elif verdict.has_more_batches(self.progress, peer.progress):
                self.peers.warn(peer, f"and may be in another collective than this {kind}.")

    def _before_exit(self) -> None:
        # Python kills a thread that outlives it, which aborts the process if that is inside torch.
        self._stop_watchdog()
        if self.progress.open_passes:  # Or a peer would stay for it.
            self.update(open_passes=0, fetched=0)
            self.post()
        self._stay_for_peers_in_a_pass()
        self.peers = None  # Its last note stays, for a peer that has yet to hang.

    def _stay_for_peers_in_a_pass(self) -> None:
        """This rank may be the store's host, and its peers could then not name their own hang."""
        end = time.monotonic() + _EXIT_PATIENCE
        while self.peers and self.unchecked and self._peer_was_in_pass and time.monotonic() < end:
            notes = self.peers.read()
            self._peer_was_in_pass = any(note.progress.open_passes for note in notes)
            for peer in notes:
                has_more = verdict.has_more_batches(self.progress, peer.progress)
                if has_more and verdict.is_ahead(self.note(), peer):
                    with logged_if_strict():
                        self.peers.warn(peer, "and waits for a rank that is exiting.")
                    return
            time.sleep(0.005)


def open_loop_monitor(reporter: Reporter) -> LoopMonitor | None:
    """Start the monitor, unless this process group has one, or a trainer is running."""
    if not (innermost() or (_monitors and _monitors[0].is_open)):
        if _monitors:
            _monitors.pop().close()
        if groups := Groups.find():
            _monitors.append(LoopMonitor(reporter, groups))
    return loop_monitor()


def loop_monitor() -> LoopMonitor | None:
    """Return it only to the thread that started it, and only outside a trainer."""
    is_ours = _monitors and not innermost() and _monitors[0].owner == threading.get_ident()
    return _monitors[0] if is_ours else None
