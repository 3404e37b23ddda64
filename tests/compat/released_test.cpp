// A program written against the judge's headers as first released. It uses everything that compat/ forwards.

#include <catch2/catch_test_macros.hpp>

#include "harness/compare/bounds.h"
#include "harness/diagnose/judge.h"
#include "harness/diagnose/root_cause.h"
#include "harness/diagnose/rules.h"
#include "harness/diagnose/summary.h"
#include "harness/diagnose/updates.h"
#include "harness/diagnose/weights.h"
#include "harness/diagnose/wording.h"
#include "harness/report/sweep.h"
#include "tests/diagnose/spoiled.h"

using namespace gradparity;
using namespace diagnose;
using tests::spoiled;

namespace {

struct Gathered {
  Gathered(const std::string& kind, double factor, int first = 0)
      : evidence(gather_evidence({tests::single().step(1), spoiled(kind, factor, first).step(1)}, {}, history, none)) {}

  History history;
  Overrides none;
  std::unique_ptr<Evidence> evidence;
};

}  // namespace

TEST_CASE("the released steps of a judgement reach the judge's own") {
  for (const char* kind :
       {"buffer", "input", "activation", "activation_grad", "grad", "loss", "grad_norm", "updated"}) {
    CAPTURE(kind);
    const double factor = std::string_view(kind) == "activation_grad" ? -3 : 3;  // 3 may be divided out later
    Gathered step(kind, factor);
    Judgement judgement{.findings = find_causes(*step.evidence)};
    Summary summary(judgement);
    summary.add(*step.evidence);
    summary.finish();
    const Judgement whole = judge(tests::single(), spoiled(kind, factor, 0));
    CHECK(judgement.findings.at(0).message == whole.findings.at(0).message);
    CHECK(judgement.tensors.size() == whole.tensors.size());
    CHECK(judgement.checked == whole.checked);
    remember(*step.evidence, step.history);
    CHECK(step.history.steps == 1);
    CHECK(step.history.gradient_noise.size() == step.evidence->gradients.size());
  }
}

TEST_CASE("evidence that a program changes is judged as changed") {
  Gathered step("activation_grad", -3);
  CHECK(find_causes(*step.evidence).at(0).cause == "backward_divergence");
  step.evidence->backward.clear();
  CHECK(find_causes(*step.evidence).empty());
}

TEST_CASE("each released rule speaks to its own fault, and is silent on a correct run") {
  using Rule = rules::Answer (*)(const Evidence&, const Suspects&);
  struct Case {
    Rule rule;
    const char* kind;
    double factor;
    Comparisons Evidence::* stage;
    const char* cause;
  };
  const Gathered correct("grad", 1);
  for (const Case& one :
       {Case{rules::initial_state, "buffer", 2, &Evidence::state, "initial_state"},
        Case{rules::forward_divergence, "activation", 2, &Evidence::forward, "forward_divergence"},
        Case{rules::backward_divergence, "activation_grad", -3, &Evidence::backward, "backward_divergence"},
        Case{rules::missing_gradient, "grad", 0, &Evidence::gradients, "missing_gradient"},
        Case{rules::wrong_scale, "grad", 2, &Evidence::gradients, "wrong_scale"},
        Case{rules::non_finite, "grad", NAN, &Evidence::gradients, "non_finite"},
        Case{rules::unexplained, "grad", 2, &Evidence::gradients, "unexplained"},
        Case{rules::wrong_update, "updated", 1.1, &Evidence::updates, "wrong_update"}}) {
    const Gathered faulty(one.kind, one.factor);
    CHECK(one.rule(*faulty.evidence, failing((*faulty.evidence).*one.stage)).value().cause == one.cause);
    CHECK_FALSE(one.rule(*correct.evidence, {}));
  }
  const Evidence& right = *correct.evidence;
  for (Rule rule : {rules::loss_weighting, rules::missing_sync, rules::double_reduction, rules::stale_gradient,
                    rules::not_updated}) {
    CHECK_FALSE(rule(right, {}));
  }
  CHECK_FALSE((rules::structure(right) || rules::data_mismatch(right) || rules::cast_mismatch(right, right.gradients)));
  CHECK_FALSE(
      (rules::collective_mismatch(right.candidate()) || rules::reduced_twice_in_ledger(right.candidate(), false)));
  CHECK(rules::data_mismatch(*Gathered("input", 2, 2).evidence));

  const auto wrong_norm = spoiled("grad_norm", 2, 0).step(1);
  const ClipAudit audit = audit_clipping(*wrong_norm, clips_or_none(*wrong_norm), {}, {});
  CHECK_FALSE(audit.norms_ok());
  CHECK(complete(rules::wrong_clip_norm(*wrong_norm, audit).value(), *wrong_norm, "clipping").stage == "clipping");
  const auto nan = spoiled("grad", NAN, 3).step(1);
  const std::string key = nan->keys("grad")[0];
  CHECK(rules::non_finite_in(key, TensorView(*nan, key), nullptr).value().rank == 3);
}

