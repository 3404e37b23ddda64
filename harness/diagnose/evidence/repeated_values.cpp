#include "harness/diagnose/evidence/repeated_values.h"

#include <algorithm>
#include <bit>

namespace gradparity::diagnose::evidence {
namespace {

using compare::Shard;

constexpr Index kProbeLength = 16, kProbesPerShard = 3;

struct Probe {
  const Comparison* tensor;
  Shard shard;
  Range range;
  std::map<int, Occurrence> repeats;
};

// A flat shard can hold a parameter whole, so only what every rank holds is no shard.
std::vector<Shard> shards_of(const Comparison& tensor, int ranks) {
  return tensor.tensor->layout().copies < ranks ? tensor.tensor->shards() : std::vector<Shard>{};
}

// The probes come from the rank that holds most of the suspects' shards.
std::vector<Probe> choose_probes(const Selection& suspects, int ranks) {
  std::vector<std::size_t> held(ranks);
  for (const Comparison* tensor : suspects) {
    for (const Shard& shard : shards_of(*tensor, ranks)) ++held[shard.rank];
  }
  const auto rank = std::ranges::max_element(held) - held.begin();
  std::vector<Probe> probes;
  for (const Comparison* tensor : suspects) {
    for (const Shard& shard : shards_of(*tensor, ranks)) {
      const capture::Stored& values = shard.values;
      const Index length = std::min(kProbeLength, values.size());
      for (Index part = 0; part < kProbesPerShard && shard.rank == rank; ++part) {
        Index start = (values.size() - length) * part / kProbesPerShard;
        // Zeros and constants are alike everywhere.
        const auto telling = [&] { return values[start] != 0 && (length == 1 || values[start] != values[start + 1]); };
        while (start + length <= values.size() && !telling()) ++start;
        if (start + length <= values.size()) probes.push_back({tensor, shard, {start, start + length}});
      }
    }
  }
  return probes;
}

bool recurs_at(const Probe& probe, const capture::Stored& other, Index start) {
  if (start + probe.range.size() > other.size()) return false;
  for (Index i = 0; i < probe.range.size(); ++i) {
    if (other[start + i] != probe.shard.values[probe.range.begin + i]) return false;
  }
  return true;
}

Occurrence occurrence_of(const Probe& probe, const Comparison& tensor, const Shard& shard, Index start) {
  return {&tensor, tensor.tensor->values_at(tensor.baseline(), shard, {start, start + probe.range.size()}),
          &tensor != probe.tensor || shard.box != probe.shard.box || shard.flat != probe.shard.flat};
}

void search(std::vector<Probe>& probes, const Comparisons& gradients, int ranks) {
  const auto slot = [](double value) { return std::bit_cast<std::uint64_t>(value) * 0x9e3779b97f4a7c15U >> 44U; };
  std::vector<bool> wanted(std::size_t{1} << 20U);
  std::unordered_multimap<double, Probe*> by_first;
  for (Probe& probe : probes) {
    const double first = probe.shard.values[probe.range.begin];
    wanted[slot(first)] = true;
    by_first.emplace(first, &probe);
  }
  for (const Comparison& tensor : gradients) {
    for (const Shard& shard : shards_of(tensor, ranks)) {
      const Index size = shard.rank == probes[0].shard.rank ? 0 : shard.values.size();
      for (Index i = 0; i < size; ++i) {
        const double value = shard.values[i];
        if (!wanted[slot(value)]) continue;
        for (auto [item, end] = by_first.equal_range(value); item != end; ++item) {
          Probe& probe = *item->second;
          const bool in_line = probe.tensor->key == tensor.key && probe.range.begin == i;
          if (probe.repeats.contains(shard.rank) || (probe.range.size() < margin::kLeastRecurring && !in_line))
            continue;
          const Comparison& holder = probe.tensor->key == tensor.key ? *probe.tensor : tensor;
          if (recurs_at(probe, shard.values, i)) probe.repeats[shard.rank] = occurrence_of(probe, holder, shard, i);
        }
      }
    }
  }
}

}  // namespace

std::vector<RepeatedValues> find_repeated_values(const Selection& suspects, const Comparisons& gradients, int ranks) {
  std::vector<Probe> probes = choose_probes(suspects, ranks);
  if (probes.empty()) return {};
  search(probes, gradients, ranks);
  std::vector<RepeatedValues> found;
  for (Probe& probe : probes) {
    if (probe.repeats.empty()) continue;
    RepeatedValues& repeats =
        found.emplace_back(RepeatedValues{.rank = probe.shard.rank,
                                          .own = occurrence_of(probe, *probe.tensor, probe.shard, probe.range.begin),
                                          .others = std::move(probe.repeats)});
    for (Index i = probe.range.begin; i < probe.range.end; ++i) {
      repeats.values.push_back(probe.shard.values[i] * probe.shard.scale);
    }
  }
  return found;
}

}  // namespace gradparity::diagnose::evidence
