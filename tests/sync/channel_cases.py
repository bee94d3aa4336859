"""What each of two ranks does for test_channel.py."""

from unittest import mock

import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.sync import post
from tests.ranks import message_of


def case_order(world):
    """Two channels, read in another order than they were written, after a barrier that the sender must reach."""
    small, large = ao.Channel("int64", (), 0, 1, "small"), ao.Channel("complex128", (300, 500), 0, 1, "large")
    if world.rank == 0:
        buffer = np.zeros((500, 300), "complex128").T
        for number in range(5):
            buffer[...] = np.arange(500) + 1j * number
            large.send(buffer)
            small.send(2**40 + number)
    world.barrier()
    if world.rank == 1:
        numbers = [small.receive() - 2**40 for _ in range(5)]
        return [numbers, [bool((large.receive() == np.arange(500) + 1j * n).all()) for n in range(5)]]
    return None


def case_pieces(world):
    """With its label, one of these messages fills its last piece exactly."""
    office, lengths, whole = world._watch.post, [*range(200, 264), 1000, 0], []
    with mock.patch.object(post, "LARGEST_PIECE", 64), mock.patch.object(office, "_comm", wraps=office._comm) as comm:
        world.barrier()
        for length in lengths:
            out, back = (ao.Channel("uint8", length, rank, 1 - rank, "cut") for rank in (world.rank, 1 - world.rank))
            values = np.random.default_rng(length).integers(256, size=(2, length), dtype="uint8")
            out.send(values[world.rank])
            whole.append(np.array_equal(back.receive(), values[1 - world.rank]))
        world.barrier()
    sizes = [len(call.args[0]) for call in comm.Issend.call_args_list]
    return [all(whole), min(sizes), max(sizes)]


def case_both_far_ahead(world):
    out, back = (ao.Channel("int64", (), rank, 1 - rank, "flood") for rank in (world.rank, 1 - world.rank))
    for number in range(1500):
        out.send(number)
    return [back.receive() for _ in range(1500)] == list(range(1500))


def case_compiled_round_trip(world):
    there, back = ao.Channel("float32", 100_000, 0, 1), ao.Channel("float32", 100_000, 1, 0)
    if world.rank == 0:
        x = T.fvector()
        sent, answer = there.graph_send(x), back.graph_receive()
        function = ao.compile_function([x], answer + sent)
        return [np.unique(function(np.full(100_000, value))) for value in (1, 2, 3)]
    total = lib.shared(np.zeros(100_000, "float32"))
    function = ao.compile_function([], updates={total: back.graph_send(total + 10 * there.graph_receive())})
    return [function() for _ in range(3)]


def case_errors(world):
    channel = ao.Channel("float32", 2 + world.rank, 0, 1, "unequal")
    if world.rank == 0:
        channel.send(np.zeros(2, "float32"))
        return [message_of(channel.receive)]
    errors = [message_of(channel.receive)]
    usual, world._watch.timeout = world._watch.timeout, 0.2
    errors.append(message_of(channel.receive))
    world._watch.timeout = usual
    return errors
