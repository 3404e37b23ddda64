#include "harness/report/stages.h"

#include <algorithm>
#include <set>

#include "harness/diagnose/stage.h"

namespace gradparity::report {

std::vector<StageResult> stages_of(const diagnose::Judgement& judgement) {
  std::set<std::string> failed;
  for (const diagnose::Finding& finding : judgement.findings) failed.insert(finding.stage.name());
  for (const diagnose::TensorResult& tensor : judgement.tensors) {
    if (tensor.ok || judgement.findings.empty()) continue;
    const bool is_sum = diagnose::is_balance_key(tensor.key);
    failed.insert(stage_name(is_sum ? diagnose::Stage::balance : diagnose::stage_of(capture::kind(tensor.key))));
  }
  std::vector<StageResult> results;
  for (const diagnose::Named named : diagnose::kAllStages) {
    const std::string& stage = named.name();
    const auto unchecked = std::ranges::find(judgement.unchecked, named, &diagnose::Unchecked::stage);
    if (failed.contains(stage)) {
      results.push_back({stage, "failed"});
    } else if (unchecked != judgement.unchecked.end()) {
      results.push_back({stage, "unchecked", unchecked->reason});
    } else if (std::ranges::count(judgement.checked, named) > 0) {
      const bool decided = judgement.verdict != diagnose::Verdict::inconclusive;
      results.push_back({stage, decided ? "passed" : "unchecked", decided ? "" : "the run has no verdict"});
    } else if (named == diagnose::Stage::balance && !judgement.checked.empty()) {
      results.push_back({stage, "unchecked", "the capture has no contributions"});
    }
  }
  return results;
}

}  // namespace gradparity::report
