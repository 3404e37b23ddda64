// Shapes, and the geometry of rectangular parts of a tensor.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradparity::inline core {

using Index = std::int64_t;
using Shape = std::vector<Index>;

Index elements(const Shape& shape);

// The number of elements, or nothing if a size is negative or the product of the non-zero sizes passes 2^56.
std::optional<Index> checked_elements(const Shape& shape);

Shape strides_of(const Shape& shape);  // row-major, in elements
std::string to_string(const Shape& shape);

// A half-open interval.
struct Range {
  Index begin = 0, end = 0;
  Index size() const { return end - begin; }
  auto operator<=>(const Range&) const = default;
};

// Part `index` of `total` things cut as PyTorch's chunk does: equal parts first, so the last may be short or empty.
Range chunk(Index total, Index parts, Index index);

// Part `index` of `total` things cut into parts whose sizes differ by at most one.
Range balanced(Index total, Index parts, Index index);

struct Box {
  Shape offset, extent;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
  Index size() const { return elements(extent); }
  auto operator<=>(const Box&) const = default;
};

std::optional<Box> intersect(const Box& a, const Box& b);

// Disjoint boxes that cover what `a` has and `b` lacks.
std::vector<Box> subtract(Box a, const Box& b);

// The boxes that make up a range of the row-major flattened `box`, in order. Each is contiguous in that range.
std::vector<Box> boxes_of(const Box& box, Range flat);

// From the first to one past the last element of a non-empty `box`, in a flattened tensor with these strides.
Range span_of(const Box& box, const Shape& strides);

// The coordinates of a flat index.
Shape unravel(Index flat, const Shape& shape);

}  // namespace gradparity::inline core
