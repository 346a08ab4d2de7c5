import os
import socket
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internal.unroll import Channel, EventTally, Mailbox, PipeTally

from alf_async import ConfError
from alf_async.unroll.realtime.memory import SharedBlock, require_memory
from alf_async.unroll.realtime.ring import Ring


def through_a_channel(message):
    sender, receiver = map(Channel, socket.socketpair())
    sender.send(message)
    while (received := receiver.receive()) is None:
        sender.flush()
    sender.close()
    receiver.close()
    return received


@given(st.integers(1, 9), st.lists(st.integers(-9, 9), max_size=60))
def test_the_ring_is_a_bounded_queue(capacity, moves):
    writer = Ring(8, capacity, reserve=2)
    reader, model, count = through_a_channel(writer), deque(), 0
    for move in moves:
        if move > 0:
            assert writer.has_room(move) == (len(model) + move <= capacity)
            if writer.has_room(move):
                writer.push(np.arange(count, count + move).view(np.uint8).data)
                model.extend(range(count, count + move))
                count += move
        else:
            expected = [model.popleft() for _ in range(min(-move, len(model)))]
            assert reader.take(-move).view(np.int64).tolist() == expected
        assert reader.unread() == len(model)


@given(st.lists(st.sampled_from(["post", "refused", "collect"]), max_size=40))
def test_the_mailbox_gives_the_newest_and_leaves_the_slot_in_use_alone(moves):
    writer = Mailbox(16)
    reader = through_a_channel(writer)
    posted, held = 0, None

    def refuse(slot):
        slot.fill(255)
        raise ValueError

    for move in moves:
        if move == "post":
            posted += 1
            writer.post(posted, lambda slot: slot.fill(posted))  # noqa: B023
        elif move == "refused":
            with pytest.raises(ValueError):
                writer.post(posted + 1, refuse)
        else:
            held = reader.collect() or held
            assert (held[0] if held else 0) == posted
        assert held is None or (reader.slots[held[1]] == held[0]).all()


@pytest.mark.parametrize("kind", [EventTally, PipeTally])
def test_a_tally_that_nobody_takes_never_blocks(kind):
    tally = kind()
    for _ in range(20_000):
        tally.add(2)
    assert (tally.take(), tally.take()) == (40_000, 0)


def test_a_message_may_be_larger_than_the_socket_buffer():
    data, block = os.urandom(3_000_000), SharedBlock(4)
    received_data, received_block = through_a_channel((data, block))
    block.memory[:] = b"abcd"
    assert (received_data, bytes(received_block.memory)) == (data, b"abcd")


def test_a_peer_that_dies_in_mid_message_hangs_nobody():
    sender, receiver = map(Channel, socket.socketpair())
    sender.send(bytes(3_000_000))
    sender.close()
    assert receiver.receive() is None
    assert receiver.peer_closed
    receiver.send("too late")
    receiver.close()


def test_shared_memory_works_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    block = SharedBlock(3)
    through_a_channel(block).memory[:] = b"abc"
    assert bytes(block.memory) == b"abc"


def test_what_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ConfError, match=r"1,000,000,000,000,000 bytes \(1,000,000.0 GB\)"):
        require_memory(10**15, "A queue", "Lower it.")
