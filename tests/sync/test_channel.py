"""Channels between two ranks, and from one rank to itself."""

import numpy as np
import pytest

import accel_opt as ao
from accel_opt.graph import T, lib
from accel_opt.graph.library import module
from tests import ranks


@pytest.fixture(scope="module")
def job():
    return ranks.results(2, "tests.sync.channel_cases")


@pytest.fixture
def loop(request):
    return lambda dtype="float32", shape=(): ao.Channel(dtype, shape, 0, 0, request.node.name)


def drained(channel):
    values = []
    with pytest.raises(ao.RankError, match="Nothing was sent"):
        while True:
            values.append(channel.receive().tolist())
    return values


def test_each_channel_keeps_its_order_and_a_send_copies(job):
    assert job["order"][1] == [[0, 1, 2, 3, 4], [True] * 5]


def test_a_message_too_long_for_one_send_arrives_whole(job):
    assert job["pieces"] == [[True, 0, 64]] * 2


def test_two_ranks_that_both_send_far_ahead_do_not_deadlock(job):
    assert job["both_far_ahead"] == [True, True]


def test_a_question_and_its_answer_in_one_compiled_function(job):
    assert job["compiled_round_trip"][0] == [[11], [32], [63]]


def test_errors_between_ranks(job):
    (wrong_end,), (unequal, silence) = job["errors"]
    assert "rank 0 cannot receive on the channel 'unequal' from rank 0 to rank 1" in wrong_end
    assert "float32(2,) at the sender, but float32(3,) at the receiver" in unequal
    assert "timed out after 0.2 s in a receive on the channel 'unequal'" in silence


@pytest.mark.graphless
def test_what_a_rank_sent_before_it_left_arrives_and_then_its_absence_is_noticed():
    code = """
        import numpy as np, accel_opt as ao
        from accel_opt.sync.waiting import poll
        from tests.ranks import message_of

        there, back, unread = (ao.Channel("int8", 10**6, *ends) for ends in [(0, 1), (1, 0), (0, 1, "unread")])
        if ao.world().rank == 0:
            there.send(np.ones(10**6, "int8"))
            unread.send(np.ones(10**6, "int8"))
        else:
            poll(lambda: ao.world()._watch.has_left(0), 60)
            array = there.receive()
            print(array.sum(), message_of(there.receive), message_of(back.send, array))
    """
    status, output = ranks.run_code(2, code)
    assert status == 0, output
    assert "1000000 RankError: rank 0 exited while rank 1 waited on the channel" in output
    assert "rank 0 has exited, so nothing can be sent" in output


@pytest.mark.device
@pytest.mark.parametrize(
    "value",
    [np.array([[1 + 2j, 1e-300j]]), np.complex64(3 - 1j), np.array([2**62 + 1]), np.array([True, False]), np.pi],
)
def test_values_cross_a_compiled_function_whole(loop, value):
    value = np.asarray(value)
    channel = loop(value.dtype, value.shape)
    channel.send(value)
    result = ao.compile_function([], channel.graph_send(channel.graph_receive()))()
    for array in (result, channel.receive()):
        assert (array.dtype, array.tolist()) == (value.dtype, value.tolist())


@pytest.mark.device
def test_sends_are_not_folded_merged_dropped_or_reordered(loop):
    channel, x, one = loop(), T.fscalar(), T.constant(np.float32(1))
    sent = [channel.graph_send(value) for value in (one, one, x, 2 * x)]
    function = ao.compile_function([x], [sent[3] + sent[3], 0 * sent[2], sent[1] - sent[1], T.zeros_like(sent[0])])
    assert drained(channel) == []
    assert [function(x)[0] for x in (3, 5)] == [12, 20]
    assert drained(channel) == [1, 1, 3, 6, 1, 1, 5, 10]


