#include "harness/capture/view.h"

#include <algorithm>

#include "harness/core/error.h"

namespace gradparity::capture {
namespace {

using Regions = std::vector<std::pair<Box, std::vector<const Block*>>>;

// Pairs of boxes that may be tested for one tensor. Real layouts need a few per box; this stops a hang.
constexpr Index kMostTests = 50'000'000;

struct Budget {
  const std::string& source;
  const std::string& key;
  Index left = kMostTests;

  void spend(Index tests) {
    left -= tests;
    if (left > 0) return;
    throw InputError("{}: the blocks of {} overlap in too many ways; store fewer, larger blocks", source, key);
  }
};

Regions by_box(const std::vector<Block>& blocks) {
  std::vector<const Block*> sorted;
  sorted.reserve(blocks.size());
  for (const Block& block : blocks) sorted.push_back(&block);
  if (!std::ranges::is_sorted(sorted, {}, &Block::box)) std::ranges::stable_sort(sorted, {}, &Block::box);
  Regions regions;
  for (const Block* block : sorted) {
    if (regions.empty() || regions.back().first != block->box) regions.emplace_back().first = block->box;
    regions.back().second.push_back(block);
  }
  return regions;
}

// The regions come sorted by their offsets, and so by where they start in the flattened tensor.
bool any_overlap(const Regions& regions, const Shape& strides, Budget& budget) {
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Index end = span_of(regions[i].first, strides).end;
    for (std::size_t j = i + 1; j < regions.size() && span_of(regions[j].first, strides).begin < end; ++j) {
      budget.spend(1);
      if (intersect(regions[i].first, regions[j].first)) return true;
    }
  }
  return false;
}

// Replicas need not be cut alike: flat shards of one weight can start elsewhere on each TP rank.
Regions split_overlaps(const Regions& regions, Budget& budget) {
  Regions disjoint;
  for (const auto& [box, holders] : regions) {
    std::vector<Box> uncovered{box};
    for (std::size_t i = 0, count = disjoint.size(); i < count; ++i) {
      budget.spend(1);
      const auto both = intersect(disjoint[i].first, box);
      if (!both) continue;
      for (Box& rest : subtract(disjoint[i].first, *both)) {
        budget.spend(100 + std::ssize(disjoint[i].second));
        disjoint.push_back({std::move(rest), disjoint[i].second});
      }
      budget.spend(std::ssize(holders) + std::ssize(uncovered));
      disjoint[i].first = *both;
      disjoint[i].second.insert(disjoint[i].second.end(), holders.begin(), holders.end());
      std::vector<Box> still;
      for (const Box& part : uncovered) std::ranges::move(subtract(part, *both), std::back_inserter(still));
      uncovered = std::move(still);
    }
    for (Box& part : uncovered) disjoint.emplace_back(std::move(part), holders);
  }
  return disjoint;
}

std::vector<Block> stored_blocks(const Step& step, const std::string& key) {
  const Shape& shape = step.shape(key);
  std::vector<Block> blocks;
  blocks.reserve(step.pieces(key).size());
  for (const auto& [rank, entry] : step.pieces(key)) {
    // Keys that are local to a rank may have another shape on each.
    if (entry->shape == shape) std::ranges::move(blocks_of(*entry, rank), std::back_inserter(blocks));
  }
  return blocks;
}

}  // namespace

TensorView::TensorView(const Step& step, const std::string& key)
    : TensorView(step, key, step.shape(key), stored_blocks(step, key)) {}

TensorView::TensorView(const Step& step, const std::string& key, Shape shape, std::vector<Block> blocks)
    : step_(&step), key_(key), shape_(std::move(shape)), blocks_(std::move(blocks)) {
  arrange();
}

TensorView TensorView::summed_over(const AxisNames& axes) const {
  TensorView summed = *this;
  summed.summed_.insert(summed.summed_.end(), axes.begin(), axes.end());
  summed.arrange();
  return summed;
}

void TensorView::arrange() {
  Regions regions = by_box(blocks_);
  Budget budget{step_->first().source, key_};
  if (any_overlap(regions, strides_of(shape_), budget)) regions = split_overlaps(regions, budget);

  cells_.clear();
  cells_.reserve(regions.size());
  copies_ = 1;
  for (auto& [box, holders] : regions) {
    cells_.push_back(cell_of(std::move(box), holders));
    for (const auto& replicas : cells_.back().terms) copies_ = std::max(copies_, replicas.size());
  }
}

// Each region has its own partial axes: of a fused QKV weight, only the replicated K and V may still need a sum.
Cell TensorView::cell_of(Box box, std::vector<const Block*>& holders) const {
  // Sorting by place pairs the k-th replica of one term with the k-th of the others.
  const auto place_of = [&](const Block* block) -> const Place& { return step_->place(block->rank); };
  if (!std::ranges::is_sorted(holders, {}, place_of)) std::ranges::stable_sort(holders, {}, place_of);
  const Block& first = *holders[0];
  AxisNames axes = summed_;
  double weight = 1;
  for (const auto& [axis, how] : *first.partial) {
    axes.push_back(axis);
    if (how == Partial::avg) weight /= step_->mesh().size({axis});
  }
  std::map<Place, std::vector<Block>> terms;
  for (const Block* block : holders) {
    if (*block->partial != *first.partial) {
      throw InputError("{}: disagrees with {} on the partial axes of {}; declare the same for blocks that overlap",
                       step_->records()[block->rank].source, step_->records()[first.rank].source, key_);
    }
    Place term;
    for (const std::string& axis : axes) term.push_back(step_->place(block->rank)[*step_->mesh().find(axis)]);
    terms[term].emplace_back(block->part(box)).scale *= weight;
  }
  Cell cell{std::move(box)};
  for (auto& [term, replicas] : terms) cell.terms.push_back(std::move(replicas));
  return cell;
}

bool TensorView::complete() const {
  Index covered = 0;
  for (const Cell& cell : cells_) covered += cell.box.size();
  return covered == size();
}

Field TensorView::assemble(const std::function<const Block&(const std::vector<Block>&)>& pick) const {
  std::vector<Block> picked;
  for (const Cell& cell : cells_) {
    for (const auto& replicas : cell.terms) picked.push_back(pick(replicas));
  }
  const bool tiled = picked.size() == cells_.size() && complete();
  return {shape_, std::move(picked), tiled};
}

Field TensorView::copy(std::size_t k) const {
  return assemble([&](const std::vector<Block>& replicas) -> const Block& { return replicas[k % replicas.size()]; });
}

Field TensorView::copy_from_leaders(std::size_t k, const std::string& axis) const {
  return assemble([&](const std::vector<Block>& replicas) -> const Block& {
    const Block& own = replicas[k % replicas.size()];
    const auto peer = std::ranges::find(replicas, step_->leader(own.rank, {axis}), &Block::rank);
    return peer == replicas.end() ? own : *peer;
  });
}

std::vector<std::size_t> TensorView::distinct_copies() const {
  std::vector<bool> differs(copies_, false);
  for (const Cell& cell : cells_) {
    for (const auto& replicas : cell.terms) {
      for (std::size_t k = 1; k < replicas.size(); ++k) differs[k] = differs[k] || !identical(replicas[0], replicas[k]);
    }
  }
  std::vector<std::size_t> distinct{0};
  for (std::size_t k = 1; k < copies_; ++k) {
    if (differs[k]) distinct.push_back(k);
  }
  return distinct;
}

}  // namespace gradparity::capture
