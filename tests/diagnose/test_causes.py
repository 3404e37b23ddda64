"""Each rule: when it speaks, and when it stays silent. Every case is judged with and without a truth."""

import numpy as np
import pytest
from diagnose.synthetic import SHAPES, batch, call, diff, rounded, simulate

UP, NORM = "grad/block.up.weight", "grad/block.norm.weight"


class Bench:
    def __init__(self, precision, measured):
        self.precision, self.measured = precision, measured

    def run(self, layout="", **options):
        self.options = {k: v for k, v in options.items() if k in ("steps", "shapes", "sgd")}
        return simulate(layout, self.precision, **options)

    def judge(self, candidate, prepare=lambda capture: capture):
        """`prepare` edits the reference and the truth."""
        truth = prepare(simulate("", "fp64", **self.options)) if self.measured else None
        return diff(prepare(simulate("", self.precision, **self.options)), candidate, truth=truth)


@pytest.fixture(params=[("fp32", False), ("bf16", False), ("bf16", True)], ids=["fp32", "bf16", "bf16-truth"])
def bench(request):
    return Bench(*request.param)


def unsynced(run):
    return lambda e: e.cut(run.local[e.file.header["step"], e.file.data_rank, e.name])


@pytest.mark.parametrize("layout", ["", "ddp=3", "fsdp=8", "flat=6", "tp=3", "ddp=2,fsdp=3", "flat=2,tp=4"])
def test_a_correct_run_passes(bench, layout):
    result = bench.judge(bench.run(layout, steps=3, seed=1, accumulation=3 if layout == "fsdp=8" else 2))
    assert result.passes(unchecked="").bounds == ("measured" if bench.measured else "dtype")


def test_structure(bench):
    run = bench.run("fsdp=2")
    for entry in run.entries("param/embed.weight"):
        entry.file.add("param/untied.weight", entry.values, "fp32", **entry.fields)
    bench.judge(run).fails("structure", "is a copy of embed.weight", tensors="param/untied.weight")
    bench.judge(bench.run("fsdp=2").drop("*/head.weight")).fails("structure", tensors="param/head.weight")
    padded = simulate("fsdp=2", bench.precision, shapes=SHAPES | {"head.weight": (32, 24)})
    bench.judge(padded).fails("structure", "[32, 24]", tensors="param/head.weight")


def test_a_frozen_weight_may_have_zeros_but_no_gradient(bench):
    def freeze(capture):
        return capture.keep("param/*|grad/*").drop(UP)

    bench.judge(bench.run("ddp=2"), freeze).fails("structure", "frozen", tensors=UP)
    bench.judge(bench.run("ddp=2").keep("param/*|grad/*").scale(UP, 0), freeze).passes()


def test_initial_state(bench):
    run = bench.run("ddp=2,fsdp=2").perturb("param/head.weight", 1e-4, ranks=[2, 3])
    bench.judge(run).fails("initial_state", axis="ddp", step=0, tensors="param/head.weight")
    bench.judge(bench.run("ddp=2").scale("buffer/*", 1.1)).fails("initial_state", axis=None, tensors="buffer/*")


def test_weights_that_change_between_steps_are_no_initial_state(bench):
    run = bench.run("fsdp=2", steps=2).perturb("param/head.weight", 0.1, step=1)
    bench.judge(run).fails("unexplained", step=1, stage="state")


def test_data_mismatch(bench):
    tokens, _ = batch(0)
    same = bench.run("ddp=4").edit("input/*", lambda e: tokens[:6])
    bench.judge(same).fails("data_mismatch", "18 missing, 18 seen again", axis="ddp")
    bench.judge(bench.run("tp=2").poke("input/*", 1234, ranks=[1])).fails("data_mismatch", axis="tp")
    bench.judge(bench.run("ddp=2").edit("input/*", lambda e: e.values[1:])).fails("data_mismatch", "2 missing")
    bench.judge(bench.run("ddp=4", strided=True)).passes(unchecked="")


