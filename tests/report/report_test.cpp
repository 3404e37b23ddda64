#include "harness/report/report.h"

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>

#include "harness/diagnose/decision/sweep.h"
#include "harness/report/outputs.h"
#include "harness/report/summary.h"
#include "harness/report/terminal.h"

using namespace gradparity;
using diagnose::Verdict;
using report::Run;

namespace {

Verdict overall_verdict(const std::vector<Run>& runs) { return diagnose::decision::overall_verdict(runs); }
Strings blame_axes(const std::vector<Run>& runs) { return diagnose::decision::blame_axes(runs); }

Run run_of(Verdict verdict, const std::string& layout = "single", const std::string& precision = "fp32") {
  return {layout, precision, {.verdict = verdict}};
}

// The notes on the quickstart's sweep, where `fails` says which runs do.
Strings notes_where(bool (*fails)(const std::string& run)) {
  std::vector<Run> runs;
  for (const std::string layout : {"single", "ddp=4", "fsdp=4", "ddp=2,fsdp=2", "tp=4", "tp=4,sp", "fsdp=2,tp=2,sp"}) {
    for (const char* precision : {"fp64", "fp32", "bf16"}) {
      runs.push_back(run_of(fails(layout + " " + precision) ? Verdict::fail : Verdict::pass, layout, precision));
    }
  }
  return blame_axes(runs);
}

}  // namespace

TEST_CASE("a sweep passes only if a run passed and none is in doubt") {
  const Run pass = run_of(Verdict::pass), fail = run_of(Verdict::fail), doubt = run_of(Verdict::inconclusive);
  const Run refused{.refused = true};
  CHECK(overall_verdict({}) == Verdict::inconclusive);
  CHECK(overall_verdict({refused}) == Verdict::inconclusive);
  CHECK(overall_verdict({pass, refused}) == Verdict::pass);
  CHECK(overall_verdict({pass, doubt}) == Verdict::inconclusive);
  CHECK(overall_verdict({doubt, fail, pass}) == Verdict::fail);
}

TEST_CASE("the passing runs of a sweep are evidence") {
  using Text = const std::string&;
  CHECK(notes_where([](Text) { return false; }).empty());
  CHECK(notes_where([](Text run) { return matches("*tp=*", run); }) ==
        Strings{"ddp and fsdp pass; every layout with tp fails"});
  CHECK(notes_where([](Text run) { return matches("*,sp *", run); }) ==
        Strings{"ddp, fsdp and tp pass; every layout with sp fails"});
  CHECK(notes_where([](Text run) { return matches("ddp=2,fsdp=2*", run); }) ==
        Strings{"ddp, fsdp, tp and sp pass in other combinations; every layout with ddp and fsdp fails"});
  CHECK(notes_where([](Text run) { return matches("*dp=* bf16", run); }) ==
        Strings{"tp and sp pass; every layout with ddp or fsdp fails", "fp64 and fp32 pass; only bf16 fails"});
  CHECK(notes_where([](Text) { return true; }) ==
        Strings{"every layout fails, even single, so the cause needs no sharding"});
}

TEST_CASE("a sweep blames no ingredient that the runs do not single out") {
  CHECK(blame_axes({run_of(Verdict::fail, "tp=4"), run_of(Verdict::pass, "tp=2")}) ==
        Strings{"passing layouts: tp=2; failing: tp=4"});
  CHECK(blame_axes({run_of(Verdict::fail, "tp=4"), run_of(Verdict::inconclusive, "ddp=2")}).empty());
  CHECK(blame_axes({run_of(Verdict::fail, "tp=4"), {.layout = "ddp=2", .refused = true}}) ==
        Strings{"every layout with tp fails; the fault cannot apply to the others"});
}

TEST_CASE("abbreviating claims only the layers that it was given") {
  const Strings names{"h.0.q_norm.w", "h.0.k_norm.w", "h.1.q_norm.w", "h.1.k_norm.w"};
  CHECK(report::abbreviate(names) == Strings{"h.*.{q,k}_norm.w"});
  CHECK(report::abbreviate(names, {"h.2.q_norm.w", "h.2.k_norm.w"}) == Strings{"h.{0-1}.{q,k}_norm.w"});
  CHECK(report::abbreviate({"h.0.w", "h.3.w", "h.4.w", "h.5.w", "head"}) == Strings{"h.{0,3-5}.w", "head"});
  CHECK(report::abbreviate({"h.0.q", "h.1.k"}) == Strings{"h.0.q", "h.1.k"});
  CHECK(report::abbreviate({"h.0.e.0", "h.0.e.1", "h.1.e.0", "h.1.e.1"}, {"h.1.e.2"}) == Strings{"h.*.e.{0-1}"});
  CHECK(report::abbreviate({"grad/a", "grad/a", ""}) == Strings{"grad/a", ""});
}

TEST_CASE("a report names no user, and its paths can be restored") {
  setenv("HOME", "/home/ada/", 1);
  setenv("USER", "ada", 1);
  const report::Report shared = report::anonymous({.name = "/home/ada/run",
                                                   .scenario = {{"model", {{"checkpoint", "/scratch/ada/gpt"}}}},
                                                   .notes = {"grad/ada, /home/adam and /mnt/home/ada"}});
  CHECK(shared.name == "~/run");
  CHECK(shared.scenario["model"]["checkpoint"] == "/scratch/$USER/gpt");
  CHECK(shared.notes == Strings{"grad/ada, /home/adam and /mnt/home/$USER"});
  CHECK(report::restore_path("~/run") == "/home/ada/run");
  CHECK(report::restore_path("/scratch/$USER/gpt") == "/scratch/ada/gpt");
  CHECK(report::anonymous_command({"diff", "/home/ada/a b", "--truth=/home/ada", "", "it's"}) ==
        R"(diff "$HOME"'/a b' --truth="$HOME" '' 'it'\''s')");
}

TEST_CASE("text is cut between characters, and wide ones take two columns") {
  CHECK(report::shorten("\u00e9\u00e9\u00e9\u00e9\u00e9\u00e9", 6) == "\u00e9\u00e9\u00e9\u00e9\u00e9\u00e9");
  CHECK(report::shorten("\u4e16\u4e16\u4e16\u4e16", 6) == "\u4e16...");
  CHECK(report::shorten("\u20ac\U0001f600\u20ac\u20ac\u20ac\u20ac", 6) == "\u20ac\U0001f600...");
}
