// The ranks' loss scalers have come apart, so each unscales a sum of differently scaled terms.

#include "harness/core/text.h"
#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer loss_scale_mismatch(const Question& asked) {
  const Step& step = asked.step();
  std::map<double, std::vector<int>> ranks;  // by scale
  for (const capture::Record& record : step.records()) {
    if (record.loss_scale) ranks[*record.loss_scale].push_back(record.rank);
  }
  if (ranks.size() < 2) return std::nullopt;
  const auto usual = std::ranges::max_element(ranks, {}, [](const auto& item) { return item.second.size(); });
  Finding finding{.cause = Cause::loss_scale_mismatch,
                  .tensors = step.keys(Kind::grad),
                  .evidence = {{"least_scale", ranks.begin()->first}, {"most_scale", ranks.rbegin()->first}}};
  Strings camps;
  std::set<int> odd;
  for (const auto& [scale, own] : ranks) {
    camps.push_back(fmt::format("{:g} on {}", scale, list_ranks(own)));
    if (scale != usual->first) odd.insert(own.begin(), own.end());
  }
  finding.message = "the ranks have different loss scales: " + in_words(camps);
  if (odd.size() < usual->second.size()) place_on(odd, step, finding);
  for (const std::string& axis : step.axes()) {
    const auto differs = [&](const capture::Record& record) {
      const auto& other = step.records()[step.leader(record.rank, {axis})].loss_scale;
      return record.loss_scale && other && record.loss_scale != other;
    };
    if (!finding.axis && std::ranges::any_of(step.records(), differs)) finding.axis = axis;
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
