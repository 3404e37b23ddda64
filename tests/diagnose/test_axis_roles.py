"""Stages, experts and routing: when the judge speaks, when it stays silent, and when it gives no verdict."""

import numpy as np
import pytest
from diagnose.synthetic import Capture, call, diff, files_of, random, simulate

WEIGHTS = {name: random(name).normal(size=(12, 8)) for name in ("a", "b", "c", "d", "e")}


def split(role, *held, **header):
    """A run whose ranks, along one axis, hold the weights with these names, and their gradients."""
    files = files_of([("x", role, len(held))], **header)
    for file, names in zip(files, held, strict=True):
        for name in names:
            file.add(f"param/{name}", WEIGHTS[name], "fp32")
            file.add(f"grad/{name}", WEIGHTS[name][::-1], "fp32")
    return Capture(files)


def whole(**header):
    return split("data", "abcde", **header)


def test_stages_make_up_the_model_between_them():
    diff(whole(), split("pipeline", "abc", "dea")).passes()
    diff(whole(), split("pipeline", "abc", "d")).fails("structure", "e is not in the candidate")


def test_a_finding_names_the_stage_only_if_one_holds_all_its_tensors():
    diff(whole(), split("pipeline", "abc", "de").scale("grad/d", 3)).fails("wrong_scale", pipeline_stage=1)
    diff(whole(), split("pipeline", "abc", "de").scale("grad/a|grad/d", 3)).fails("wrong_scale", pipeline_stage=None)


def test_each_stage_declares_its_own_precision():
    def run():
        stages = split("pipeline", "abc", "de", precision={"compute": "fp32", "reduce": "fp32"})
        return stages.set(ranks=[1], precision={"compute": "fp32", "reduce": "bf16"}).set(collectives=[])

    diff(whole(), run().edit("grad/d", dtype="bf16")).passes()
    diff(whole(), run().edit("grad/a", dtype="bf16")).fails("cast_mismatch", tensors="grad/a")


def test_a_stage_that_never_clips_is_held_to_the_clip_of_the_others():
    norm = np.sqrt(sum((values**2).sum() for values in WEIGHTS.values()))

    def run(*clipping):
        stages = split("pipeline", "abc", "de").set(ranks=clipping, max_norm=1)
        for file in stages.files:
            for entry in [entry for entry in file.entries if entry.key.startswith("grad/")]:
                file.add(
                    f"clipped/{entry.name}", entry.values / (norm if file.header["rank"] in clipping else 1), "fp32"
                )
        return stages

    diff(whole(), run(0, 1)).passes()
    diff(whole(), run(1)).fails("wrong_clip_norm", "never clipped", pipeline_stage=0)


def test_stages_with_the_same_names_get_no_verdict():
    diff(whole(), split("pipeline", "abcde", "abcde")).undecided("have the names of another stage's")


def test_a_data_axis_that_acts_as_a_pipeline_gets_no_verdict():
    trace = {"collectives": [call("send", ["x"], reduce=None, phase="forward")]}
    diff(whole(), split("data", "abc", "de", **trace)).undecided("--role x=pipeline")
    diff(whole(), split("data", "abcde", "abcde", **trace)).passes()


def test_a_data_axis_that_acts_as_experts_gets_no_verdict():
    trace = {"collectives": [call("all_to_all", ["x"], reduce=None, phase="forward")]}
    diff(whole(), split("data", "abcde", "abcde", **trace).scale("param/e", -1, ranks=[1])).undecided(
        "as experts would"
    )
    diff(whole(), split("data", "abcde", "abcde").scale("param/e", -1, ranks=[1])).fails("initial_state")


def in_two_blocks(run: Capture, pattern: str) -> Capture:
    """Stores these whole tensors as a fused weight's sections are stored."""
    for entry in run.entries(pattern):
        shape, half = list(entry.values.shape), len(entry.values) // 2
        entry.file.add(entry.key, entry.values[half:], entry.dtype, shape=shape, offset=[half, 0])
        entry.values, entry.fields = entry.values[:half], {"shape": shape}
    return run


def test_a_replica_in_several_blocks_is_no_placed_expert() -> None:
    trace = [call("all_to_all", ["x"], reduce=None, phase="forward")]
    run = split("expert", "abcde", "abcde", collectives=trace).scale("param/e", -1, ranks=[1])
    diff(whole(), in_two_blocks(run, "param/a")).undecided("as experts would")


def test_a_wrong_move_is_blamed_on_shards_and_not_on_a_replica_s_blocks() -> None:
    optimizers = [{"name": "Adam", "parameters": ["*"], "settings": {"lr": 1e-3}}]

    def run(layout: str) -> Capture:
        return simulate(layout).set(optimizers=optimizers).perturb("updated/head.weight", 1e-2 if layout else 0)

    diff(run(""), run("fsdp=2")).fails("wrong_update", "shard by shard", axis="fsdp")
    diff(run(""), in_two_blocks(run("ddp=2"), "param/head.weight")).fails("wrong_update", axis=None)


def test_an_idle_expert_may_have_no_gradient():
    diff(whole().scale("grad/e", 0), split("expert", "abcd", "abce").drop("grad/e")).passes()
    diff(whole(), split("expert", "abcd", "abce").drop("grad/e")).fails("missing_gradient")


@pytest.mark.parametrize(("precision", "tie", "no_tie"), [("bf16", 0.1, 1), ("fp32", 1e-5, 1e-2)])
def test_a_flip_must_lie_within_rounding_of_a_tie(precision, tie, no_tie):
    def judge(gap):
        flips = [{"module": "block.router", "tokens": 288, "flips": 3, "gap": gap, "own": 2, "taken": 5}]
        return diff(simulate("", precision).set(routing=flips), simulate("tp=2", precision))

    assert any("within rounding of a tie" in note for note in judge(tie).passes().notes)
    judge(no_tie).fails("routing_mismatch", "3 of its 288 tokens", module="block.router", experts=[5, 2])


def test_counters_pass_if_the_ranks_add_up_to_the_reference():
    def counting(layout, *counts):
        run = simulate(layout, steps=2)
        for file in run.select(step=1):
            file.add("buffer/seen", counts[file.header["rank"]], "fp32")
        return run

    notes = diff(counting("", [5, 7, 0]), counting("ddp=2", [1, 6, 0], [4, 1, 0])).passes().notes
    assert any("buffer/seen counts each rank's own tokens" in note for note in notes)
    assert diff(counting("", [5, 7, 0]), counting("ddp=2", [1, 6, 0], [4, 2, 0])).code == 1


def test_an_trace_began_late_has_no_unpaired_send():
    def run(**header):
        return simulate("tp=2").set(collectives=[], **header).set(ranks=[0], collectives=[{"op": "send", "peer": 1}])

    diff(simulate(), run(open_ledger=True)).passes()
    diff(simulate(), run()).fails("collective_mismatch")
