"""Sends and receives in the trace: when they are a mismatch, and when the judge stays silent."""

import pytest
from diagnose.synthetic import call, diff, simulate


def send(peer, elements=8, **fields):
    return {"op": "send", "peer": peer, "dtype": "fp32", "elements": elements, **fields}


def receive(peer, elements=8, **fields):
    return send(peer, elements, **fields) | {"op": "receive"}


def judge(*traces, errors=()):
    """Ranks 0 and 1 are one "tp" group, and 2 and 3 the other. `errors` cuts the step short, with one for each rank."""
    run = simulate("ddp=2,tp=2").set(collectives=[])
    for rank, trace in enumerate(traces):
        run.set(ranks=[rank], collectives=trace)
    for rank, error in enumerate(errors):
        run.keep("input/*|param/*").set(ranks=[rank], aborted=error)
    return diff(simulate(), run)


def over_tp(op="all_gather", **fields):
    return call(op, ["tp"], reduce=None, **fields)


def test_only_the_order_between_one_sender_and_one_receiver_counts():
    judge(
        [send(2, 1, phase="forward"), send(1, 2), send(2, 3, axes=["ddp"], microbatch=1), receive(2, 4)],
        [receive(0, 2)],
        [send(0, 4), receive(0, 1, phase="backward"), receive(0, 3, microbatch=0)],
    ).passes()


def test_what_one_end_leaves_out_is_not_compared():
    judge([send(2)], [], [{"op": "receive", "peer": 0}]).passes()
    judge([send(2), send(2, 3)], [send(2)], [receive(None), receive(0, 3), receive(None)]).passes()
    judge([send(None)], [], [receive(0)]).passes()
    judge([send(2)], [], None).passes()


def test_a_line_without_a_peer_excuses_no_other_pair():
    judge([send(2), receive(1)], [], [receive(None)]).fails("collective_mismatch", "from rank 1 to rank 0")


def test_stages_may_have_traces_of_their_own():
    first, second = [over_tp(), over_tp("barrier")], [over_tp("broadcast", elements=3)]
    judge([*first, send(2)], [*first, send(3)], [receive(0), *second], [receive(1), *second]).passes()


def test_an_all_to_all_may_differ_in_size_alone():
    judge([over_tp("all_to_all", elements=0)], [over_tp("all_to_all", elements=9)]).passes()
    judge([over_tp("all_to_all")], [over_tp("all_to_all", dtype="fp64")]).fails("collective_mismatch", axis="tp")


@pytest.mark.parametrize(
    ("sends", "receives", "says", "rank"),
    [
        ([send(2), send(2)], [receive(0)], "number 2 from rank 0 to rank 2 was sent and never received", 2),
        ([], [receive(0)], "number 1 from rank 0 to rank 2 was awaited and never sent", 0),
        ([send(2)], [receive(0, 9)], "rank 2: receive of 9 fp32 from rank 0", 2),
        ([send(2)], [receive(0, dtype="bf16")], "has ends that disagree", 2),
        ([send(2, 1), send(2, 2)], [receive(0, 2), receive(0, 1)], "number 1 from rank 0 to rank 2", 2),
    ],
)
@pytest.mark.parametrize("errors", [(), ["timed out"] * 4], ids=["finished", "aborted"])
def test_an_unpaired_transfer_is_a_mismatch(sends, receives, says, rank, errors):
    result = judge(sends, [], receives, errors=errors).fails("collective_mismatch", says, axis="ddp", rank=rank)
    assert result.findings[0]["collectives"][-1]["peer"] == (2 if "never received" in says else 0)


def test_ranks_that_wait_for_each_other_are_a_mismatch():
    errors = ["Timed out waiting 1000ms", "Connection closed by peer", "stopped", "stopped"]
    judge([receive(1)], [receive(0)], errors=errors).fails("collective_mismatch", axis="tp")


@pytest.mark.parametrize("posted", [[], [receive(0)]], ids=["idle", "prefetching"])
def test_a_peer_that_died_is_no_mismatch(posted):
    errors = ["Connection closed by peer", "timed out", "out of memory", "timed out"]
    judge([receive(2)], [], posted, errors=errors).undecided("ended early on ranks 0-3: Connection closed by peer")


def test_the_mismatch_that_stalled_the_others_is_named():
    errors = ["timed out"] * 4
    # Rank 0 waits for 1 in a collective, 1 for 2, and 2 for 3.
    judge([over_tp()], [receive(2)], [receive(3)], errors=errors).fails("collective_mismatch", "from rank 3", rank=3)
    judge([receive(2)], [], [over_tp()], errors=errors).fails("collective_mismatch", "over tp", rank=3)
    stalled = judge([receive(1)], [receive(2)], [send(3)], [receive(2, 9)], errors=errors)
    stalled.fails("collective_mismatch", "from rank 2 to rank 3 has ends that disagree")
