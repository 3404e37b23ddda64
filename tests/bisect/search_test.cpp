// The searches, against black boxes whose answers are known.

#include "harness/bisect/search.h"

#include <catch2/catch_test_macros.hpp>
#include <random>

#include "harness/bisect/ingredients.h"
#include "harness/scenario/scenario.h"

using namespace gradparity;
using diagnose::Verdict;
using scenario::Scenario;

namespace {

// "pass", "unknown", or a cause.
report::Report report_of(const std::string& outcome) {
  report::Run run{.judgement = {.verdict = outcome == "pass" ? Verdict::pass : Verdict::inconclusive}};
  if (outcome != "pass" && outcome != "unknown") {
    run.judgement = {.verdict = Verdict::fail,
                     .findings = {{.cause = diagnose::Named<diagnose::Cause>(outcome),
                                   .tensors = {"grad/layers.0.norm.weight"},
                                   .stage = diagnose::Stage::gradients}}};
  }
  return {.runs = {run}};
}

// Bisects twelve ranks and three layers, on an engine whose heads must divide among tp, and the width among the heads.
report::Report search(const std::function<std::string(const Scenario&)>& bug, const bisect::Control& control = {}) {
  const Json written = Json::parse(R"({
    "model": {"family": "toy", "dim": 48, "layers": 3, "heads": 3, "qk_norm": true, "dropout": 0.1},
    "layouts": ["single", "ddp=2,fsdp=2,tp=3,sp"], "precisions": ["bf16"], "expect": {"cause": "x", "step": 1}})");
  const auto run = [&](const Json& json) {
    const Scenario given = scenario::parse_scenario(json);
    const int heads = given.model["heads"];
    if (heads % given.layouts.at(0).tensor_ranks() != 0 || given.model["dim"].get<int>() % heads != 0) {
      throw InputError("sizes that do not divide");
    }
    return report_of(bug(given));
  };
  const auto measure = [](const Json& json) {
    return report::CaseSize{.ranks = bisect::layout_of(json).ranks(), .layers = json["model"]["layers"]};
  };
  return bisect::bisect_scenario({scenario::to_json(scenario::parse_scenario(written)), run, measure}, control);
}

std::string needs_sp(const Scenario& given) {
  return given.layouts[0].sp && given.layouts[0].tp > 1 ? "missing_sync" : "pass";
}

}  // namespace

TEST_CASE("bisect answers the four questions") {
  const report::Report report = search(needs_sp);
  const report::Bisection& found = report.bisection.value();
  CHECK(report.verdict == Verdict::fail);
  CHECK((found.step == 0 && found.stage == "gradients" && found.module == "layers.0.norm"));
  CHECK(found.kind == "logic");
  CHECK(found.needs == Strings{"tp", "sp"});
  for (const char* name : {"ddp", "fsdp", "accumulation", "dropout", "bf16"}) {
    CHECK(std::ranges::count(found.irrelevant, name) == 1);
  }
  CHECK((found.before->ranks == 12 && found.after->ranks == 2 && found.after->layers == 1 && found.complete));
  CHECK(found.smallest["model"]["dim"] == 2);
  CHECK(found.smallest["data"] == Json{{"batch", 1}, {"sequence", 1}, {"ragged", false}});
  CHECK(found.smallest["expect"]["cause"] == "missing_sync");
  CHECK(found.trials.back().change == "the smallest, again");
}

TEST_CASE("an ingredient that another can replace is named with it") {
  const auto found =
      search([](const Scenario& given) {
        const auto& layout = given.layouts[0];
        return (layout.fsdp > 1 || layout.tp > 1) && given.train.max_norm > 0 ? "wrong_clip_norm" : "pass";
      }).bisection.value();
  CHECK(found.needs == Strings{"fsdp or tp", "clipping"});
  CHECK(std::ranges::count(found.irrelevant, "fsdp") == 0);
}

TEST_CASE("a failure that goes in fp64 is one of precision") {
  const auto found = search([](const Scenario& given) {
                       return given.precisions[0].name == "bf16" ? "non_finite" : "pass";
                     }).bisection.value();
  CHECK(found.kind == "precision");
  CHECK(found.needs == Strings{"bf16"});
}

TEST_CASE("sizes stop exactly where the cause changes or the verdict is lost") {
  std::mt19937 random(0);
  for (int round = 0; round < 5; ++round) {
    const Index dim = 1 + random() % 48, sequence = 1 + random() % 32, batch = 1 + random() % 8;
    const auto found = search([&](const Scenario& given) {
                         if (given.data.sequence < sequence) return "unknown";
                         return given.model["dim"] >= dim && given.data.batch >= batch ? "wrong_scale" : "non_finite";
                       }).bisection.value();
    CHECK(found.smallest["model"]["dim"] == dim);
    CHECK(found.smallest["data"]["sequence"] == sequence);
    CHECK(found.smallest["data"]["batch"] == batch);
  }
}

TEST_CASE("a scenario that does not fail has no smallest case") {
  const report::Report passing = search([](const Scenario&) { return "pass"; });
  CHECK((passing.verdict == Verdict::pass && passing.runs.size() == 2 && !passing.bisection));
  CHECK(search([](const Scenario&) { return "unknown"; }).verdict == Verdict::inconclusive);
  CHECK(search(needs_sp, {.budget = 0}).verdict == Verdict::inconclusive);  // only "single" ran
}

TEST_CASE("an interrupt keeps the best case so far") {
  int runs = 0;
  const auto counted_bug = [&](const Scenario& given) { return ++runs == 7 ? "unknown" : needs_sp(given); };
  const auto found = search(counted_bug, {.interrupted = [&] { return runs >= 7; }}).bisection.value();
  CHECK((runs == 7 && !found.complete && found.needs.empty()));
  CHECK(found.smallest["layouts"][0] == "tp=3,sp");
}

TEST_CASE("a case that does not fail again is not written") {
  const auto found = search([](const Scenario& given) {
                       return given.expect && given.model["layers"] == 1 ? "pass" : needs_sp(given);
                     }).bisection.value();
  CHECK((found.after->layers == 3 && !found.complete));
}

TEST_CASE("the fewest settings are found, whatever masks them") {
  const auto settings = bisect::parse_settings({"a=0,1,2", "b=0,1", "c=0,1", "d=0,1"});
  std::mt19937 random(0);
  for (int round = 0; round < 30; ++round) {
    std::map<std::string, bool> fails;
    std::size_t fewest = 5;
    for (int i = 1; i < 24; ++i) {
      const std::string values = fmt::format("{}{:03b}", i / 8, i % 8);
      fails[values] = random() % 8 == 0;
      if (fails[values]) fewest = std::min<std::size_t>(fewest, 4 - std::ranges::count(values, '0'));
    }
    const auto text_of = [](const Json& values) {
      std::string text;
      for (const Json& value : values) text += value.get<std::string>();
      return text;
    };
    const auto run = [&](const Json& values) { return report_of(fails[text_of(values)] ? "wrong_scale" : "pass"); };
    const report::Report report = bisect::bisect_settings(settings, run, {});
    REQUIRE(report.verdict == (fewest == 5 ? Verdict::pass : Verdict::fail));
    if (!report.bisection) continue;
    CHECK(report.bisection->needs.size() == fewest);
    CHECK(fails[text_of(report.bisection->smallest)]);
  }
}
