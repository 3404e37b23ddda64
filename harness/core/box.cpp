#include "harness/core/box.h"

#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace gradparity::inline core {

Index elements(const Shape& shape) {
  Index count = 1;
  for (Index size : shape) count *= size;
  return count;
}

std::optional<Index> checked_elements(const Shape& shape) {
  constexpr Index kMost = Index{1} << 56;
  Index count = 1;
  for (Index size : shape) {
    if (size < 0 || size > kMost / count) return std::nullopt;
    count *= std::max<Index>(size, 1);
  }
  return elements(shape);
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * std::max<Index>(shape[d], 1);
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Range chunk(Index total, Index parts, Index index) {
  const Index size = (total + parts - 1) / parts;
  return {std::min(total, size * index), std::min(total, size * (index + 1))};
}

Range balanced(Index total, Index parts, Index index) {
  const auto start = [&](Index i) { return i * (total / parts) + std::min(i, total % parts); };
  return {start(index), start(index + 1)};
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  const auto end = [&](std::size_t d) { return std::min(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]); };
  for (std::size_t d = 0; d < a.offset.size(); ++d) {
    if (end(d) <= std::max(a.offset[d], b.offset[d])) return std::nullopt;
  }
  Box both = a;
  for (std::size_t d = 0; d < a.offset.size(); ++d) {
    both.offset[d] = std::max(a.offset[d], b.offset[d]);
    both.extent[d] = end(d) - both.offset[d];
  }
  return both;
}

std::vector<Box> subtract(Box a, const Box& b) {
  const auto both = intersect(a, b);
  if (!both) return {a};
  std::vector<Box> rest;
  for (std::size_t d = 0; d < a.offset.size(); ++d) {
    Box before = a, after = a;
    before.extent[d] = both->offset[d] - a.offset[d];
    after.offset[d] = both->offset[d] + both->extent[d];
    after.extent[d] = a.offset[d] + a.extent[d] - after.offset[d];
    if (before.extent[d] > 0) rest.push_back(before);
    if (after.extent[d] > 0) rest.push_back(after);
    a.offset[d] = both->offset[d];
    a.extent[d] = both->extent[d];
  }
  return rest;
}

std::vector<Box> boxes_of(const Box& box, Range flat) {
  if (flat.size() <= 0) return {};
  if (flat.size() == box.size()) return {1, box};
  const Shape strides = strides_of(box.extent);
  std::vector<Box> boxes;
  for (Index at = flat.begin; at < flat.end; at += boxes.back().size()) {
    // Take whole slices of the outermost dimension at whose boundary we stand.
    std::size_t cut = 0;
    while (at % strides[cut] != 0 || flat.end - at < strides[cut]) ++cut;
    const Shape place = unravel(at, box.extent);
    Box part = box;
    for (std::size_t d = 0; d <= cut; ++d) {
      part.offset[d] += place[d];
      part.extent[d] = 1;
    }
    part.extent[cut] = std::min(box.extent[cut] - place[cut], (flat.end - at) / strides[cut]);
    boxes.push_back(std::move(part));
  }
  return boxes;
}

Range span_of(const Box& box, const Shape& strides) {
  Range span{0, 1};
  for (std::size_t d = 0; d < strides.size(); ++d) {
    span.begin += box.offset[d] * strides[d];
    span.end += (box.offset[d] + box.extent[d] - 1) * strides[d];
  }
  return span;
}

Shape unravel(Index flat, const Shape& shape) {
  Shape place(shape.size());
  for (std::size_t d = shape.size(); d-- > 0;) {
    place[d] = flat % shape[d];
    flat /= shape[d];
  }
  return place;
}

}  // namespace gradparity::inline core
