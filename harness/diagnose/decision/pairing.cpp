#include "harness/diagnose/decision/pairing.h"

#include <fmt/format.h>

#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::decision {

bool wants_reference(const Judgement& alone) {
  if (alone.findings.empty()) return true;
  const Finding& first = alone.findings[0];
  return first.stage != stage_name(Stage::state) && first.stage != stage_name(Stage::data) &&
         first.cause != "collective_mismatch";
}

Judgement without_reference(Judgement alone, const std::string& why) {
  if (alone.verdict == Verdict::fail) {
    alone.notes.push_back("there is no reference: " + why);
    return alone;
  }
  alone.reason = fmt::format(
      "there is no reference: {}. Give one with --reference, or take the verdict without one by --no-reference{}", why,
      alone.verdict == Verdict::pass ? ", which is a pass" : "");
  alone.verdict = Verdict::inconclusive;
  alone.power.reset();
  return alone;
}

Judgement with_reference(Judgement alone, Judgement compared, const Strings& doubts) {
  if (compared.verdict == Verdict::pass) {
    compared.notes.emplace_back(
        "the reference was given the job's weights, samples and random draws; the replicas of its weights agree, and "
        "its data ranks' rows differ");
    // Parity holds, but both runs may be wrong alike, as when a weight is in no optimizer.
    if (!alone.findings.empty())
      compared.notes.push_back("the job matches its reference, though by itself it shows this: " +
                               alone.findings[0].message);
    return compared;
  }
  const bool other_rows = !compared.findings.empty() && compared.findings[0].cause == "data_mismatch";
  if (!doubts.empty() || other_rows) {
    return without_reference(std::move(alone), "the one that ran is not like the job, since " +
                                                   (doubts.empty() ? "it got other rows" : doubts[0]));
  }
  const auto names_a_cause = [](const Judgement& judgement) {
    return !judgement.findings.empty() && judgement.findings[0].cause != "unexplained";
  };
  const bool says_more = alone.verdict == Verdict::fail &&
                         (compared.findings.empty() || (!names_a_cause(compared) && names_a_cause(alone)));
  return says_more ? std::move(alone) : std::move(compared);
}

}  // namespace gradparity::diagnose::decision
