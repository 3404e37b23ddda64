// A gradient was reduced once more after it was complete: the ledger says so, or different shards hold one sum.

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "harness/diagnose/ledger.h"
#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {
namespace {

using capture::Entry;

// A few consecutive values of one rank's shard. An all-reduce leaves the same bits on its peers, but flat shards hold
// them in other parameters and at other offsets, so they are searched for.
constexpr Index kProbeLength = 16, kLeastSearched = 4, kProbesPerShard = 3;

struct Spot {
  const Comparison* tensor;
  const Entry* entry;
  Index start;
};

struct Probe {
  Spot spot;
  Index length;
  std::map<int, Spot> twins;  // by rank
};

// A flat shard can hold a parameter whole, so only what every rank holds is no shard.
bool is_shard(const Comparison& tensor, const Entry& entry, const Step& step) {
  return !entry.empty() && tensor.view.copies() < step.ranks();
}

// What the reference has where these stored values belong.
std::vector<double> expected_at(const Spot& spot, Index length) {
  const Index start = spot.start + (spot.entry->flat ? spot.entry->flat->begin : 0);
  return compare::read(spot.tensor->baseline().crop(spot.entry->box), {start, start + length});
}

std::vector<Probe> choose_probes(const Suspects& suspects, const Step& step, int rank) {
  std::vector<Probe> probes;
  for (const Comparison* tensor : suspects) {
    for (const auto& [holder, entry] : step.pieces(tensor->key)) {
      if (holder != rank || !is_shard(*tensor, *entry, step)) continue;
      const capture::Stored& values = entry->stored;
      const Index length = std::min(kProbeLength, values.size());
      for (Index part = 0; part < kProbesPerShard; ++part) {
        Index start = (values.size() - length) * part / kProbesPerShard;
        // Zeros and constants are alike everywhere.
        const auto telling = [&] { return values[start] != 0 && (length == 1 || values[start] != values[start + 1]); };
        while (start + length <= values.size() && !telling()) ++start;
        if (start + length <= values.size()) probes.push_back({{tensor, entry, start}, length});
      }
    }
  }
  return probes;
}

bool same_values(const Probe& probe, const Entry& other, Index start) {
  if (start + probe.length > other.stored.size()) return false;
  for (Index i = 0; i < probe.length; ++i) {
    if (other.stored[start + i] != probe.spot.entry->stored[probe.spot.start + i]) return false;
  }
  return true;
}

void find_twins(std::vector<Probe>& probes, const Evidence& evidence, int rank) {
  const auto slot = [](double value) { return std::bit_cast<std::uint64_t>(value) * 0x9e3779b97f4a7c15U >> 44U; };
  std::vector<bool> wanted(std::size_t{1} << 20U);
  std::unordered_multimap<double, Probe*> by_first;
  for (Probe& probe : probes) {
    const double first = probe.spot.entry->stored[probe.spot.start];
    wanted[slot(first)] = true;
    by_first.emplace(first, &probe);
  }
  const Step& step = evidence.candidate();
  for (const Comparison& tensor : evidence.gradients) {
    for (const auto& [peer, entry] : step.pieces(tensor.key)) {
      const Index size = peer == rank || !is_shard(tensor, *entry, step) ? 0 : entry->stored.size();
      for (Index i = 0; i < size; ++i) {
        const double value = entry->stored[i];
        if (!wanted[slot(value)]) continue;
        for (auto [item, end] = by_first.equal_range(value); item != end; ++item) {
          Probe& probe = *item->second;
          const bool in_line = probe.spot.tensor == &tensor && probe.spot.start == i;
          if ((probe.length >= kLeastSearched || in_line) && same_values(probe, *entry, i)) {
            probe.twins.emplace(peer, Spot{&tensor, entry, i});
          }
        }
      }
    }
  }
}

// Whether the probe holds a multiple of the sum of what its twins along these axes should hold.
std::optional<double> summed_factor(const Probe& probe, const Step& step, int rank, const AxisNames& axes) {
  std::vector<double> sum = expected_at(probe.spot, probe.length), own(probe.length);
  const auto allowed = [&](const Spot& spot, const std::vector<double>& values) {
    const double share = std::sqrt(static_cast<double>(probe.length) / static_cast<double>(spot.tensor->view.size()));
    return std::max(spot.tensor->allowed * share,
                    spot.tensor->bound() * compare::moments_of(values.data(), values.data(), values.size()).norm());
  };
  double limit = allowed(probe.spot, sum);
  bool other_shard = false;
  for (const auto& [peer, spot] : probe.twins) {
    if (step.leader(peer, axes) != step.leader(rank, axes)) continue;
    const std::vector<double> values = expected_at(spot, probe.length);
    other_shard = other_shard || spot.tensor != probe.spot.tensor || spot.entry->box != probe.spot.entry->box ||
                  spot.entry->flat != probe.spot.entry->flat;
    limit = std::hypot(limit, allowed(spot, values));
    std::ranges::transform(sum, values, sum.begin(), std::plus{});
  }
  if (!other_shard) return std::nullopt;
  for (Index i = 0; i < probe.length; ++i)
    own[i] = probe.spot.entry->stored[probe.spot.start + i] * probe.spot.entry->scale;
  std::vector<KnownFactor> factors = known_factors(step);
  factors.push_back({1, ""});
  std::optional<double> best;
  double nearest = HUGE_VAL;
  for (const KnownFactor& factor : factors) {
    std::vector<double> scaled = sum;
    for (double& value : scaled) value *= factor.value;
    const compare::Moments sums = compare::moments_of(own.data(), scaled.data(), own.size());
    if (sums.distance() > std::min({2 * limit * factor.value, sums.norm() / 4, nearest})) continue;
    best = factor.value;
    nearest = sums.distance();
  }
  return best;
}

Answer from_values(const Evidence& evidence, const Suspects& suspects, int rank) {
  const Step& step = evidence.candidate();
  std::vector<Probe> probes = choose_probes(suspects, step, rank);
  if (probes.empty()) return std::nullopt;
  find_twins(probes, evidence, rank);
  for (const AxisNames& axes : subsets_of(step.axes())) {
    std::set<const Comparison*> mixed;
    std::optional<double> factor;
    for (const Probe& probe : probes) {
      const auto here = summed_factor(probe, step, rank, axes);
      if (!here) continue;
      // In a 16-bit type a few values can be equal, and near the sum, by chance.
      if (probe.length >= kLeastSearched || !evidence.rounding.narrow()) factor = here;
      mixed.insert(probe.spot.tensor);
      for (const auto& [peer, spot] : probe.twins) mixed.insert(spot.tensor);
    }
    if (!factor) continue;
    Finding finding{.cause = "double_reduction", .axis = axes[0]};
    for (const Comparison* tensor : suspects) {
      if (mixed.contains(tensor)) finding.tensors.push_back(tensor->key);
    }
    finding.message = fmt::format("the shards of {} were reduced again over {}",
                                  counted(finding.tensors.size(), "gradient"), name_axes(axes));
    finding.notes.push_back(fmt::format("different shards hold the same values: the {} of the reference's shards",
                                        *factor < 1 ? "mean" : "sum"));
    return finding;
  }
  return std::nullopt;
}

}  // namespace