def test_token_counts_speak_only_where_rows_cannot_and_gradients_differ(bench):
    def miscounted():
        return bench.run("ddp=2").keep("input/*|tokens|grad/*").scale("tokens", 2)

    assert "terms together" in " ".join(bench.judge(miscounted()).passes().notes)
    bench.judge(miscounted().scale("grad/*", 0.5)).fails("wrong_scale", factor=0.5)
    bench.judge(miscounted().drop("input/*").perturb("grad/*", 1)).fails("data_mismatch", tensors="tokens")


def test_forward_divergence(bench):
    run = bench.run("fsdp=3", strided=True).perturb("activation/block|activation/head|*grad/*", 0.5)
    result = bench.judge(run).fails("forward_divergence", module="block", tensors="activation/block")
    assert len(result.findings) == 1 and result.findings[0]["consequences"] >= 11


def test_backward_divergence(bench):
    run = bench.run("fsdp=2").perturb("activation_grad/block.up|activation_grad/embed|grad/embed*", 0.5)
    bench.judge(run).fails("backward_divergence", tensors="activation_grad/block.up")
    bench.judge(bench.run("ddp=2").scale("activation_grad/embed", 2)).fails("backward_divergence", module="embed")


def test_module_gradients_that_all_lack_their_scale_are_compared_at_that_factor(bench):
    result = bench.judge(bench.run("ddp=4").scale("activation_grad/*", 4)).passes(unchecked="")
    assert "the backward pass was compared at" in " ".join(result.notes)


@pytest.mark.parametrize(("layout", "accumulation", "part"), [("fsdp=3", 1, "rank"), ("", 4, "microbatch")])
def test_loss_weighting(bench, layout, accumulation, part):
    run = bench.run(layout, accumulation=accumulation, mean_of_means=True)
    bench.judge(run).fails("loss_weighting", f"every {part}")


def test_recorded_weights_show_a_loss_weighting_that_is_lost_in_rounding():
    def run(layout, weights):
        return simulate(layout, "bf16", accumulation=2).set(term_weights=weights)

    plain, equal, unequal = simulate("", "bf16"), [0.01, 0.01], [0.01, 0.01001]
    diff(plain, run("tp=2", equal)).passes()
    diff(plain, run("tp=2", unequal)).fails("loss_weighting", "microbatch 1 counts 1.001 times")
    diff(plain, run("ddp=2", equal).set(ranks=[1], term_weights=[0.02, 0.02])).fails("loss_weighting", "of rank 1")
    diff(run("", unequal), run("tp=2", unequal)).passes()


def test_logging_local_means_is_no_loss_weighting(bench):
    bench.judge(bench.run("ddp=4", local_means=True)).passes()
    bench.judge(bench.run("ddp=4", local_means=True, strided=True)).passes()
    bench.judge(bench.run("ddp=4", local_means=True).perturb(UP, 0.8)).fails("unexplained", tensors=UP)


def test_a_backward_pass_that_starts_right_is_no_loss_weighting(bench):
    run = bench.run("ddp=4", local_means=True).perturb("activation_grad/block.up|activation_grad/embed|grad/*", 0.2)
    bench.judge(run).fails("backward_divergence", tensors="activation_grad/block.up")


def test_missing_gradient(bench):
    bench.judge(bench.run("fsdp=2").drop(UP)).fails("missing_gradient", "absent", tensors=UP)
    bench.judge(bench.run("fsdp=2").scale(UP, 0)).fails("missing_gradient", "all zero", tensors=UP)
    bench.judge(bench.run("fsdp=3").scale(UP, 0, ranks=[1])).fails("missing_gradient", rank=1)
    bench.judge(bench.run("ddp=3").drop(UP, ranks=[2])).fails("missing_gradient", rank=2)
    absent = bench.run("fsdp=2").keep("grad/*").edit(UP, lambda e: None, fields={"absent": True}, ranks=[0])
    bench.judge(absent).fails("missing_gradient", rank=0)
    bench.judge(bench.run("fsdp=2").keep("param/*")).fails("missing_gradient", "6 gradients are absent")


