// Data ranks got the same rows, as when the loader is not sharded.

#include <algorithm>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules::own {
namespace {

// Masks and positions are the same on every rank on purpose. Data is neither made of a few values, nor sorted in each
// row.
bool is_data(const capture::Entry& entry) {
  const capture::Stored& values = entry.stored;
  if (!entry.row_dim || values.size() < margin::kLeastTelling) return false;
  constexpr Index kMostRead = 1 << 12;
  std::vector<double> first;
  for (Index i = 0; i < std::min(values.size(), kMostRead); ++i) first.push_back(values[i]);
  const Index length = values.size() / values.shape[0];
  const auto row =
      first.begin() + (length >= margin::kLeastRecurring ? std::min(length, kMostRead) : std::ssize(first));
  return std::ssize(std::set(first.begin(), first.end())) >= margin::kLeastRecurring &&
         !std::is_sorted(first.begin(), row);
}

}  // namespace

Answer same_batches(const Question& asked) {
  const Step& step = asked.step();
  const AxisNames sharing = step.axes(&Axis::shares_rows);
  std::map<int, std::vector<std::string_view>> inputs;  // their bytes, by the rank that stands for a data rank
  std::set<int> with_data;
  Strings keys;
  for (const std::string& key : step.keys(Kind::input)) {
    if (asked.evidence.overrides.ignores(key)) continue;
    for (const auto& [rank, entry] : step.pieces(key)) {
      if (entry->empty() || step.leader(rank, sharing) != rank) continue;
      inputs[rank].emplace_back(reinterpret_cast<const char*>(entry->stored.data), entry->stored.bytes());
      if (!is_data(*entry)) continue;
      with_data.insert(rank);
      if (keys.empty() || keys.back() != key) keys.push_back(key);
    }
  }
  std::map<std::vector<std::string_view>, std::vector<int>> alike;
  for (int rank : with_data) alike[inputs[rank]].push_back(rank);
  std::vector<int> ranks;
  for (const auto& [bytes, own] : alike) {
    if (own.size() > 1 && (ranks.empty() || own[0] < ranks[0])) ranks = own;
  }
  if (ranks.empty()) return std::nullopt;
  const std::string axis = *axis_between(step, ranks[0], ranks[1]);
  return Finding{
      .cause = Cause::data_mismatch,
      .tensors = keys,
      .axis = axis,
      .message = fmt::format("ranks of the data axis {} got the same batch", axis),
      .notes = {fmt::format("every input is equal on {}; the {} data ranks have {} different batch{}",
                            list_ranks(ranks), with_data.size(), alike.size(), alike.size() == 1 ? "" : "es")},
      .help = "shard the batch by the data-parallel rank, as a DistributedSampler does"};
}

}  // namespace gradparity::diagnose::rules::own