Answer reduced_twice_in_ledger(const Step& step, bool gradients_differ) {
  const auto twice = reduced_twice(step);
  if (!twice || !(twice->certain || gradients_differ)) return std::nullopt;
  return Finding{.cause = "double_reduction",
                 .tensors = twice->keys,
                 .axis = twice->axis,
                 .message = fmt::format("{} reduced twice over axis {}",
                                        with_verb(twice->keys.size(), "gradient", "was", "were"), twice->axis),
                 .notes = {"the ledger has two reductions of each over that axis in one microbatch"}};
}

Answer double_reduction(const Evidence& evidence, const Suspects& suspects) {
  const Step& step = evidence.candidate();
  // A ledger without microbatches counts only if the values show a second sum too.
  const auto twice = reduced_twice(step);
  const auto summed_again = [&](const Comparison* tensor) {
    const double size = step.mesh().size({twice->axis});
    return std::ranges::count(twice->keys, tensor->key) > 0 && tensor->explained_by(tensor->baseline() * size, size);
  };
  if (Answer finding = reduced_twice_in_ledger(step, twice && std::ranges::any_of(suspects, summed_again))) {
    std::erase_if(finding->tensors, [&](const std::string& key) { return evidence.overrides.ignores(key); });
    if (suspects.empty())
      finding->notes.emplace_back(
          "the values are within their bounds, as they are when a mean of equal replicas is taken again");
    if (!finding->tensors.empty()) return finding;
  }
  // One rank's shards serve as probes: the one that holds most of the suspects' parts.
  std::map<int, std::size_t> shards;
  for (const Comparison* tensor : suspects) {
    for (const auto& [rank, entry] : step.pieces(tensor->key)) {
      if (is_shard(*tensor, *entry, step)) ++shards[rank];
    }
  }
  if (shards.empty()) return std::nullopt;
  return from_values(evidence, suspects,
                     std::ranges::max_element(shards, {}, [](const auto& item) { return item.second; })->first);
}

}  // namespace gradparity::diagnose::rules
