// Statistics of fields in one pass, a few thousand elements at a time. Results do not depend on the thread count.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "harness/capture/field.h"
#include "harness/compare/kernel.h"
#include "harness/core/parallel.h"

namespace gradparity::compare {

using capture::Field;
using Fields = std::vector<const Field*>;

// The same stretch of several fields: values[f][i] is element start + i of field f.
struct Window {
  Index start;
  std::size_t count;
  std::span<double* const> values;
};

constexpr Index kTaskElements = Index{1} << 18;

// Reads one range of fields of one shape, window by window.
void read_windows(const Fields& fields, Range range, const std::function<void(const Window&)>& visit);

// Folds `visit(range, sums)` over this many elements. Tasks are fixed ranges whose sums are added in order.
template <class Sums, class Visit>
Sums fold_ranges(Index size, const Visit& visit) {
  std::vector<Sums> parts((size + kTaskElements - 1) / kTaskElements);
  parallel_for(parts.size(), [&](std::size_t task) {
    const Index begin = static_cast<Index>(task) * kTaskElements;
    Sums sums{};
    visit(Range{begin, std::min(size, begin + kTaskElements)}, sums);
    parts[task] = sums;
  });
  Sums total{};
  for (const Sums& part : parts) total += part;
  return total;
}

// Likewise `visit(window, sums)` over the fields.
template <class Sums, class Visit>
Sums fold(const Fields& fields, const Visit& visit) {
  return fold_ranges<Sums>(fields.front()->size(), [&](Range range, Sums& sums) {
    read_windows(fields, range, [&](const Window& window) { visit(window, sums); });
  });
}

// The moments of one window. Where both hold the same infinity, as masks do, that element is left out.
Moments moments_in(const Window& window, std::size_t a, std::size_t b);

Moments measure(const Field& a, const Field& b);

std::vector<double> read(const Field& field, Range range);

double norm(const Field& field, double type);  // any p-norm, or the largest magnitude for an infinite `type`

struct NonFinite {
  Index at;  // in the flattened tensor; -1 where only a sketch is known
  double value;
  int rank;
};

// The first NaN or infinity. An infinity that `expected` has too does not count.
std::optional<NonFinite> find_non_finite(const Field& field, const Field* expected = nullptr);

}  // namespace gradparity::compare
