// A whole tensor as a sum of stored blocks, read in place. Hypotheses such as "twice the reference" are fields too.
#pragma once

#include <functional>
#include <vector>

#include "harness/capture/record.h"

namespace gradparity::capture {

// Stored values, and the non-empty part of a tensor that they fill.
struct Block {
  Box box;
  const std::byte* data = nullptr;  // the box's first element
  Shape strides;                    // of the stored values, in elements; the last is 1
  DType dtype = DType::fp32;
  double scale = 1;
  int rank = 0;
  const PartialAxes* partial = nullptr;  // its entry's
  const Entry* sketched = nullptr;       // its entry, if that has a sketch; then it has no data and no strides

  Block part(const Box& inside) const;
};

// The blocks of an entry: one for a box, a few for a flat range.
std::vector<Block> blocks_of(const Entry& entry, int rank);

// Whether two blocks of one extent hold the same bytes.
bool identical(const Block& a, const Block& b);

// Consecutive elements of the flattened tensor, all from one block.
struct Run {
  Index start, count;
  const std::byte* data;
  const Block& block;
};

class Field {
 public:
  Field() = default;
  // Blocks that overlap add up, and what none covers is zero. `tiled` promises that neither happens. Throws
  // InputError for a sketched block.
  Field(Shape shape, std::vector<Block> blocks, bool tiled = false);

  const Shape& shape() const { return shape_; }
  Index size() const { return elements(shape_); }
  bool tiled() const { return tiled_; }
  const std::vector<Block>& blocks() const { return blocks_; }

  void for_each_run(Range flat, const std::function<void(const Run&)>& visit) const;

  Field crop(const Box& box) const;  // its shape is the box's extent
  Field operator*(double factor) const;
  Field operator+(const Field& other) const;

 private:
  Shape shape_, strides_;
  std::vector<Block> blocks_;  // by where they start
  std::vector<Range> reach_;   // where each starts, and the furthest end up to it
  bool tiled_ = false;
};

}  // namespace gradparity::capture