def test_gradients_may_be_sharded_where_weights_are_whole(bench):
    def zero2():
        run = bench.run("flat=4", shapes=SHAPES | {"gate": (2,)}).keep("param/*|grad/*").drop("grad/gate", ranks=[2, 3])
        for entry in run.entries("param/*"):
            entry.values, entry.fields = run.whole[0, entry.key], {}
        return run

    bench.judge(zero2()).passes()
    bench.judge(zero2().drop(UP, ranks=[1])).fails("missing_gradient", tensors=UP)


def test_missing_sync(bench):
    run = bench.run("ddp=3")
    bench.judge(run.edit("grad/*", unsynced(run))).fails("missing_sync", "never averaged", axis="ddp")
    run = bench.run("fsdp=2,tp=3")
    run.edit(NORM, lambda e: e.values * (0.2, 0.3, 0.5)[e.file.index("tp")])
    bench.judge(run).fails("missing_sync", "never summed", axis="tp", tensors=NORM)
    run = bench.run("tp=2").edit("activation/block", lambda e: e.values / 2 + (-1) ** e.file.index("tp"))
    bench.judge(run).fails("missing_sync", axis="tp", module="block")


def test_two_axes_that_lack_a_sync_are_two_findings(bench):
    run = bench.run("ddp=2,tp=2")
    run.edit("grad/embed*|grad/head*", unsynced(run)).edit(NORM, lambda e: e.values * (0.2, 0.8)[e.file.index("tp")])
    findings = bench.judge(run).findings
    assert [(f["cause"], f["axis"]) for f in findings] == [("missing_sync", "ddp"), ("missing_sync", "tp")]


def test_replicas_that_no_sum_repairs_are_no_missing_sync(bench):
    bench.judge(bench.run("ddp=2").perturb(UP, 0.8, ranks=[1])).fails("unexplained", axis="ddp", tensors=UP)


def test_axis_names_mean_nothing(bench):
    run = bench.run("ddp=2,tp=2")
    run.edit("grad/*", unsynced(run))
    swap = {"ddp": "tp", "tp": "ddp"}
    for file in run.files:
        for axis in file.header["mesh"]:
            axis["name"] = swap[axis["name"]]
        for entry in file.entries:
            entry.fields["partial"] = {swap[axis]: how for axis, how in entry.fields.get("partial", {}).items()}
    bench.judge(run).fails("missing_sync", "never averaged", axis="tp")


@pytest.mark.parametrize(("layout", "axis"), [("fsdp=3", "fsdp"), ("flat=4", "flat"), ("ddp=2,tp=2", "tp")])
@pytest.mark.parametrize("divided", [True, False])
def test_shards_reduced_again(bench, layout, axis, divided):
    run = bench.run(layout)
    shards = {entry.file.index(axis): entry.values for entry in run.entries(UP)}
    run.edit(UP, lambda e: sum(shards.values()) / (len(shards) if divided else 1))
    bench.judge(run).fails("double_reduction", "mean" if divided else "sum", axis=axis, tensors=UP)


def test_short_shards_reduced_again():
    run = simulate("fsdp=8")
    total = sum(entry.values for entry in run.entries(NORM))
    diff(simulate(), run.edit(NORM, lambda e: total)).fails("double_reduction", axis="fsdp", tensors=NORM)


def test_shards_that_are_copies_of_one_are_no_double_reduction(bench):
    run = bench.run("fsdp=3")
    bench.judge(run.edit(UP, lambda e: run.entries(UP)[0].values)).fails("unexplained", tensors=UP)


def test_a_trace_shows_a_second_reduction(bench):
    def judge(*calls, layout="ddp=2", factor=1, accumulation=1):
        run = bench.run(layout, accumulation=accumulation).set(collectives=calls)
        return bench.judge(run.scale(UP, factor))

    once, again, unlabelled = call(keys=[UP]), call(keys=[UP], microbatch=1), call(keys=[UP], microbatch=None)
    judge(once, once).fails("double_reduction", axis="ddp", tensors=UP)
    judge(once, unlabelled, factor=2).fails("double_reduction", axis="ddp", tensors=UP)
    judge(once, again, unlabelled, accumulation=2).fails("double_reduction", axis="ddp", tensors=UP)
    judge(once, again).passes()
    judge(call(), call()).passes()
    judge(unlabelled, unlabelled).passes()
    judge(call("reduce_scatter", ["fsdp"], keys=[UP]), once, layout="ddp=2,fsdp=2").passes()
    judge(unlabelled, unlabelled, accumulation=2, factor=2).fails("wrong_scale", factor=2)