TEST_CASE("a comparison can be made by hand") {
  const auto reference = tests::single().step(1), candidate = spoiled("grad", 2, 0).step(1);
  Comparisons stage;
  for (const std::string& key : reference->keys("grad")) stage.push_back(pair_up(*reference, *candidate, key).value());
  measure_all(stage);
  CHECK(bound_by_noise(stage, {.rounding = compare::rounding_of(*candidate)}, {}).tensors == stage.size());
  CHECK(keys_of(failing(stage)) == reference->keys("grad"));

  Comparison tensor = *find(stage, worst_of(failing(stage)).key);
  CHECK(std::abs(tensor.error() - 1) < 0.1);
  CHECK(against_bound(tensor) == against_bound(tensor.error(), tensor.bound()));
  CHECK(tensor.explained_by(whole_field(reference.get(), tensor.key, tensor.view.shape()).value() * 2, 2));
  CHECK(errors_by_rank(tensor.view, tensor.baseline(), candidate->ranks()).size() == 4);
  CHECK((spread_of(tensor.view) == 0 && spread_along(tensor.view, "tp") == 0));
  CHECK(disagreeing_axes(tensor.view, *candidate, 0).empty());
  tensor.allow(2 * tensor.distance, 0, {});
  CHECK(tensor.ok);
}

TEST_CASE("the parts of the evidence can be gathered alone") {
  Gathered step("updated", 1.1);
  Evidence& evidence = *step.evidence;
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  CHECK(keys_of(failing(compare_updates(evidence, {}))) == keys_of(failing(evidence.updates)));
  const std::size_t tensors = std::exchange(evidence.state, {}).size();
  compare_state(evidence);
  CHECK((tensors > 0 && evidence.state.size() == tensors && evidence.all().size() > tensors));
  const RowMatch rows = match_rows(reference, candidate, {});
  CHECK(rows.state == RowMatch::State::matched);
  CHECK(view_rows(candidate, rows.keys.at(0), rows).value().shape() == reference.shape(rows.keys[0]));
  const LossEvidence loss = compare_losses({reference, candidate, nullptr, nullptr, evidence.rounding, 0}, {});
  CHECK((loss.loss && !loss.differs() && loss.describe_counts().find("terms") != std::string::npos));
  CHECK(by_rank(candidate, "loss").size() == 4);
}

TEST_CASE("the released formulas and phrases") {
  const compare::Rounding bf16 = compare::coarser({.compute = 0x1p-8}, {.compute = 0x1p-24});
  CHECK(std::abs(compare::dtype_bound(bf16.compute, 0) / 0.125 - 1) < 0.01);
  CHECK(compare::allowance({1000, 1, 0.01}, {bf16}) < compare::allowance({1000, 1}, {bf16}));
  CHECK(compare::scale_bound(bf16, 0.01, std::nullopt) == 1.7 * 0x1p-8);
  CHECK((compare::loss_bound(bf16, std::nullopt) == 0x1p-6 && compare::loss_bound(bf16, 0.1) > 0.4));
  CHECK(compare::norm_bound(DType::fp32, 40'000'000) > 0.003);
  CHECK(compare::compute_dtype(*tests::single().step(1)) == tests::single().step(1)->first().precision.compute);
  CHECK((clip_coefficient(1, 0.5) == 1 && median({3, 1, 2}) == 2 && may_be_masked("input/x")));
  CHECK(with_verb(2, "rank", "is", "are") + " on " + name_axes({"tp"}) == "2 ranks are on axis tp");
  CHECK(subsets_of({"a", "b"}).size() == 3);
  CHECK(known_factors(*spoiled("grad", 1, 0).step(1)).at(0).value == 2);

  const std::vector<report::Run> runs{{"tp=2", "fp32", {.verdict = Verdict::fail}},
                                      {"ddp=2", "fp32", {.verdict = Verdict::pass}}};
  CHECK(report::overall_verdict(runs) == Verdict::fail);
  CHECK(report::sweep_notes(runs) == Strings{"ddp passes; every layout with tp fails"});
}
