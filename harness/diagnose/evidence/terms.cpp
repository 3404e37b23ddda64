#include "harness/diagnose/evidence/terms.h"

#include <algorithm>
#include <set>

#include "harness/compare/kernel.h"
#include "harness/noise/margins.h"

namespace gradparity::diagnose::evidence {
namespace {

using capture::Step;
using Region = std::pair<Box, std::optional<Range>>;

// The terms that cover one region, by the rank that stands for their place on the tensor axes.
using Holders = std::map<int, std::vector<Term*>>;

// The largest distance of a holder from the first in its line along the axis; nothing unless all are alike.
std::optional<double> spread_along(const Step& step, const std::map<int, Buckets>& sums, const std::string& axis,
                                   double alike) {
  std::map<int, const Buckets*> firsts;
  double spread = 0;
  for (const auto& [holder, sum] : sums) {
    const Buckets& first = *firsts.try_emplace(step.leader(holder, {axis}), &sum).first->second;
    const compare::Moments both = compare::moments_of(sum.data(), first.data(), sum.size());
    if (!(both.distance() <= alike * both.baseline())) return std::nullopt;
    spread = std::max(spread, both.distance());
  }
  return spread;
}

void count_replicas_once(const Step& step, const Holders& holders, double alike, Terms& terms) {
  std::map<int, Buckets> sums;
  for (const auto& [holder, own] : holders) {
    for (const Term* term : own) term->add_to(sums[holder]);
  }
  const capture::Entry& entry = holders.begin()->second[0]->source->entry;
  AxisNames replicated;
  double spread = 0;
  for (const std::string& axis : step.axes(Role::tensor)) {
    const auto found = entry.partial.contains(axis) ? std::nullopt : spread_along(step, sums, axis, alike);
    if (found) replicated.push_back(axis);
    spread += found.value_or(0);
  }
  std::map<int, int> replicas;
  for (const auto& [holder, own] : holders) ++replicas[step.leader(holder, replicated)];
  // In a 16-bit type, a few values can be equal by chance.
  const bool by_chance =
      entry.stored.size() < noise::margin::kLeastRecurring && narrower(entry.stored.dtype, DType::fp32);
  for (const auto& [holder, own] : holders) {
    const int count = replicas[step.leader(holder, replicated)];
    for (Term* term : own) term->share /= count;
    if (spread > 0 || by_chance) terms.or_times = std::max(terms.or_times, count);
  }
  terms.spread = std::hypot(terms.spread, spread);
  terms.parts = std::max(terms.parts, static_cast<int>(replicas.size()));
}

}  // namespace

Terms terms_of(const Step& step, const std::string& key, double alike) {
  Terms terms;
  const AxisNames data = step.axes(&Axis::splits_tokens);
  for (const auto& [rank, source] : step.contributions(key)) {
    Term& term = terms.all.emplace_back(Term{rank, source});
    for (const auto& [axis, how] : source->entry.partial) {
      if (how == capture::Partial::avg) term.share /= step.mesh().size({axis});
    }
    if (source->entry.sketch->nans + source->entry.sketch->infinities > 0)
      terms.unclear = "its contributions are not finite";
  }

  // Ranks that shard the experts compute different ones on purpose, and each expert's terms hold all of its tokens.
  AxisNames alike_in_shape = data;
  std::erase_if(alike_in_shape,
                [&](const std::string& axis) { return step.mesh().axes[*step.mesh().find(axis)].experts; });
  std::map<Region, Holders> regions;
  std::map<int, std::set<const Holders*>> of_rank, of_holder;
  Index covered = 0;
  for (Term& term : terms.all) {
    const capture::Entry& entry = term.source->entry;
    Holders& holders = regions[{entry.box, entry.flat}];
    covered += holders.empty() ? entry.stored.size() : 0;
    holders[step.leader(term.rank, data)].push_back(&term);
    of_rank[term.rank].insert(&holders);
    of_holder[step.leader(term.rank, alike_in_shape)].insert(&holders);
  }
  const auto own_elements = [&](const auto& item) {
    return item.second != of_holder[step.leader(item.first, alike_in_shape)];
  };
  if (std::ranges::any_of(of_rank, own_elements))
    terms.unclear = "the ranks of a data axis compute different elements of it";
  if (covered > elements(terms.all[0].source->entry.shape)) terms.unclear = "the ranks' blocks of it overlap in part";
  for (const auto& [region, holders] : regions) {
    if (holders.size() > 1) count_replicas_once(step, holders, alike, terms);
  }
  return terms;
}

// A rank has several blocks of a fused weight, so it takes all of them to tell a shard from a replica.
bool is_cut(const capture::Step& step, const std::string& key, const std::string& axis) {
  std::map<int, std::set<std::pair<Box, std::optional<Range>>>> blocks;  // by rank
  for (const auto& [rank, entry] : step.pieces(key)) blocks[rank].emplace(entry->box, entry->flat);
  return std::ranges::any_of(blocks, [&](const auto& own) {
    const auto first = blocks.find(step.leader(own.first, {axis}));
    return first != blocks.end() && first->second != own.second;
  });
}

// Experts have a key each, or are stacked along the first dimension of one.
bool is_split_by_expert(const capture::Step& step, const std::string& key, std::size_t axis) {
  std::map<int, std::set<Index>> starts;  // by index on the axis
  for (const auto& [rank, source] : step.contributions(capture::sibling(capture::Kind::grad, key))) {
    const Shape& offset = source->entry.box.offset;
    starts[step.place(rank)[axis]].insert(offset.empty() ? 0 : offset[0]);
  }
  if (starts.size() == 1) {
    const auto there = [&](int rank) { return step.place(rank)[axis] == starts.begin()->first; };
    return std::ranges::all_of(step.holders(key), there);
  }
  return !starts.empty() && starts.begin()->second != starts.rbegin()->second;
}

}  // namespace gradparity::diagnose::evidence
