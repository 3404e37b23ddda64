#include "harness/compare/patches.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "harness/core/error.h"

namespace gradparity::compare {
namespace {

using capture::Block;
using capture::kBuckets;
using capture::kSamples;

[[noreturn]] void refuse(const capture::Step& step, int rank, const std::string& key) {
  throw InputError(
      "{}: sketch: the ranks' blocks of {} overlap in part, so their sketches do not add up; shard replicas alike, or "
      "record whole tensors",
      step.records()[rank].source, key);
}

// Rows are sketched alike, so each is turned by its number before they are added, as the segments of a row are.
void add_turned(Buckets& sum, const Buckets& buckets, Index row) {
  const std::uint32_t by = capture::mix(~static_cast<std::uint32_t>(row)) % (2 * kBuckets);
  for (std::uint32_t b = 0; b < kBuckets; ++b)
    sum[(b + by) % kBuckets] += (b + by) / kBuckets == 1 ? -buckets[b] : buckets[b];
}

void add_patch(capture::Folded& sums, const Patch& patch, double scale) {
  const capture::Sketch& sketch = *patch.entry->sketch;
  sums.squares += sketch.squares * scale * scale;
  sums.absolutes += sketch.absolutes * std::abs(scale);
  sums.peak = std::max(sums.peak, sketch.peak * std::abs(scale));
  sums.nans += static_cast<double>(sketch.nans);
  sums.infinities += static_cast<double>(sketch.infinities);
  if (!patch.entry->row_dim) return capture::add_buckets(sketch.values, scale, sums.buckets);
  Buckets row{};
  capture::add_buckets(sketch.values, scale, row);
  add_turned(sums.buckets, row, patch.row);
}

// Each rank's sketch lies in another file, where no processor would look by itself.
void fetch_ahead(const PatchGroup& group) {
  constexpr std::size_t kLine = 64;
  for (const Patch& patch : group.terms | std::views::take(1)) {
    const capture::Stored& values = patch.entry->sketch->values;
    for (std::size_t at = 0, bytes = values.bytes(); at < bytes; at += kLine) __builtin_prefetch(values.data + at);
  }
}

// Visits each of the patch's samples with its number in the whole tensor.
void each_sample(const Patch& patch, double scale, const auto& visit) {
  Index at = kBuckets;
  for (int sample : capture::samples_in(*patch.entry))
    visit(patch.row * kSamples + sample, scale * patch.entry->sketch->values[at++]);
}

}  // namespace

bool Patch::lies_like(const Patch& other) const {
  return row == other.row && entry->box == other.entry->box && entry->flat == other.entry->flat;
}

Patchwork::Patchwork(ViewPtr view) : view_(std::move(view)), step_(&view_->step()) {
  const capture::Entry& first = *view_->blocks().at(0).sketched;
  row_dim_ = first.row_dim;
  DType stored = DType::fp64;
  bool flat = false;
  for (const Block& block : view_->blocks()) {
    if (block.sketched == nullptr) refuse(*step_, block.rank, first.key);
    if (block.sketched->sketch->values.dtype == DType::fp32) stored = DType::fp32;
    flat = flat || block.sketched->flat;
  }
  resolution_ = capture::resolution(stored, view_->size());
  if (!flat || view_->copies() == 1) return;

  // Flat shards of a replicated weight can start elsewhere on each tensor rank, so a copy keeps to one of those.
  const AxisNames data = step_->axes(&Axis::splits_tokens);
  const auto by_tensor_place = [&](const Block& block) -> const Place& {
    return step_->place(step_->leader(block.rank, data));
  };
  reordered_ = view_->cells();
  for (capture::Cell& cell : reordered_) {
    for (auto& replicas : cell.terms) {
      if (replicas.size() > 1 && replicas[0].sketched->flat) std::ranges::stable_sort(replicas, {}, by_tensor_place);
    }
  }
}

std::vector<PatchGroup> Patchwork::groups(std::size_t copy, const Tensor::Layout& layout,
                                          const std::string& leaders_of) const {
  struct Seen {
    std::size_t group;
    Index elements = 0;
  };
  std::unordered_map<const capture::Entry*, Seen> seen;
  std::vector<PatchGroup> groups;
  seen.reserve(cells().size());
  groups.reserve(cells().size());
  for (const capture::Cell& cell : cells()) {
    std::optional<std::size_t> group;
    for (const auto& replicas : cell.terms) {
      const Block* block = &replicas[copy % replicas.size()];
      const auto peer = leaders_of.empty()
                            ? replicas.end()
                            : std::ranges::find(replicas, step_->leader(block->rank, {leaders_of}), &Block::rank);
      if (peer != replicas.end()) block = &*peer;
      const auto [place, fresh] = seen.try_emplace(block->sketched, Seen{group.value_or(groups.size())});
      if (!group) group = place->second.group;
      if (*group == groups.size()) groups.emplace_back();
      if (fresh)
        groups[*group].terms.push_back(
            {block->sketched, block->rank, block->scale, row_dim_ ? cell.box.offset[*row_dim_] : 0});
      place->second.elements += cell.box.size();
    }
    PatchGroup& own = groups[group.value_or(0)];
    own.elements += cell.box.size();
    for (int rank : holders(cell, copy, layout)) {
      if (own.elements == cell.box.size() || std::ranges::count(own.ranks, rank) == 0) own.ranks.push_back(rank);
    }
  }
  for (const PatchGroup& group : groups) {
    for (const Patch& patch : group.terms) {
      if (seen.at(patch.entry).elements != patch.entry->stored.size()) refuse(*step_, patch.rank, patch.entry->key);
    }
  }
  return groups;
}

Digest digest_of(const std::vector<PatchGroup>& groups, const Tensor::Layout& layout, bool as_stored) {
  const Index rows = layout.row_dim ? layout.shape[*layout.row_dim] : 1;
  Digest whole{.samples = std::vector<double>(rows * kSamples)};
  for (const PatchGroup& group : groups) {
    if (&group != &groups.back()) fetch_ahead(*(&group + 1));
    whole.exact = whole.exact && group.terms.size() == 1;
    for (const Patch& patch : group.terms) {
      const double scale = as_stored ? 1 : patch.scale;
      add_patch(whole.sums, patch, scale);
      each_sample(patch, scale, [&](Index sample, double value) { whole.samples[sample] += value; });
    }
  }
  return whole;
}

std::vector<Index> PatchGroup::sampled() const {
  std::vector<Index> numbers;
  for (const Patch& patch : terms) each_sample(patch, 1, [&](Index sample, double) { numbers.push_back(sample); });
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  return numbers;
}

capture::Folded PatchGroup::sums() const {
  capture::Folded sums;
  for (const Patch& patch : terms) add_patch(sums, patch, patch.scale);
  return sums;
}

DigestPart PatchGroup::digest() const {
  DigestPart part{ranks, elements, {.sums = sums(), .exact = terms.size() == 1}, sampled()};
  part.digest.samples.resize(part.sampled.size());
  for (const Patch& patch : terms) {
    each_sample(patch, patch.scale, [&](Index sample, double value) {
      part.digest.samples[std::ranges::lower_bound(part.sampled, sample) - part.sampled.begin()] += value;
    });
  }
  return part;
}

}  // namespace gradparity::compare
