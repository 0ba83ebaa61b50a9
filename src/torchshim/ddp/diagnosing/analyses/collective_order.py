"""Compares the ranks' latest collective calls, to find a mismatch."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torchshim.ddp.diagnosing.analyses.fates import Fate, State
from torchshim.ddp.reading.history import Call, Channel
from torchshim.ddp.recording.record_format import GRADIENTS

Calls = dict[int, Call]
"""One call for each of some ranks, keyed by global rank."""


class Mismatch(NamedTuple):
    odd: Calls
    usual: Calls  # empty if the others called nothing
    is_certain: bool = True  # whether `odd`, and not `usual`, is known to be at fault

    @property
    def is_early_exit(self) -> bool:
        """Whether one side had left the training loop for good, while the other was still in it."""
        sides = [
            {call.site.is_after_loop for call in side.values()} for side in (self.odd, self.usual)
        ]
        return sides in ([{True}, {False}], [{False}, {True}])


def place_of(call: Call | None) -> object:
    """Identifies a call site without file names, as hosts may keep the script in other folders."""
    return call and (call.operation, *((f.line, f.function) for f in call.site.where))


def _disagree(calls: Collection[Call]) -> bool:
    first = next(iter(calls))
    if first.channel.is_route:  # a buffer may be larger than its message
        sizes = {call.operation: call.size for call in calls}
        return sizes.get("send", 0) > sizes.get("recv", -1) >= 0
    sizes_differ = len({call.size for call in calls} - {-1}) > 1
    roots_differ = len({call.root for call in calls} - {-1}) > 1
    return sizes_differ or roots_differ or any(c.operation != first.operation for c in calls)


class CollectiveOrder:
    """The collective calls of one run. Calls at the same position in a channel must match."""

    def __init__(self, calls: dict[int, list[Call]], runs_ahead: bool) -> None:
        """`runs_ahead` is true on a GPU, where a rank keeps calling past a call that is stuck."""
        self._calls, self._runs_ahead = calls, runs_ahead
        self._channels: dict[Channel, dict[int, dict[int, Call]]] = {}  # by rank, then position
        for rank, own in calls.items():
            for call in own:
                by_rank = self._channels.setdefault(call.channel, {})
                by_rank.setdefault(rank, {})[call.position] = call
        # After a receive from any source, a rank's count of each sender's messages is unknown.
        mixed = {(c.group, c.ranks[1]) for c in self._channels if c.ranks and c.ranks[0] < 0}
        for channel, by_rank in list(self._channels.items()):
            destination = channel.ranks[1] if channel.ranks and channel.is_route else None
            if (channel.group, destination) in mixed or self._is_out_of_step(by_rank):
                del self._channels[channel]
        self.unanswered = self._find_unanswered()
        """Each rank's first call that some other rank has not made yet."""

    def _is_out_of_step(self, by_rank: dict[int, dict[int, Call]]) -> bool:
        """Whether even the oldest calls differ, so that the ranks' counts cannot be compared.

        Recorders that a script starts itself may have begun to count at different calls.
        """
        first = max(min(own) for own in by_rank.values())
        oldest = [own[first] for own in by_rank.values() if first in own]
        is_last = any(first == max(own) for own in by_rank.values())
        return first > 0 and not is_last and _disagree(oldest)

    def _members(self, channel: Channel) -> list[int]:
        return [rank for rank in channel.ranks or self._calls if rank in self._calls]

    def _find_unanswered(self) -> Calls:
        answered, sizes = {}, {channel: len(self._members(channel)) for channel in self._channels}
        for channel, by_rank in self._channels.items():
            answered[channel] = min(
                max(by_rank.get(r, [-1])) for r in self._members(channel) or by_rank
            )
        found = {}
        for rank, own in self._calls.items():
            for call in own:
                by_rank = self._channels.get(call.channel, {})
                # A rank with no call in a channel may have made some, too long ago to be kept.
                is_known = len(by_rank) >= sizes.get(call.channel, 0) or call.position == 0
                is_open = call.position > answered.get(call.channel, call.position)
                # A rank may go on with other things while its message is on the way.
                if is_open and (call is own[-1] or (is_known and not call.channel.is_route)):
                    found[rank] = call
                    break
        return found

    def _habit(self, rank: int, call: Call) -> tuple[int, int, bool]:
        """How usual the call is for that rank, as a key to sort by.

        It is how often the call followed the same previous call, how often it was made at all, and
        whether it is a barrier or DDP's all-reduce.
        """
        earlier = list(itertools.takewhile(lambda other: other is not call, self._calls[rank]))
        keys = [(place_of(other), other.size, other.root) for other in (*earlier, call)]
        pairs = list(itertools.pairwise(keys))
        in_sequence = pairs[:-1].count(pairs[-1]) if pairs else 0
        is_meeting_point = call.operation in (GRADIENTS, "barrier", "monitored_barrier")
        return in_sequence, [key[0] for key in keys[:-1]].count(place_of(call)), is_meeting_point

    def _sides(self, calls: Calls) -> Mismatch:
        """Blames the minority, or in a tie the side whose call is less usual for it."""
        keyed: dict[object, Calls] = collections.defaultdict(dict)
        by_place = not _disagree(calls.values()) or len({c.channel for c in calls.values()}) > 1
        for rank, call in calls.items():
            key = place_of(call) if by_place else (call.operation, call.size, call.root)
            keyed[key][rank] = call

        def weight(side: Calls) -> tuple[int, tuple[int, int, bool]]:
            return len(side), self._habit(*next(iter(side.items())))

        *odd, usual = sorted(keyed.values(), key=weight)
        if not odd:
            return Mismatch(usual, {})
        merged = {rank: call for side in odd for rank, call in side.items()}
        return Mismatch(merged, usual, weight(odd[-1]) != weight(usual))

    def _calls_at(self, channel: Channel, position: int) -> Calls:
        by_rank = self._channels[channel]
        return {rank: own[position] for rank, own in sorted(by_rank.items()) if position in own}

    def _where_it_began(self, channel: Channel, position: int) -> int:
        """Finds where an extra call was made. It clashes only once the shifted calls differ."""
        while not channel.is_route:
            here, before = (self._calls_at(channel, p) for p in (position, position - 1))
            earlier = set(map(place_of, before.values()))
            if len(earlier) < 2 or not any(
                place_of(call) in earlier - {place_of(before.get(rank))}
                for rank, call in here.items()
            ):
                break
            position -= 1
        return position

    def _went_on(self, rank: int, call: Call) -> bool:
        """Whether the rank trained on after the call, which then cannot have stopped the job."""
        later = itertools.takewhile(lambda other: other is not call, reversed(self._calls[rank]))
        return not self._runs_ahead and sum(other.operation == GRADIENTS for other in later) > 2

    def _clashes(self) -> Iterator[Calls]:
        for channel, by_rank in self._channels.items():
            for position in sorted({position for own in by_rank.values() for position in own}):
                calls = self._calls_at(channel, position)
                if not _disagree(calls.values()):
                    continue
                # If every rank went on, the counts are off from here, and later calls tell nothing.
                if not all(itertools.starmap(self._went_on, calls.items())):
                    yield self._calls_at(channel, self._where_it_began(channel, position))
                break

    def _is_new(self, rank: int, call: Call) -> bool:
        return not self._habit(rank, call)[1] and call.operation != GRADIENTS

    def _lost_message(self, waiting: Calls) -> Mismatch | None:
        """Finds a send or receive whose peer waits in a collective instead."""
        for rank, call in waiting.items():
            ends = call.channel.ranks if call.channel.is_route else None
            for peer in set(ends or ()) & waiting.keys() - {rank}:
                if not waiting[peer].channel.is_route:
                    own, peers = {rank: call}, {peer: waiting[peer]}
                    return (
                        Mismatch(own, peers) if self._is_new(rank, call) else Mismatch(peers, own)
                    )
        return None

    def mismatch(self, fates: dict[int, Fate], world_size: int) -> Mismatch | None:
        """For a job that is stuck or has failed. `fates` are by global rank."""
        if clash := next(self._clashes(), None):
            return self._sides(clash)
        waiting = {r: call for r, call in self.unanswered.items() if r in fates}
        others = {rank: fate for rank, fate in fates.items() if rank not in waiting}
        if not waiting or len(fates) < world_size or any(f.work for f in fates.values()):
            return None
        rank, call = next(iter(waiting.items()))
        if not others:
            is_deadlock = all(f.is_waiting or f.state is State.FINISHED for f in fates.values())
            return (self._lost_message(waiting) or self._sides(waiting)) if is_deadlock else None
        last = {r: self._calls[r][-1] for r in others if self._calls.get(r)}
        if all(fate.state is State.FINISHED for fate in others.values()):
            if (began := self._where_it_began(call.channel, call.position)) < call.position:
                return self._sides(self._calls_at(call.channel, began))
            last = {}
        elif not all(fate.is_waiting for fate in others.values()):
            # gloo aborts a rank at once if a call in the backward pass meets DDP's all-reduce.
            in_reducer = all(call.operation == GRADIENTS for call in last.values())
            if not (in_reducer and len(last) == len(others) and call.site.phase == "backward"):
                return None
        # The others may instead have left the loop early, or have lost their connection.
        is_own = len(waiting) <= len(others) and self._is_new(rank, call)
        return Mismatch(waiting, last) if is_own else None