def test_wrong_scale(bench):
    bench.judge(bench.run("ddp=2,tp=3").scale("*grad/*", 3)).fails("wrong_scale", "axis tp", factor=3)
    run = bench.run("ddp=2", accumulation=4).scale("*grad/*|loss", 0.25)
    result = bench.judge(run).fails("wrong_scale", "microbatches", factor=0.25, tensors="grad/*|loss")
    assert len(result.findings) == 1
    bench.judge(bench.run("tp=4").scale(NORM, 4)).fails("wrong_scale", factor=4, tensors=NORM)
    bench.judge(bench.run("fsdp=3").scale("grad/*", 3, ranks=[1])).fails("wrong_scale", factor=3, rank=1)
    bench.judge(bench.run("fsdp=2").scale("grad/*", -1)).fails("wrong_scale", factor=pytest.approx(-1, rel=0.01))


def test_two_factors_are_two_findings(bench):
    result = bench.judge(bench.run("ddp=2,tp=4").scale("grad/*", 2).scale("grad/block.[nu]*", 4))
    assert [(f["cause"], f["factor"]) for f in result.findings] == [("wrong_scale", 2), ("wrong_scale", 8)]


def test_a_single_number_shows_only_a_factor_of_the_mesh():
    shapes = SHAPES | {"temperature": ()}
    for factor, cause in ((3, "wrong_scale"), (1.7, "unexplained")):
        run = simulate("tp=3", shapes=shapes).scale("grad/temperature", factor)
        diff(simulate(shapes=shapes), run).fails(cause, tensors="grad/temperature")


@pytest.mark.parametrize("kept", ["*", "grad/*", "grad/*|grad_norm"])
@pytest.mark.parametrize("left", ["grad", "clipped"])
def test_stale_gradient(kept, left):
    run = simulate("fsdp=3", steps=3)
    run.edit("grad/*", lambda e: e.values + e.cut(run.whole[1, f"{left}/{e.name}"]), step=2)
    diff(simulate(steps=3), run.keep(kept)).fails("stale_gradient", step=2)


def test_the_previous_gradient_alone_is_not_this_one_plus_it(bench):
    run = bench.run("ddp=2", steps=2)
    bench.judge(run.edit("grad/*", lambda e: run.whole[0, e.key], step=1)).fails("unexplained", step=1)


def squares(run, ranks):
    return sum((entry.values**2).sum() for entry in run.entries("grad/*", ranks=ranks))


def test_wrong_clip_norm(bench):
    run = bench.run("fsdp=3")
    run.edit("grad_norm", lambda e: np.sqrt(squares(run, [e.file.header["rank"]])))
    bench.judge(run).fails("wrong_clip_norm", "local shard", axis="fsdp")
    run = bench.run("tp=4")
    run.edit("grad_norm", lambda e: np.sqrt(squares(run, None)))
    bench.judge(run).fails("wrong_clip_norm", "4 times", axis="tp")
    run = bench.run("fsdp=2")
    run.edit("clipped/*", lambda e: e.cut(run.whole[0, f"grad/{e.name}"]))
    bench.judge(run).fails("wrong_clip_norm", "never clipped")
    bench.judge(bench.run("ddp=2").scale("clipped/*", 1.001)).fails("wrong_clip_norm", "coefficient")
    bench.judge(bench.run("ddp=2").drop("grad_norm").scale("clipped/*", 1.001)).fails("wrong_clip_norm")
    bench.judge(bench.run("ddp=2").perturb("clipped/head*", 0.01)).fails("unexplained", stage="clipping")