@pytest.mark.device
def test_receives_are_not_merged_dropped_or_reordered(loop):
    channel = loop()
    first, ignored, third = (channel.graph_receive() for _ in range(3))
    for value in np.float32([1, 2, 4, 8, 16, 32, 64]):
        channel.send(value)
    function = ao.compile_function([], third - first + 0 * ignored)
    assert [function(), function(), drained(channel)] == [3, 24, [64]]


@pytest.mark.device
def test_a_send_in_a_loss_runs_once_a_step_and_passes_the_gradient(loop):
    channel, w = loop(), lib.shared(np.float32(8))
    optimizer = ao.A2cOptimizer(0.25, update_method="sgd")
    optimizer.initialize([], channel.graph_send(w) ** 2, None, [w])
    for _ in range(3):
        optimizer.optimize([])
    assert drained(channel) == [8, 4, 2]


@pytest.mark.device
def test_a_send_in_a_scan_runs_for_each_step(loop):
    channel, x = loop(), T.fvector()
    steps, _ = lib.scan(channel.graph_send, sequences=[x])
    ao.compile_function([x], [channel.graph_send(x.sum()), 0 * steps])([1, 2, 4])
    assert drained(channel) == [1, 2, 4, 7]


def test_a_branch_that_is_not_taken_neither_sends_nor_receives():
    channel, x, go = ao.Channel("float32", 1, 0, 0, "branch"), T.fvector(), T.iscalar()
    ifelse, w = module("ifelse").ifelse, lib.shared(np.float32(1))
    rows, _ = lib.scan(lambda item: channel.graph_send(item[None] * 10), x)
    optimizer = ao.A2cOptimizer(0)
    optimizer.initialize([go, x], ifelse(go, (w * channel.graph_send(x)).sum(), w * x.sum()), None, [w])
    send = ao.compile_function([go, x], ifelse(go, x.sum(), ifelse(x[0] > 3, rows.sum(), x.prod())))
    receive = ao.compile_function([go], ifelse(go, channel.graph_receive()[0], np.float32(-1)))
    assert [optimizer.optimize(arrays)[1] for arrays in ([0, [1]], [1, [2]])] == [1, 2]
    assert [send(0, [3]), send(1, [4]), send(0, [5])] == [3, 4, 50]
    assert [receive(0), receive(1), receive(1)] == [-1, 2, 50]


def test_what_a_bad_index_has_spoiled_is_not_sent():
    channel, x, i = ao.Channel("float32", 1, 0, 0, "spoiled"), T.fvector(), T.ivector()
    send = ao.compile_function([x, i], channel.graph_send(x[i]))
    with pytest.raises(IndexError):
        send([1, 2], [2])
    send([1, 2], [0])
    assert channel.receive() == [1]


def test_a_failed_receive_in_a_compiled_function_says_why():
    code = """
        import accel_opt as ao
        ao.compile_function([], ao.Channel("float32", 3, 0, 0, "empty").graph_receive())()
    """
    status, output = ranks.run_code(None, code)
    assert status != 0 and "Nothing was sent on the channel 'empty'" in output


def test_the_sender_refuses_another_dtype_or_shape(loop):
    channel, x = loop("float32", 3), T.fvector()
    for call, error, message in [
        (lambda: channel.send(np.zeros(3)), TypeError, "carries float32, not float64"),
        (lambda: channel.send(np.zeros((1, 3), "float32")), ValueError, r"carries shape \(3,\), not \(1, 3\)"),
        (lambda: channel.graph_send(T.dvector()), TypeError, "carries float32, not float64"),
        (lambda: channel.graph_send(T.fmatrix()), ValueError, "carries shape"),
        (lambda: ao.compile_function([x], channel.graph_send(x))(np.zeros(4)), ValueError, r"\(3,\), not \(4,\)"),
        (lambda: ao.Channel("float32", 3, 0, 1), ValueError, "destination must be a rank from 0 to 0"),
        (lambda: ao.Channel("object", 3, 0, 0), TypeError, "booleans or numbers"),
        (lambda: ao.Channel("float32", (None, 3), 0, 0), ValueError, "shape must be integers"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert drained(channel) == []
