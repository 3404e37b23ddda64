#include <cstring>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {
namespace {

constexpr Index kStretch = 16384;  // elements; those of a few fields fit the second-level cache
constexpr Index kBytes = 2;

// In place where one block has them all in a row, and otherwise put together in `spare`.
const std::byte* bytes_of(const Field& field, Range range, std::vector<std::byte>& spare) {
  const std::byte* start = nullptr;
  field.for_each_run(range, [&](const capture::Run& run) {
    if (run.count < range.size()) {
      spare.resize(kStretch * kBytes);
      std::memcpy(spare.data() + (run.start - range.begin) * kBytes, run.data, run.count * kBytes);
    }
    start = run.count < range.size() ? spare.data() : run.data;
  });
  return start;
}

// Squares below fp32's range are lost. Beside a peak of this size they would not have counted.
bool is_exact(const Moments& sums) {
  constexpr double kLeast = 1e-14;
  const auto holds = [](double peak) { return peak == 0 || peak >= kLeast; };
  const bool a_holds = sums.peak_d == 0 || sums.aa >= kLeast * kLeast;
  return std::isfinite(sums.aa + sums.bb + sums.dd) && holds(sums.peak_b) && holds(sums.peak_d) && a_holds;
}

}  // namespace

bool all_plain_bf16(const Fields& fields) {
  const auto plain = [](const capture::Block& block) { return block.dtype == DType::bf16 && block.scale == 1; };
  return std::ranges::all_of(
      fields, [&](const Field* field) { return field->tiled() && std::ranges::all_of(field->blocks(), plain); });
}

bool add_bf16_moments(const Fields& fields, Range range, const std::vector<Pair>& pairs, Slots& sums) {
  std::vector<std::vector<std::byte>> spares(fields.size());
  std::vector<const std::byte*> values(fields.size());
  std::vector<Moments> found(pairs.size());
  for (Index begin = range.begin; begin < range.end; begin += kStretch) {
    const Range stretch{begin, std::min(range.end, begin + kStretch)};
    for (std::size_t f = 0; f < fields.size(); ++f) values[f] = bytes_of(*fields[f], stretch, spares[f]);
    for (std::size_t p = 0; p < pairs.size(); ++p)
      found[p] += moments_of_bf16(values[pairs[p].a], values[pairs[p].b], stretch.size());
  }
  if (!std::ranges::all_of(found, is_exact)) return false;
  for (std::size_t p = 0; p < pairs.size(); ++p) sums.moments.at(pairs[p].slot) += found[p];
  return true;
}

}  // namespace gradparity::compare
