#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <cmath>
#include <random>

#include "harness/noise/model.h"

using namespace gradparity;
using namespace noise;
using Catch::Matchers::WithinRel;

namespace {

const Rounding kBf16{.compute = 0x1p-8}, kFp32{.compute = 0x1p-24};
const Typical kTypical{.tensors = 20, .magnitude = 1, .noise = 0.01};

}  // namespace

TEST_CASE("the quantiles are those of the tables") {
  CHECK_THAT(normal_quantile(0.025), WithinRel(1.959964, 1e-6));
  CHECK_THAT(normal_quantile(1e-9), WithinRel(5.997807, 1e-6));
  // The 99.9% points of chi-squared with 10 and 100 degrees of freedom.
  CHECK_THAT(root_mean_square_quantile(10, normal_quantile(1e-3)), WithinRel(std::sqrt(2.9588), 5e-3));
  CHECK_THAT(root_mean_square_quantile(100, normal_quantile(1e-3)), WithinRel(std::sqrt(1.49449), 1e-3));
}

TEST_CASE("where nothing is measured, the limits are the manual's") {
  for (const auto& [roundoff, roundings] :
       {std::pair(0x1p-8, 32.0), std::pair(0x1p-11, 64.0), std::pair(0x1p-24, 2048.0), std::pair(0x1p-53, 32768.0)}) {
    CHECK_THAT(NoiseModel::assumed(roundoff).limit, WithinRel(roundings * roundoff, 0.01));
  }
}

TEST_CASE("two samples of one normal error stay within the limit, and eight times that error does not") {
  std::mt19937 random(0);
  std::normal_distribution<double> normal(0, 0.01);
  const NoiseModel model(kBf16, 0, kTypical);
  for (Index elements : {1, 2, 8, 64}) {
    const auto draw = [&] {
      double length = 0;
      for (Index i = 0; i < elements; ++i) length = std::hypot(length, normal(random));
      return length;
    };
    int alarms = 0, caught = 0;
    for (int trial = 0; trial < 2000; ++trial) {
      const double limit = model.tensor({elements, std::sqrt(elements), draw()}).limit;
      alarms += draw() > limit ? 1 : 0;
      caught += 8 * draw() > limit ? 1 : 0;
    }
    CAPTURE(elements);
    CHECK(alarms == 0);
    CHECK(caught > (elements < 64 ? 200 : 1990));
  }
}

TEST_CASE("a small tensor whose noise is well measured keeps a bound of its own size") {
  const NoiseModel model(kBf16, 0, kTypical);
  CHECK(model.tensor({1024, 1e-3, 2e-5}).limit < 0.1 * 1e-3);
  // One number's noise can be small by luck, and residue has no size to go by.
  CHECK(model.tensor({1, 1e-3, 2e-5}).limit > 1e-2);
  CHECK(model.tensor({1024, 1e-9, 2e-5}).limit > 1e-2);
}

TEST_CASE("a part's limit shrinks with its share, and never passes the tensor's") {
  const NoiseModel model(kBf16, 0, kTypical);
  const Observation whole{65536, 256, 2.56};
  const double all = model.tensor(whole).limit, sixty_fourth = model.part({1024, 32, 0.32}, whole, 1280).limit;
  CHECK(model.part(whole, whole, 20).limit == all);
  CHECK((sixty_fourth > all / 8 && sixty_fourth < all / 4));
  CHECK(model.part({1024, 32, 2.5}, whole, 1280).limit > 4 * sixty_fourth);
}

TEST_CASE("more tensors share the false-alarm rate, so each gets a wider limit") {
  const Observation seen{4, 2, 1e-6};
  CHECK(NoiseModel(kFp32, 0, {.tensors = 64}).tensor(seen).limit >
        NoiseModel(kFp32, 0, {.tensors = 2}).tensor(seen).limit);
}

TEST_CASE("a truth shows ill-conditioned tokens that two runs with shared roundings hide") {
  const NoiseModel model(kBf16, 0, kTypical);
  const double usual = NoiseModel::assumed(0x1p-8, kTypical.tensors).expected, terms = 252;
  CHECK(model.conceivable_factor(usual, usual, terms) == 0);
  CHECK_THAT(model.conceivable_factor(usual, 2 * usual, terms), WithinRel(usual / 2, 1e-9));
  CHECK_THAT(model.conceivable_factor(2 * usual, usual, terms), WithinRel(usual, 1e-9));
  // However noisy the runs are, a factor that is most of their distance is a fault.
  CHECK(model.conceivable_factor(usual / 10, 100 * usual, terms) < usual / 10);
}

TEST_CASE("a norm's shortfall widens its limit on that side alone") {
  const NormLimits limits = NoiseModel::norm(DType::fp32, 525e6, 0.09);
  CHECK(limits.below > 0.09);
  CHECK(limits.above < 1e-3);
}
