// One tensor across the ranks: its shards fitted together, partial values combined, and every replica kept.
#pragma once

#include <vector>

#include "harness/capture/field.h"
#include "harness/capture/step.h"

namespace gradparity::capture {

// A region in which the same ranks hold every element. Its value is the sum of its terms, one per place on the
// partial axes, and each term lists its replicas by place. The weight of a mean is in their scales.
struct Cell {
  Box box;
  std::vector<std::vector<Block>> terms;
};

class TensorView {
 public:
  TensorView() = default;
  // The view refers to `step`, which must outlive it.
  TensorView(const Step& step, const std::string& key);
  TensorView(const Step& step, const std::string& key, Shape shape, std::vector<Block> blocks);

  // The same blocks, with the replicas along these axes added up instead.
  TensorView summed_over(const AxisNames& axes) const;

  const Step& step() const { return *step_; }
  const std::string& key() const { return key_; }
  const Shape& shape() const { return shape_; }
  Index size() const { return elements(shape_); }
  const std::vector<Cell>& cells() const { return cells_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  const std::vector<Piece>& pieces() const { return step_->pieces(key_); }
  bool complete() const;  // some rank holds each element

  // Copy k takes the k-th replica of every term, so the copies together show every replica.
  std::size_t copies() const { return copies_; }
  Field copy(std::size_t k) const;

  // Copy k with each replica replaced by its peer at index 0 of `axis`: equal to it if replicas agree along the axis.
  Field copy_from_leaders(std::size_t k, const std::string& axis) const;

  // Copy 0, and those that differ from it in any bit.
  std::vector<std::size_t> distinct_copies() const;

 private:
  void arrange();
  Cell cell_of(Box box, std::vector<const Block*>& holders) const;
  Field assemble(const std::function<const Block&(const std::vector<Block>&)>& pick) const;

  const Step* step_ = nullptr;
  std::string key_;
  Shape shape_;
  std::vector<Block> blocks_;
  AxisNames summed_;  // beside the blocks' own partial axes
  std::vector<Cell> cells_;
  std::size_t copies_ = 1;
};

}  // namespace gradparity::capture
