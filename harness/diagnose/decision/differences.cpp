#include "harness/diagnose/decision/differences.h"

#include <algorithm>
#include <fmt/format.h>

#include "harness/noise/margins.h"

namespace gradparity::diagnose::decision {
namespace {

using capture::Record;
using capture::Step;

Strings kernels_of_one(const Step& own, const Step& other) {
  std::set<std::string> names;
  for (const Record& record : own.records()) names.insert(record.kernels.begin(), record.kernels.end());
  for (const Record& record : other.records()) {
    for (const std::string& name : record.kernels) names.erase(name);
  }
  return {names.begin(), names.end()};
}

// A reference that took the job's microbatches one by one has logged the first one's numbers, and a run that is
// resumed has logged those of its own first step.
void warn_of_logs(const Record& reference, const Record& candidate, Judgement& judgement) {
  constexpr int kMost = 3;
  if (judgement.verdict != Verdict::pass || !reference.microbatches.empty() || candidate.resumes) return;
  int count = 0;
  for (const auto& [line, own] : candidate.logged) {
    const auto theirs = reference.logged.find(line);
    if (theirs == reference.logged.end()) continue;
    const double size = std::max(std::abs(own), std::abs(theirs->second));
    if (std::abs(own - theirs->second) <= noise::margin::kSameLog * size || ++count > kMost) continue;
    judgement.warnings.push_back(
        fmt::format("the gradients agree, and only a logged number differs, such as a loss that is one rank's: {} "
                    "reads {:.5g} in the job and {:.5g} in the other run",
                    line, own, theirs->second));
  }
}

}  // namespace

void add_differences(const Step& reference, const Step& candidate, Judgement& judgement) {
  const Record &theirs = reference.first(), &own = candidate.first();
  if (theirs.setup.empty() || own.setup.empty()) return;
  Strings& found = judgement.differences;
  std::map<std::string, std::array<std::string, 2>> values;
  for (const auto& [name, value] : own.setup) values[name][0] = value;
  for (const auto& [name, value] : theirs.setup) values[name][1] = value;
  for (const auto& [name, pair] : values) {
    const auto shown = [](const std::string& value) { return value.empty() ? "none" : value; };
    if (pair[0] != pair[1])
      found.push_back(fmt::format("{}: {} in the job, and {} in the other run", name, shown(pair[0]), shown(pair[1])));
  }
  constexpr std::size_t kMostKernels = 6;
  for (const auto& [who, names] : {std::pair("the job", kernels_of_one(candidate, reference)),
                                   std::pair("the other run", kernels_of_one(reference, candidate))}) {
    if (!names.empty())
      found.push_back(fmt::format("kernels: only {} has {}", who, in_words(names, "and", kMostKernels)));
  }
  for (const Record* record : {&theirs, &own}) std::ranges::copy(record->unpinned, std::back_inserter(found));
  warn_of_logs(theirs, own, judgement);
}

}  // namespace gradparity::diagnose::decision
