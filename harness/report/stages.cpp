#include "harness/report/stages.h"

#include <algorithm>
#include <set>

#include "harness/diagnose/stage.h"

namespace gradparity::report {

std::vector<StageResult> stages_of(const diagnose::Judgement& judgement) {
  std::set<std::string> failed;
  for (const diagnose::Finding& finding : judgement.findings) failed.insert(finding.stage);
  for (const diagnose::TensorResult& tensor : judgement.tensors) {
    if (tensor.ok || judgement.findings.empty()) continue;
    const bool is_account = tensor.key.starts_with(diagnose::kBalance + "/");
    failed.insert(is_account ? diagnose::kBalance : stage_name(diagnose::stage_of(capture::kind(tensor.key))));
  }
  std::vector<StageResult> results;
  for (const std::string& stage : diagnose::stages_with_balance()) {
    const auto unchecked = std::ranges::find(judgement.unchecked, stage, &diagnose::Unchecked::stage);
    if (failed.contains(stage)) {
      results.push_back({stage, "failed"});
    } else if (unchecked != judgement.unchecked.end()) {
      results.push_back({stage, "unchecked", unchecked->reason});
    } else if (std::ranges::count(judgement.checked, stage) > 0) {
      const bool decided = judgement.verdict != diagnose::Verdict::inconclusive;
      results.push_back({stage, decided ? "passed" : "unchecked", decided ? "" : "the run has no verdict"});
    } else if (stage == diagnose::kBalance && !judgement.checked.empty()) {
      results.push_back({stage, "unchecked", "the capture has no contributions"});
    }
  }
  return results;
}

}  // namespace gradparity::report
