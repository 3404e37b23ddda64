// The judge in memory, where the sanitizers can watch it. The rules have their tests in test_causes.py.

#include "harness/diagnose/judge.h"

#include <catch2/catch_test_macros.hpp>

#include "harness/diagnose/causes.h"
#include "harness/diagnose/stage.h"
#include "tests/diagnose/spoiled.h"

using namespace gradparity;
using namespace tests;
using capture::Capture;

TEST_CASE("a capture in memory is judged as one on disk is") {
  const Capture reference = single();
  const auto judgement = diagnose::judge(reference, spoiled("grad", 1, 0), {.repeat = &reference});
  CHECK(judgement.verdict == diagnose::Verdict::pass);
  CHECK(judgement.checked.size() == diagnose::kComparedStages.size());

  const std::vector<std::tuple<std::string, double, int, std::string>> faults{
      {"buffer", 2, 2, "initial_state"},
      {"input", 2, 2, "data_mismatch"},
      {"activation", 2, 0, "forward_divergence"},
      {"activation_grad", -3, 0, "backward_divergence"},  // a positive factor may be divided out later
      {"grad", 0, 0, "missing_gradient"},
      {"grad", 2, 0, "wrong_scale"},
      {"grad", NAN, 3, "non_finite"},
      {"loss", 2, 0, "unexplained"},
      {"grad_norm", 2, 2, "wrong_clip_norm"},
      {"updated", 1.1, 0, "wrong_update"}};
  for (const auto& [kind, factor, first, cause] : faults) {
    CAPTURE(kind, factor);
    CHECK(diagnose::judge(reference, spoiled(kind, factor, first)).findings.at(0).cause.name() == cause);
  }
}

TEST_CASE("the reference is optional") {
  CHECK(diagnose::judge(spoiled("grad", 1, 0)).findings.empty());
  CHECK(diagnose::judge(spoiled("grad", 2, 3)).findings.at(0).axis == "tp");
}

TEST_CASE("a capture with no step gets no verdict") {
  const Capture none = Capture::of({});
  CHECK(diagnose::judge(none).verdict == diagnose::Verdict::inconclusive);
  CHECK(diagnose::judge(single(), none).verdict == diagnose::Verdict::inconclusive);
  CHECK(diagnose::judge(none, single()).verdict == diagnose::Verdict::inconclusive);
}

TEST_CASE("every cause has its name and its explanation") {
  const Strings& names = names_of(diagnose::Cause{});
  REQUIRE(diagnose::explanations().size() == names.size());
  for (const std::string& name : names) CHECK(explanation_of(diagnose::cause_named(name)).cause.name() == name);
  CHECK(diagnose::Named(diagnose::Cause::unexplained).name() == "unexplained");
  CHECK(diagnose::Named(diagnose::Stage::scale).name() == "scale");
  CHECK(diagnose::Named(diagnose::Reason::fault_had_no_effect).name() == "fault_had_no_effect");
}
