"""Finding each token's choice of experts in another run's, and auditing the flips."""

import pytest
import torch
from gradparity.recording.context import Cut
from gradparity.routing.choices import Pass, Share, Source
from gradparity.routing.routers import Routers

ROWS, LENGTH, EXPERTS, K = 4, 8, 6, 2
FLATTEN = {
    "rows": lambda x: x.flatten(0, 1),
    "positions": lambda x: x.transpose(0, 1).flatten(0, 1),
    "layers": lambda x: torch.cat([x.flatten(0, 1), -x.flatten(0, 1)]),
}


def logits(seed=0):
    return torch.randn(ROWS, LENGTH, EXPERTS, generator=torch.Generator().manual_seed(seed))


def share(scores, flatten, chooser=None, length=None, positions=None):
    routers = Routers()
    routers.begin_forward((), None)
    routers.choose(flatten(scores), -1, flatten(scores if chooser is None else chooser).topk(K).indices)
    return Share(routers.choices, length or scores.shape[1], positions)


def replay(scores, sources, flatten):
    routers = Routers()
    routers.begin_forward(sources, scores.shape[1])
    own = flatten(scores).topk(K).indices
    taken = routers.choose(flatten(scores), -1, own)
    return own if taken is None else taken, routers


@pytest.mark.parametrize("order", FLATTEN)
@pytest.mark.parametrize("cut", ["data", "sequence", "zigzag"])
def test_each_token_gets_its_own_choice(order, cut):
    flatten, scores = FLATTEN[order], logits()
    theirs = scores + 0.1 * logits(1)
    if cut == "data":
        passes = [Pass(2, [share(part, flatten)] * 2) for part in theirs.chunk(2)]
        sources = [Source(origin, row) for origin in passes for row in range(2)]
    else:
        held = [Cut("zigzag" if cut == "zigzag" else "contiguous", 2, rank, LENGTH // 2).positions for rank in range(2)]
        shares = [share(theirs[:, own], flatten, positions=own if cut == "zigzag" else None) for own in held]
        sources = [Source(origin, row) for origin in [Pass(ROWS, shares)] for row in range(ROWS)]
    taken, routers = replay(scores, sources, flatten)
    assert taken.equal(flatten(theirs).topk(K).indices)
    (flips,) = routers.header()
    assert flips["flips"] > 0 and 0 < flips["gap"] < 0.5


@pytest.mark.parametrize("left", [False, True])
def test_further_padding_keeps_its_own_choice(left):
    flatten, scores = FLATTEN["rows"], logits()
    real = slice(3, None) if left else slice(-3)
    theirs = scores.clone()
    theirs[:, real] += 0.1 * logits(1)[:, real]
    origin = Pass(ROWS, [share(theirs[:, real], flatten)])
    taken, _ = replay(scores, [Source(origin, row, left) for row in range(ROWS)], flatten)
    assert taken.equal(flatten(theirs).topk(K).indices) and not taken.equal(flatten(scores).topk(K).indices)


@pytest.mark.parametrize("as_scores", [lambda x: x, lambda x: x.softmax(-1)])
def test_a_choice_against_the_scores_has_a_wide_gap(as_scores):
    flatten, scores = FLATTEN["rows"], logits()
    chooser = scores.clone()
    chooser[1, 2] *= -1
    origin = Pass(ROWS, [share(as_scores(scores), flatten, chooser)])
    (flips,) = replay(as_scores(scores), [Source(origin, row) for row in range(ROWS)], flatten)[1].header()
    assert (flips["flips"], flips["own"], flips["taken"]) == (1, scores[1, 2].argmax(), scores[1, 2].argmin())
    assert flips["gap"] > 1


def test_the_choices_of_other_tokens_are_not_taken():
    flatten, origin = FLATTEN["rows"], Pass(ROWS, [share(logits(1), FLATTEN["rows"])])
    taken, routers = replay(logits(), [Source(origin, row) for row in range(ROWS)], flatten)
    assert taken.equal(flatten(logits()).topk(K).indices) and routers.header() == []
