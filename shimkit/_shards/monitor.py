"""What a guard tells of its run: the phases, the ends of passes, and when to check on the peers.

A step only updates memory. A rank whose pass has ended reads its peers' notes where it would next
wait for them anyway, until they arrive or prove that they never will.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._core.registry import REGISTRY
from shimkit._shards.board import board_of
from shimkit._shards.collectives import Groups, is_inside_join
from shimkit._shards.interceptor import intercepting, will_wait
from shimkit._shards.ledger import Ledger
from shimkit._shards.message import Reporter
from shimkit._shards.notes import NO_RUN, Note, Phase, Progress, Wait
from shimkit._shards.peers import Peers
from shimkit._shards.watchdog import watch

_LATE_PEER = 10.0  # Seconds that an evaluation without a batch gives a peer to begin its own.

_open_runs: list["Monitor"] = []  # Innermost last, as with `lr_find` inside a fit.


class Monitor(Ledger):
    """Without `peers`, as on one rank or once it is closed, it only keeps count."""

    def __init__(self, reporter: Reporter, groups: Groups | None, run: int) -> None:
        super().__init__(reporter, groups, run)
        self._interceptor, self._stopped = contextlib.ExitStack(), threading.Event()
        patch = REGISTRY.loaded(reporter.patch_id)
        self._when_disabled = patch.undo_steps if patch else {}
        self._when_disabled[self] = self.close
        board = board_of(groups) if groups else None
        self.peers = Peers(self, groups, board) if groups and board else None
        if self.peers:
            self.speakers.append(self)
            self.post()
            self._watchdog = threading.Thread(
                target=watch, args=(self.peers, self._stopped), name="shimkit", daemon=True
            )
            self._watchdog.start()

    @property
    def is_open(self) -> bool:
        return bool(self.groups and self.groups.are_alive()) and not self._stopped.is_set()

    def close(self) -> None:
        self._when_disabled.pop(self, None)
        self._interceptor.close()
        self._stop_watchdog()
        if self.peers:
            self.run = self.run if self.verdict else NO_RUN  # The peers have to hear a verdict.
            self.post()
            self.speakers.remove(self)
            self.peers = None
            if self.speakers and isinstance(outer := self.speakers[-1], Monitor):
                outer.cancel_checks()
                if not self.verdict:
                    outer.post()

    def _stop_watchdog(self) -> None:
        self._stopped.set()
        if self.peers:
            self._watchdog.join(5)

    def post(self) -> None:
        if self.peers:
            self.peers.post()

    def enter(self, phase: Phase, progress: Progress | None = None) -> bool:
        communicated = super().enter(phase, progress)
        if self.unchecked and phase in (Phase.STEP, Phase.BACKWARD):
            self.cancel_checks()
            if phase is Phase.STEP:
                self.post()  # A peer may be waiting to meet one of this step's hooks.
        return communicated

    def end_pass(self, epoch: int, step: int | None, *, ran_out: bool, was_empty: bool) -> None:
        """Tell the peers that a pass is over. `step` is None if it was not for training."""
        if not is_inside_join():
            progress = self.progress if step is None else self.progress.after_pass(step)
            epoch = progress.epoch if was_empty and progress.was_empty else epoch
            self.update(progress, epoch=epoch, ran_out=ran_out, was_empty=was_empty)
        self.post()

    def warn_of_drift(self) -> None:
        if self.peers and not self.has_warned:
            self.peers.warn_of_drift(self.peers.read())

    def check_next_collective(self) -> None:
        """Have this rank's next blocking collective in each group go through `check_before`."""
        if self.peers and self.is_open and not is_inside_join():
            self._check_groups(set(self.peers.groups.members()))

    def check_before(self, kind: str, group: str = "") -> list[Note]:
        """Wait for the peers to reach this rank's next collective. Raise if one never will."""
        if not self.peers:
            return []
        world = self.peers.groups.world
        group = group or world
        self._check_groups(set() if group == world else self.unchecked - {group})
        return self._wait(Wait(group, frozenset(Phase) - {self.phase}, kind))

    def cancel_checks(self) -> None:
        """For a collective that a peer may issue in mid-pass, where it tells nobody."""
        self._check_groups(set())

    def stop_checking(self) -> None:
        """For a collective that pairs with a peer's step on purpose, and which that peer checks."""
        for group in self.unchecked:
            self.visit(group, is_group=True)
        self.cancel_checks()
        self.post()

    def meet(self, place: str, stranded_in: Iterable[Phase], *, patience: float = 0) -> None:
        """Wait for the peers to reach `place`, or another collective. Raise if one is stranded."""
        self._wait(Wait(place, frozenset(stranded_in)), patience)

    def end_evaluation(self, *, communicated: bool, can_tell: bool = True) -> None:
        """Raise if a peer has more batches to evaluate, and needs this rank for them."""
        place = "end of evaluation"
        if can_tell and (communicated or not self.progress.evaluated):
            self.meet(place, [Phase.EVALUATION_STEP], patience=0 if communicated else _LATE_PEER)
        else:  # It would not have waited for a peer.
            self.visit(place, is_group=False)
            self.post()

    def _wait(self, wait: Wait, patience: float = 0) -> list[Note]:
        if not (self.peers and self.is_open) or is_inside_join():
            return []
        arrived = self.peers.wait(wait, patience)
        self.peers.warn_of_drift(arrived)
        return arrived

    def _check_groups(self, groups: set[str]) -> None:
        """A trainer's collectives are intercepted only while one is to be checked."""
        if groups and not self.unchecked:
            self._interceptor.enter_context(intercepting(self._before_collective))
        elif not groups:
            self._interceptor.close()
        self.unchecked = groups

    def _before_collective(self, group: Any, kind: str) -> None:
        name = self.groups.name_of(group) if self.groups else ""
        if name in self.unchecked and not self.is_paused and will_wait(kind):
            self.check_before(kind, name)


def innermost() -> Monitor | None:
    return _open_runs[-1] if _open_runs else None


@contextlib.contextmanager
def monitored_run(reporter: Reporter) -> Iterator[Monitor]:
    """Monitor one call of a trainer. The guards of bare loaders keep quiet meanwhile."""
    groups = Groups.find()
    if groups and groups.world_size != reporter.place[1]:
        groups = None  # A trainer on one rank alone.
    Ledger.runs_begun += bool(groups)
    with contextlib.closing(Monitor(reporter, groups, Ledger.runs_begun)) as monitor:
        _open_runs.append(monitor)
        try:
            yield monitor
        finally:
            _open_runs.remove(monitor)