def test_a_norm_that_the_reference_breaks_too_is_compared_with_it(bench):
    def partly_recorded(capture):
        return capture.keep("grad/*|grad_norm").drop(UP)

    bench.judge(partly_recorded(bench.run("fsdp=2")), partly_recorded).passes()
    bench.judge(partly_recorded(bench.run("fsdp=2")).scale("grad_norm", 2), partly_recorded).fails("wrong_clip_norm")


def narrowed(dtype):
    return lambda entry: rounded(entry.values, dtype)


def test_cast_mismatch(bench):
    def judge(pattern, change=None, dtype=None):
        return bench.judge(bench.run("fsdp=3").edit(pattern, change, dtype))

    judge("buffer/*", dtype="bf16").fails("cast_mismatch", "kept in bf16", tensors="buffer/*")
    judge("buffer/*", narrowed("bf16")).fails("cast_mismatch", "bf16's bits", tensors="buffer/*")
    judge("grad/*", dtype="bf16").fails("cast_mismatch", "kept in bf16", tensors="grad/*")
    judge("grad/*", narrowed("bf16")).fails("cast_mismatch", "bf16's bits", tensors="grad/*")
    judge("grad/*", lambda e: rounded(e.values * 3, "bf16") / 3).fails("cast_mismatch", tensors="grad/*")
    judge("grad/*", narrowed("fp16")).fails("cast_mismatch", tensors="grad/*")
    judge("updated/*", narrowed("bf16")).fails("cast_mismatch", tensors="updated/*")


def test_fp16_in_place_of_bf16_is_a_cast_unless_the_run_computes_in_it():
    def run(precision, dtype):
        """Both types hold these values."""
        return simulate("", precision).edit("activation/*", lambda entry: rounded(entry.values, "bf16").round(), dtype)

    diff(run("bf16", "bf16"), run("bf16", "fp16")).fails("cast_mismatch", "kept in fp16")
    faint = [
        simulate("", name).edit("activation/*", lambda entry: entry.values / 1024, name) for name in ("bf16", "fp16")
    ]
    diff(*faint).passes()


@pytest.mark.parametrize("keys", [[UP], []])
def test_a_trace_shows_a_narrow_reduction(bench, keys):
    run = bench.run("ddp=2", accumulation=2).set(collectives=[call(dtype="bf16", keys=keys)])
    bench.judge(run).fails("cast_mismatch", "reduced in bf16", axis="ddp")
    bench.judge(run.set(precision={"compute": bench.precision, "reduce": "bf16"})).passes()


def test_a_trace_shows_weights_gathered_narrow():
    trace = [call("all_gather", ["fsdp"], reduce=None, dtype="bf16", phase="forward")]
    run = simulate("fsdp=2").set(collectives=trace).perturb("activation/*|*grad/*", 0.01)
    diff(simulate(), run).fails("cast_mismatch", "sent in bf16", axis="fsdp")
    run = simulate("fsdp=2").set(collectives=trace).perturb("activation/block", 0.9)
    diff(simulate(), run).fails("forward_divergence")


def test_fp16_underflow(bench):
    def faint(capture):
        return capture.keep("grad/*").scale("grad/*", 2**-16)

    run = faint(bench.run("ddp=2"))
    bench.judge(run, faint).passes()
    bench.judge(run.edit("grad/*", narrowed("fp16")), faint).fails("cast_mismatch", "underflowed")


@pytest.mark.parametrize("size", range(-13, -5))
def test_sums_that_cancel_are_no_underflow(size):
    def run(layout):
        shapes = {f"layer{i}": (32, 32) for i in range(16)}
        return simulate(layout, "bf16", shapes=shapes).keep("grad/*").scale("grad/*", 2.0**size)

    diff(run(""), run("ddp=2")).passes()


def test_what_is_no_cast(bench):
    def sparse(capture):
        return capture.keep("grad/*").edit("grad/*", lambda e: e.values * (np.arange(e.values.shape[-1]) == 0))

    bench.judge(sparse(bench.run("ddp=2")), sparse).passes()
    bench.judge(bench.run("tp=2")).passes()
    bench.judge(bench.run("ddp=2"), lambda capture: capture.edit("activation*", dtype="fp64")).passes()


