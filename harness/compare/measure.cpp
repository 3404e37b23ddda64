#include "harness/compare/measure.h"

#include <algorithm>
#include <cmath>

namespace gradparity::compare {
namespace {

// Two windows of doubles fit the first-level cache.
constexpr Index kWindowElements = 1024;

void read_into(const Field& field, Range range, double* out) {
  if (!field.tiled()) std::fill_n(out, range.size(), 0.0);
  struct Target {
    double* out;
    Index start;
    bool add;
  } const target{out, range.begin, !field.tiled()};
  // One captured reference keeps std::function off the heap.
  field.for_each_run(range, [&target](const capture::Run& run) {
    widen(run.data, run.block.dtype, run.count, run.block.scale, target.add, target.out + (run.start - target.start));
  });
}

}  // namespace

void read_windows(const Fields& fields, Range range, const std::function<void(const Window&)>& visit) {
  const Index width = std::min(kWindowElements, range.size());
  std::vector<double> storage(fields.size() * width + 8);
  void* start = storage.data();
  std::size_t space = storage.size() * sizeof(double);
  auto* aligned = static_cast<double*>(std::align(64, fields.size() * width * sizeof(double), start, space));
  std::vector<double*> values(fields.size());
  for (std::size_t f = 0; f < fields.size(); ++f) values[f] = aligned + f * width;
  for (Index begin = range.begin; begin < range.end; begin += width) {
    const Range window{begin, std::min(range.end, begin + width)};
    for (std::size_t f = 0; f < fields.size(); ++f) read_into(*fields[f], window, values[f]);
    visit({begin, static_cast<std::size_t>(window.size()), values});
  }
}

Moments moments_in(const Window& window, std::size_t a, std::size_t b) {
  const Moments plain = moments_of(window.values[a], window.values[b], window.count);
  if (std::isfinite(plain.aa + plain.bb)) return plain;
  std::vector<double> x(window.values[a], window.values[a] + window.count);
  std::vector<double> y(window.values[b], window.values[b] + window.count);
  for (std::size_t i = 0; i < window.count; ++i) {
    if (std::isinf(x[i]) && x[i] == y[i]) x[i] = y[i] = 0;
  }
  return moments_of(x.data(), y.data(), window.count);
}

Moments measure(const Field& a, const Field& b) {
  return fold<Moments>({&a, &b}, [](const Window& window, Moments& sums) { sums += moments_in(window, 0, 1); });
}

std::vector<double> read(const Field& field, Range range) {
  std::vector<double> values(range.size());
  read_into(field, range, values.data());
  return values;
}

double norm(const Field& field, double type) {
  if (type == 2 || std::isinf(type)) {
    const auto sums = fold<Moments>({&field}, [](const Window& window, Moments& total) {
      total += moments_of(window.values[0], window.values[0], window.count);
    });
    return type == 2 ? sums.norm() : sums.peak_b;
  }
  const auto powers = fold<double>({&field}, [&](const Window& window, double& total) {
    for (std::size_t i = 0; i < window.count; ++i) total += std::pow(std::abs(window.values[0][i]), type);
  });
  return std::pow(powers, 1 / type);
}

std::optional<NonFinite> find_non_finite(const Field& field, const Field* expected) {
  std::optional<NonFinite> found;
  const Fields fields{&field, expected != nullptr ? expected : &field};
  for (Index begin = 0; begin < field.size() && !found; begin += kTaskElements) {
    read_windows(fields, {begin, std::min(field.size(), begin + kTaskElements)}, [&](const Window& window) {
      for (std::size_t i = 0; i < window.count && !found; ++i) {
        const double value = window.values[0][i];
        if (std::isfinite(value) || (expected != nullptr && value == window.values[1][i])) continue;
        found = NonFinite{window.start + static_cast<Index>(i), value, -1};
      }
    });
  }
  if (!found) return found;
  field.for_each_run({found->at, found->at + 1}, [&](const capture::Run& run) {
    if (found->rank < 0 || !std::isfinite(load(run.data, run.block.dtype))) found->rank = run.block.rank;
  });
  return found;
}

}  // namespace gradparity::compare
