#include <cmath>
#include <fmt/format.h>
#include <numeric>

#include "harness/capture/header_fields.h"
#include "harness/capture/sketch.h"

namespace gradparity::capture {
namespace {

constexpr std::string_view kRemedy = "record or sketch the capture again";

// A sum of squares may overflow.
double read_sum(const Value& value) {
  return value.is_string() && value.text() == "inf" ? HUGE_VAL : value.number(0, std::numeric_limits<double>::max());
}

Json describe_sum(double sum) { return std::isinf(sum) ? Json("inf") : Json(sum); }

}  // namespace

Json describe_sketching() { return {{"size", kBuckets}, {"samples", kSamples}, {"seed", 0}}; }

void check_sketching(const Value& field) {
  if (!field) field.refuse(fmt::format("missing, though the file has sketches; {}", kRemedy));
  const Json known = describe_sketching();
  for (const auto& [name, value] : known.items()) {
    const Index given = field[name].integer(0);
    if (given == value.get<Index>()) continue;
    field[name].refuse(fmt::format("is {}, but sketches compare only if it is {}; {}", given, dump(value), kRemedy));
  }
}

Json describe_sketch(const Entry& entry) {
  const Sketch& sketch = *entry.sketch;
  return {{"dtype", name_of(entry.stored.dtype)},
          {"shape", entry.stored.shape},
          {"squares", describe_sum(sketch.squares)},
          {"absolutes", describe_sum(sketch.absolutes)},
          {"peak", sketch.peak},
          {"nans", sketch.nans},
          {"infinities", sketch.infinities}};
}

void read_sketch(const Value& field, Entry& entry) {
  const auto dtype = parse_dtype(field["dtype"].text());
  if (!dtype) field["dtype"].refuse("unknown; give the type of the values that were sketched, such as bf16");
  entry.sketch = std::make_shared<const Sketch>(
      Sketch{std::move(entry.stored), read_sum(field["squares"]), read_sum(field["absolutes"]),
             field["peak"].number(0, std::numeric_limits<double>::max()), field["nans"].integer(0, Index{1} << 56),
             field["infinities"].integer(0, Index{1} << 56)});
  entry.stored = {*dtype, field["shape"].shape()};
  if (entry.stored.size() == 0) field["shape"].refuse("has no elements; leave the entry out");
}

void check_sketch(const Value& field, const Entry& entry, std::optional<Index> terms) {
  const Sketch& sketch = *entry.sketch;
  if (!terms && !is_for_sketching(entry)) {
    field.refuse(fmt::format("{} may not be sketched; store inputs, scalars and tensors of up to {} elements whole",
                             entry.key, kBuckets));
  }
  if (entry.row_dim && entry.stored.shape[*entry.row_dim] != 1)
    field["shape"].refuse("has several rows; give each row an entry of its own");
  const Index count = kBuckets + (terms ? 0 : std::ssize(samples_in(entry)) + std::min(kHead, entry.stored.size()));
  const Stored& values = sketch.values;
  if ((values.dtype != DType::fp32 && values.dtype != DType::fp64) ||
      !std::ranges::equal(values.shape, std::array{count})) {
    field.refuse(fmt::format("{} is stored as {} {}, but its sketch has the size {} in fp32 or fp64; {}", entry.key,
                             to_string(values.shape), name_of(values.dtype), count, kRemedy));
  }

  // Generous limits: they are to notice damage, and must hold for any real block.
  constexpr double kSlack = 1.001, kMostGain = 64, kLeastSquared = 1e-140, kMostSquared = 1e140;
  const double all = static_cast<double>(entry.stored.size()) * static_cast<double>(terms.value_or(1));
  const double peak = sketch.peak, most = kSlack * all * peak;
  const auto between = [&](const char* name, double value, double least, double largest) {
    if (value * kSlack >= least && value <= largest) return;
    field[name].refuse(
        fmt::format("{:g} cannot be right for {} values whose peak is {:g}; {}", value, all, peak, kRemedy));
  };
  between("absolutes", sketch.absolutes, peak, most);
  between("nans", static_cast<double>(sketch.nans), 0, all);
  between("infinities", static_cast<double>(sketch.infinities), 0, all);
  const bool can_square = peak == 0 || (peak > kLeastSquared && peak < kMostSquared);
  if (can_square) between("squares", sketch.squares, peak * peak, kSlack * peak * sketch.absolutes);

  Buckets buckets{};
  add_buckets(values, 1, buckets);
  const double factor = can_square ? 1 : 0;  // either leaves a NaN or an infinity to be seen
  const double energy = std::transform_reduce(buckets.begin(), buckets.end(), 0.0, std::plus{},
                                              [&](double bucket) { return factor * bucket * bucket; });
  bool sound = energy <= kMostGain * static_cast<double>(terms.value_or(1)) * sketch.squares;
  for (Index i = kBuckets; i < count; ++i) sound = sound && std::abs(values[i]) <= kSlack * peak;
  if (!sound) field.refuse(fmt::format("the stored numbers of {} do not fit its statistics; {}", entry.key, kRemedy));
}

}  // namespace gradparity::capture
