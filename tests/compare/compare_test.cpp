#include <catch2/catch_test_macros.hpp>

#include "harness/compare/bits.h"
#include "harness/compare/measure.h"
#include "harness/compare/viewed_tensor.h"
#include "tests/capture/records.h"

using namespace gradparity;
using namespace compare;
using namespace tests;

namespace {

struct Vector {
  explicit Vector(const std::vector<double>& values, DType dtype = DType::fp32)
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
      const Moments sums = measure(Vector(a, dtype).field * -0.5, Vector(b).field);
      CAPTURE(name_of(dtype), count);
      CHECK((near(sums.aa, aa, aa) && near(sums.bb, bb, bb) && near(sums.ab, ab, aa + bb)));
      CHECK((near(sums.dd, dd, dd) && near(sums.peak_d, peak, peak)));
    }
  }
}

TEST_CASE("one rounding is resolved in a long tensor") {
  std::vector<double> values(5000, 1.0);
  const Vector ones(values, DType::fp64);
  values[4321] += 0x1p-52;
  CHECK(measure(Vector(values, DType::fp64).field, ones.field).distance() == 0x1p-52);
}

TEST_CASE("norms, and sums of fields") {
  const Vector tensor({3, -4});
  CHECK(norm(tensor.field, 2) == 5);
  CHECK(norm(tensor.field, 1) == 7);
  CHECK(norm(tensor.field + tensor.field * 2, HUGE_VAL) == 12);
}

TEST_CASE("an infinity that both have is a mask") {
  const Vector masked({1, -HUGE_VAL, 2}), broken({1, -HUGE_VAL, NAN});
  CHECK(measure(masked.field, masked.field).aa == 5);
  CHECK(find_non_finite(masked.field)->at == 1);
  CHECK_FALSE(find_non_finite(masked.field, &masked.field));
  CHECK(find_non_finite(broken.field, &masked.field)->at == 2);
  CHECK(find_non_finite(broken.field)->rank == 3);
}

TEST_CASE("low bits tell which type values went through") {
  CHECK(sample(Vector({0, 1, 0, NAN}).field, true).values == std::vector{1.0});
  std::vector<double> narrow = normal(500, 0, DType::bf16);
  CHECK(count_exact(narrow, DType::bf16) == 500);
  CHECK(count_exact(normal(500, 0), DType::bf16) == 0);
  for (double& value : narrow) value = round_to(DType::fp32, value / 3);
  CHECK(count_exact(narrow, DType::bf16, 3, DType::fp32) == 500);
  const GridCount grid = count_on_fp16_grid({0x3p-24, 0x3p-25, 1}, DType::fp32);
  CHECK((grid.small == 2 && grid.on_grid == 1));
}

TEST_CASE("bf16 sums in fp32 agree with those in fp64, or are left to them") {
  const auto sums_of = [](const std::vector<double>& a, const std::vector<double>& b) -> std::optional<Moments> {
    const Vector x(a, DType::bf16), y(b, DType::bf16);
    REQUIRE(all_plain_bf16({&x.field, &y.field}));
    Slots sums;
    if (!add_bf16_moments({&x.field, &y.field}, {0, x.field.size()}, {{0, 0, 1}}, sums)) return std::nullopt;
    const Moments exact = measure(x.field, y.field);
    for (const auto part : {&Moments::aa, &Moments::bb, &Moments::dd, &Moments::peak_d, &Moments::peak_b})
      CHECK(std::abs(sums[0].*part - exact.*part) <= 1e-6 * exact.*part);
    CHECK(std::abs(sums[0].ab - exact.ab) <= 1e-6 * exact.norm() * exact.baseline());
    return sums[0];
  };
  for (Index count : {1, 2, 15, 17, 1025, 40001}) CHECK(sums_of(normal(count, 1), normal(count, 2)));
  CHECK(sums_of({0, 0, 0}, {0, 0, 0}));
  for (double odd : {1e-30, 1e30, HUGE_VAL, std::nan("")}) {
    CHECK(!sums_of({odd, 0}, {0, 0}));
    CHECK(!sums_of({0, 0}, {0, odd}));
  }
  CHECK(!sums_of({1, 1e-30}, {1, 0}));
  const Vector plain({1}, DType::bf16);
  const Field scaled = plain.field * 2;
  CHECK(!all_plain_bf16({&plain.field, &scaled}));
}