def test_a_wider_reference_is_no_cast():
    reference = simulate(precision="fp64").edit("buffer/*", dtype="fp64")
    assert "coarser" in " ".join(diff(reference, simulate("fsdp=2")).passes().notes)


def test_an_override_declares_a_narrow_module():
    def judge(overrides):
        run = simulate("ddp=2").edit("activation/block.up", dtype="bf16")
        return diff(simulate(), run.set(precision={"compute": "fp32", "overrides": overrides}))

    judge({"block": "bf16"}).passes()
    judge([{"module": "*.up", "compute": "bf16"}]).passes()
    judge({"head": {"compute": "bf16"}}).fails("cast_mismatch", module="block.up")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "key",
    ["param/head.weight", "activation/block", "loss", UP, "grad_norm", "clipped/head.weight", "updated/head.weight"],
)
def test_non_finite(key, value):
    diff(simulate(), simulate("ddp=2,fsdp=2").poke(key, value, ranks=[3])).fails("non_finite", rank=3, tensors=key)


def test_an_infinity_in_both_runs_is_a_mask_only_in_the_forward_pass():
    def judge(key):
        return diff(*(simulate(layout).keep("activation/*|grad/*").poke(key, -np.inf) for layout in ("", "tp=1")))

    judge("activation/block").passes()
    judge(UP).fails("non_finite", "the reference is not finite there either")


def test_not_updated(bench):
    def still(pattern, **where):
        run = bench.run("fsdp=3")
        return bench.judge(run.edit(pattern, lambda e: e.cut(run.whole[0, f"param/{e.name}"]), **where))

    still("updated/head*").fails("not_updated", tensors="updated/head.weight")
    still("updated/*", ranks=[2]).fails("not_updated", rank=2)


def test_ones_that_stay_are_no_cast(bench):
    def from_ones(capture):
        before = capture.whole[0, "param/block.norm.weight"]
        return capture.edit("param/*norm*|updated/*norm*", lambda e: e.values - e.cut(before) + 1)

    run = from_ones(bench.run("ddp=2")).edit("updated/*norm*", lambda e: np.ones(24))
    bench.judge(run, from_ones).fails("not_updated", tensors="updated/block.norm.weight")


@pytest.mark.parametrize("sgd", [True, False])
@pytest.mark.parametrize("kept", ["*", "param/*|grad/*"])
def test_wrong_update(bench, sgd, kept):
    run = bench.run("fsdp=2", steps=2, sgd=sgd)

    def twice_as_far(entry):
        return 2 * entry.values - entry.cut(run.whole[0, f"param/{entry.name}"])

    run.edit("updated/head*", twice_as_far, step=0).edit("param/head*", twice_as_far, step=1)
    bench.judge(run.keep(kept)).fails("wrong_update", step=0, tensors="updated/head.weight")


@pytest.mark.parametrize("odd", [[], [call("broadcast", reduce=None)], [call(elements=8)], [call(dtype="fp64")]])
def test_collective_mismatch(odd):
    run = simulate("ddp=3").keep("input/*|param/*").set(aborted="timed out", collectives=[call()])
    diff(simulate(), run.set(ranks=[1], collectives=odd)).fails("collective_mismatch", axis="ddp", rank=1)


def test_like_calls_in_another_order_are_a_mismatch():
    def judge(usual, odd):
        run = simulate("ddp=3").set(collectives=usual)
        return diff(simulate(), run.set(ranks=[2], collectives=odd))

    first, second = call(keys=["grad/embed.weight"]), call(keys=["grad/head.weight"])
    judge([first, second], [second, first]).fails("collective_mismatch", rank=2)
    judge([first], [second]).passes()
    judge([call("all_gather", elements=8)], [call("all_gather", elements=5)]).passes()
    judge([call("send")], [call("recv")]).passes()


def test_unexplained(bench):
    result = bench.judge(bench.run("fsdp=2").perturb(UP, 0.6)).fails("unexplained", tensors=UP)
    assert result.findings[0]["evidence"]["error"] == pytest.approx(0.6, rel=0.02)
    bench.judge(bench.run("fsdp=2").scale("loss", 1.1)).fails("unexplained", tensors="loss")
