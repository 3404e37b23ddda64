#include <algorithm>
#include <cmath>

#include "harness/noise/model.h"

namespace gradparity::noise {
namespace {

using capture::Kind;

constexpr double kTf32 = 0x1p-11;

// Float8 rounds to 2^-4 at the products' inputs alone, and each product averages over many such errors.
constexpr double kFloat8 = 0x1p-6;

DType gradient_dtype(const capture::Step& step) {
  std::optional<DType> narrowest;
  for (const std::string& key : step.keys(Kind::grad)) {
    if (!narrowest || narrower(step.dtype(key), *narrowest)) narrowest = step.dtype(key);
  }
  return narrowest.value_or(DType::fp64);
}

double roundoff(std::optional<DType> type) { return type ? unit_roundoff(*type) : 0; }

}  // namespace

DType compute_dtype(const capture::Step& step) {
  const auto declared = step.first().precision.compute;
  return declared ? *declared : gradient_dtype(step);
}

Rounding rounding_of(const capture::Step& step) {
  const capture::Precision& intended = step.first().precision;
  const DType compute = compute_dtype(step);
  // TF32 is a way to multiply fp32 matrices, and touches no other type. A floor has no such products.
  const auto products = [&](std::optional<DType> type) {
    return intended.tf32 && type == DType::fp32 ? kTf32 : roundoff(type);
  };
  // In fp64 no value is near enough to a float8 tie for two runs to round it differently.
  const bool float8 = intended.float8 && compute != DType::fp64;
  Rounding rounding{.compute = std::max({products(compute), roundoff(intended.floor), float8 ? kFloat8 : 0}),
                    .flips = float8};
  double sum = std::max({roundoff(intended.reduce), roundoff(intended.accumulate), roundoff(gradient_dtype(step))});
  for (const capture::PrecisionOverride& item : intended.overrides) {
    rounding.compute = std::max(rounding.compute, products(item.compute));
    sum = std::max({sum, roundoff(item.reduce), roundoff(item.master)});
  }
  const std::string losses = key_of(Kind::microbatch_loss);
  const Index microbatches = step.has(losses) ? step.pieces(losses)[0].entry->stored.size() : 1;
  rounding.sum = sum * std::sqrt(step.mesh().size(&Axis::splits_tokens) + static_cast<double>(microbatches));
  return rounding;
}

Rounding Rounding::between_runs() const {
  return same_bits ? Rounding{std::min(compute, unit_roundoff(DType::fp32)), sum} : *this;
}

Rounding coarser(const Rounding& a, const Rounding& b) {
  return {std::max(a.compute, b.compute), std::max(a.sum, b.sum), a.flips || b.flips};
}

}  // namespace gradparity::noise
