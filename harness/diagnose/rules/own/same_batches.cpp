// Data ranks got the same rows, or mostly the same, as when the loader is not sharded.

#include <algorithm>
#include <unordered_map>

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

// The hashes of each data rank's rows, over all inputs together. Ranks with no data are left out.
void add_rows(const Step& step, const Overrides& overrides, std::map<int, std::vector<std::size_t>>& by_rank) {
  const AxisNames sharing = step.axes(&Axis::shares_rows);
  std::map<int, std::vector<std::size_t>> rows;
  std::set<int> with_data;
  for (const std::string& key : step.keys(Kind::input)) {
    std::map<int, std::size_t> next;
    for (const auto& [rank, entry] : step.pieces(key)) {
      if (entry->empty() || entry->row_dim != 0 || step.leader(rank, sharing) != rank || overrides.ignores(key))
        continue;
      if (is_data(*entry)) with_data.insert(rank);
      const auto count = static_cast<std::size_t>(entry->stored.shape[0]), size = entry->stored.bytes() / count;
      std::vector<std::size_t>& own = rows[rank];
      own.resize(std::max(own.size(), next[rank] + count));
      for (std::size_t i = 0; i < count; ++i) {
        const std::string_view bytes(reinterpret_cast<const char*>(entry->stored.data) + i * size, size);
        std::size_t& hash = own[next[rank]++];
        hash = hash * 31 + std::hash<std::string_view>{}(bytes);
      }
    }
  }
  for (int rank : with_data) by_rank[rank].insert(by_rank[rank].end(), rows[rank].begin(), rows[rank].end());
}

// A data set that repeats its rows does so within a rank as often as between two.
Answer shared_rows(const Question& asked) {
  const Step& step = asked.step();
  std::map<int, std::vector<std::size_t>> rows;
  if (asked.previous() != nullptr) add_rows(*asked.previous(), asked.evidence.overrides, rows);
  add_rows(step, asked.evidence.overrides, rows);
  std::unordered_map<std::size_t, int> first_holders;
  std::map<std::pair<int, int>, double> in_common;
  std::map<int, double> repeats;
  for (const auto& [rank, own] : rows) {
    const std::set distinct(own.begin(), own.end());
    repeats[rank] = static_cast<double>(own.size() - distinct.size());
    for (std::size_t row : distinct) {
      if (const int first = first_holders.try_emplace(row, rank).first->second; first != rank)
        ++in_common[{first, rank}];
    }
  }
  for (const auto& [ranks, count] : in_common) {
    const auto [a, b] = ranks;
    const std::size_t size = std::min(rows[a].size(), rows[b].size());
    if (count < margin::kLeastSharedRows * (1 + repeats[a] + repeats[b]) ||
        count < margin::kSharedRows * static_cast<double>(size))
      continue;
    const std::string axis = *axis_between(step, a, b);
    return Finding{.cause = Cause::data_mismatch,
                   .tensors = step.keys(Kind::input),
                   .axis = axis,
                   .message = fmt::format("ranks of the data axis {} got mostly the same rows", axis),
                   .notes = {fmt::format("ranks {} and {} have {} of {} rows in common", a, b, count, size)},
                   .help = "give each data-parallel rank its own samples, as a DistributedSampler does"};
  }
  return std::nullopt;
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
  if (ranks.empty()) return shared_rows(asked);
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
