#include "harness/capture/field.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "harness/core/error.h"

namespace gradparity::capture {
namespace {

// Visits the runs of one block that fall in a flat range.
struct Walk {
  const Block& block;
  const Shape& strides;
  Range wanted;
  const std::function<void(const Run&)>& visit;
  std::size_t inner;  // from this dimension inwards, the block is contiguous in the tensor and in storage

  void from(std::size_t d, Index base, const std::byte* data) const {
    const auto width = static_cast<Index>(size_of(block.dtype));
    if (strides.empty()) return visit({0, 1, data, block});
    const Index first = block.box.offset[d], last = first + block.box.extent[d], stride = strides[d];
    if (d == inner) {
      const Index start = base + first * stride;
      const Index begin = std::max(start, wanted.begin), end = std::min(base + last * stride, wanted.end);
      if (begin < end) visit({begin, end - begin, data + (begin - start) * width, block});
      return;
    }
    for (Index i = std::max(first, (wanted.begin - base) / stride); i < last && base + i * stride < wanted.end; ++i) {
      from(d + 1, base + i * stride, data + (i - first) * block.strides[d] * width);
    }
  }
};

bool same_bytes(const Block& a, const Block& b, std::size_t d, const std::byte* x, const std::byte* y) {
  const Shape& extent = a.box.extent;
  const std::size_t width = size_of(a.dtype);
  Index dense = 1;
  bool contiguous = true;
  for (std::size_t k = extent.size(); k-- > d; dense *= extent[k]) {
    contiguous = contiguous && (extent[k] == 1 || (a.strides[k] == dense && b.strides[k] == dense));
  }
  if (contiguous) return x == y || std::memcmp(x, y, dense * width) == 0;
  for (Index i = 0; i < extent[d]; ++i) {
    if (!same_bytes(a, b, d + 1, x + i * a.strides[d] * width, y + i * b.strides[d] * width)) return false;
  }
  return true;
}

void need_values(const Block& block) {
  if (block.sketched == nullptr) return;
  throw InputError("{} is stored as a sketch, so its values cannot be read; use a whole capture", block.sketched->key);
}

}  // namespace

Block Block::part(const Box& inside) const {
  Block cut = *this;
  cut.box = inside;
  for (std::size_t d = 0; d < strides.size(); ++d) {
    cut.data += (inside.offset[d] - box.offset[d]) * strides[d] * size_of(dtype);
  }
  return cut;
}

std::vector<Block> blocks_of(const Entry& entry, int rank) {
  std::vector<Block> blocks;
  if (entry.empty()) return blocks;
  const std::byte* data = entry.stored.data;
  const auto add = [&](Box box) {
    Block& block =
        blocks.emplace_back(Block{std::move(box), nullptr, {}, entry.stored.dtype, entry.scale, rank, &entry.partial});
    if (entry.sketch) {
      block.sketched = &entry;
      return;
    }
    block.strides = strides_of(block.box.extent);
    block.data = std::exchange(data, data + block.box.size() * size_of(block.dtype));
  };
  if (!entry.flat) add(entry.box);
  for (Box& box : boxes_of(entry.box, entry.flat.value_or(Range{}))) add(std::move(box));
  return blocks;
}

bool identical(const Block& a, const Block& b) {
  need_values(a);
  need_values(b);
  return a.dtype == b.dtype && a.scale == b.scale && same_bytes(a, b, 0, a.data, b.data);
}

Field::Field(Shape shape, std::vector<Block> blocks, bool tiled)
    : shape_(std::move(shape)), strides_(strides_of(shape_)), blocks_(std::move(blocks)), tiled_(tiled) {
  std::ranges::stable_sort(blocks_, {}, [](const Block& block) -> const Shape& { return block.box.offset; });
  Index furthest = 0;
  for (const Block& block : blocks_) {
    need_values(block);
    const Range span = span_of(block.box, strides_);
    furthest = std::max(furthest, span.end);
    reach_.push_back({span.begin, furthest});
  }
}

void Field::for_each_run(Range flat, const std::function<void(const Run&)>& visit) const {
  auto reach = std::ranges::upper_bound(reach_, flat.begin, {}, &Range::end);
  for (; reach != reach_.end() && reach->begin < flat.end; ++reach) {
    const Block& block = blocks_[reach - reach_.begin()];
    std::size_t inner = std::max<std::size_t>(shape_.size(), 1) - 1;
    while (inner > 0 && block.box.extent[inner] == shape_[inner] && block.strides[inner - 1] == strides_[inner - 1])
      --inner;
    Walk{block, strides_, flat, visit, inner}.from(0, 0, block.data);
  }
}

Field Field::crop(const Box& box) const {
  std::vector<Block> inside;
  const Range span = box.size() > 0 ? span_of(box, strides_) : Range{};
  auto reach = std::ranges::upper_bound(reach_, span.begin, {}, &Range::end);
  for (; reach != reach_.end() && reach->begin < span.end; ++reach) {
    const Block& block = blocks_[reach - reach_.begin()];
    const auto both = intersect(block.box, box);
    if (!both) continue;
    inside.push_back(block.part(*both));
    for (std::size_t d = 0; d < shape_.size(); ++d) inside.back().box.offset[d] -= box.offset[d];
  }
  return {box.extent, std::move(inside), tiled_};
}

Field Field::operator*(double factor) const {
  Field scaled = *this;
  for (Block& block : scaled.blocks_) block.scale *= factor;
  return scaled;
}

Field Field::operator+(const Field& other) const {
  std::vector<Block> both = blocks_;
  both.insert(both.end(), other.blocks_.begin(), other.blocks_.end());
  return {shape_, std::move(both)};
}

}  // namespace gradparity::capture
