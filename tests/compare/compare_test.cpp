#include <catch2/catch_test_macros.hpp>

#include "harness/compare/bits.h"
#include "harness/compare/measure.h"
#include "tests/capture/records.h"

using namespace gradparity;
using namespace compare;
using namespace tests;

namespace {

struct Tensor {
  explicit Tensor(const std::vector<double>& values, DType dtype = DType::fp32)
      : entry(capture::Entry::whole("grad/w", stored({std::ssize(values)}, values, dtype))),
        field(entry.shape, capture::blocks_of(entry, 3), true) {}

  capture::Entry entry;
  Field field;
};

bool near(double value, long double exact, long double size) { return std::abs(value - exact) <= 1e-13 * size; }

}  // namespace

TEST_CASE("the kernel agrees with long double, for every dtype and length") {
  for (DType dtype : {DType::fp64, DType::fp32, DType::bf16, DType::fp16}) {
    for (Index count : {Index{1}, Index{7}, Index{16}, Index{1025}, dtype == DType::fp32 ? kTaskElements + 3 : 33}) {
      const auto a = normal(count, 1, dtype), b = normal(count, 2);
      long double aa = 0, bb = 0, ab = 0, dd = 0, peak = 0;
      for (Index i = 0; i < count; ++i) {
        const long double x = -0.5L * a[i], y = b[i];
        aa += x * x;
        bb += y * y;
        ab += x * y;
        dd += (x - y) * (x - y);
        peak = std::max(peak, std::abs(x - y));
      }
      const Moments sums = measure(Tensor(a, dtype).field * -0.5, Tensor(b).field);
      CAPTURE(name_of(dtype), count);
      CHECK((near(sums.aa, aa, aa) && near(sums.bb, bb, bb) && near(sums.ab, ab, aa + bb)));
      CHECK((near(sums.dd, dd, dd) && near(sums.peak_d, peak, peak)));
    }
  }
}

TEST_CASE("one rounding is resolved in a long tensor") {
  std::vector<double> values(5000, 1.0);
  const Tensor ones(values, DType::fp64);
  values[4321] += 0x1p-52;
  CHECK(measure(Tensor(values, DType::fp64).field, ones.field).distance() == 0x1p-52);
}

TEST_CASE("norms, and sums of fields") {
  const Tensor tensor({3, -4});
  CHECK(norm(tensor.field, 2) == 5);
  CHECK(norm(tensor.field, 1) == 7);
  CHECK(norm(tensor.field + tensor.field * 2, HUGE_VAL) == 12);
}

TEST_CASE("an infinity that both have is a mask") {
  const Tensor masked({1, -HUGE_VAL, 2}), broken({1, -HUGE_VAL, NAN});
  CHECK(measure(masked.field, masked.field).aa == 5);
  CHECK(find_non_finite(masked.field)->at == 1);
  CHECK_FALSE(find_non_finite(masked.field, &masked.field));
  CHECK(find_non_finite(broken.field, &masked.field)->at == 2);
  CHECK(find_non_finite(broken.field)->rank == 3);
}

TEST_CASE("low bits tell which type values went through") {
  CHECK(sample(Tensor({0, 1, 0, NAN}).field, true).values == std::vector{1.0});
  std::vector<double> narrow = normal(500, 0, DType::bf16);
  CHECK(count_exact(narrow, DType::bf16) == 500);
  CHECK(count_exact(normal(500, 0), DType::bf16) == 0);
  for (double& value : narrow) value = round_to(DType::fp32, value / 3);
  CHECK(count_exact(narrow, DType::bf16, 3, DType::fp32) == 500);
  const GridCount grid = count_on_fp16_grid({0x3p-24, 0x3p-25, 1}, DType::fp32);
  CHECK((grid.small == 2 && grid.on_grid == 1));
}
