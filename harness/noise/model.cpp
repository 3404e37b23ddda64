#include "harness/noise/model.h"

#include <algorithm>
#include <cmath>

#include "harness/capture/fold.h"
#include "harness/noise/margins.h"

namespace gradparity::noise {
namespace {

// The calibrated numbers. An error is its expected value times a log-normal factor, and a spread is the standard
// deviation of that factor's logarithm. The tails are heavier than the bulk suggests, since one ill-conditioned token
// can carry nearly all of an error, so the spreads are fitted to the tails.
struct Arithmetic {
  double roundoff;         // the finest of this class
  double roundings;        // the expected error where nothing is measured, in roundoffs
  double assumed_spread;   // of errors about that
  double measured_spread;  // of errors about the reference's own
};

// 16-bit products are summed in fp32, so only their inputs and outputs round; wide types round at every addition.
constexpr std::array<Arithmetic, 4> kArithmetics{
    {{0x1p-8, 5, 0.435, 0.325}, {0x1p-11, 6, 0.555, 0.325}, {0x1p-24, 12, 1.205, 0.65}, {0, 12, 1.855, 0.65}}};

// Of one rank's part about its share of the tensor's error, which is far from even over rows and columns.
constexpr double kPartSpread = 0.25;

const Arithmetic& arithmetic_of(double roundoff) {
  return *std::ranges::find_if(kArithmetics, [&](const Arithmetic& known) { return roundoff >= known.roundoff; });
}

double deviations(std::size_t tests) {
  return normal_quantile(kFalseAlarmRate / static_cast<double>(std::max<std::size_t>(tests, 1)));
}

// A model that is ill-conditioned is so in all its tensors, so that is one draw for the stage.
double stage_deviations() {
  static const double kDeviations = deviations(1);
  return kDeviations;
}

// Each token's errors reach all gradients, and those of different tokens point every way. So the share of the error
// that chance can put along the gradients falls with the root of their number.
double share_along(std::optional<double> terms) {
  return terms > 0 ? stage_deviations() / std::sqrt(std::max(*terms, 1.0)) : 0;
}

// Then rounding alone can pass the test by which a factor is taken to explain an error.
bool are_few(std::optional<double> terms) { return share_along(terms) > margin::kExplained; }

// A sketch gives a length as the root mean square of its buckets. This is the spread of the ratio of two.
const double kSketchSpread = 1 / std::sqrt(capture::kBuckets);

// The limit over the expected value. The norm of a few errors varies on its own too, in each tensor, as a sketch does.
double factor(double log_factor, Index elements, double z, bool sketched = false) {
  const auto count = static_cast<double>(std::max<Index>(elements, 1));
  return std::exp(
      std::hypot(log_factor, std::log(root_mean_square_quantile(count, z)), sketched ? z * kSketchSpread : 0));
}

}  // namespace

Typical typical_of(const std::vector<Observation>& stage) {
  std::vector<double> magnitudes, noises, repeats;
  for (const Observation& seen : stage) {
    if (!(seen.size > 0) || !std::isfinite(seen.size + seen.noise.value_or(0))) continue;
    magnitudes.push_back(seen.size / std::sqrt(static_cast<double>(seen.elements)));
    if (seen.noise) noises.push_back(*seen.noise / seen.size);
    repeats.push_back(seen.repeat / seen.size);
  }
  return {stage.size(), median(magnitudes), median(noises), median(repeats)};
}

void Drift::add(double distance, double length, bool is_matrix) {
  apart = std::hypot(apart, distance);
  size = std::hypot(size, length);
  // A matrix that starts at zero, as LoRA's does, hands its own relative error to the gradients behind it.
  if (is_matrix && length > 0) furthest = std::max(furthest, distance / length);
}

double Drift::effect() const {
  return size > 0 ? margin::kSensitivity * apart / size + margin::kCarried * furthest : 0;
}

NoiseModel::NoiseModel(Rounding rounding, double drift, Typical typical)
    : declared_(rounding),
      rounding_(rounding.between_runs()),
      drift_(drift),
      typical_(typical),
      deviations_(deviations(typical.tensors)) {}

Estimate NoiseModel::assumed(double roundoff, std::size_t tensors) {
  const Arithmetic& arithmetic = arithmetic_of(roundoff);
  const double depth = std::pow(std::max(1.0, static_cast<double>(tensors) / margin::kShallow), 0.25);
  const double expected = arithmetic.roundings * roundoff * depth;
  return {expected, expected * std::exp(stage_deviations() * arithmetic.assumed_spread)};
}

// The error to expect from one measured sample of it, which may have been lucky. A sample of n elements falls to a
// share s of its true size with a chance of about s^n, so only few elements can be far below a typical element's error.
double NoiseModel::from_sample(double own, double typical, const Observation& seen) const {
  const double luck = std::pow(kFalseAlarmRate, -1.0 / static_cast<double>(std::max<Index>(seen.elements, 1)));
  const bool resolved = own > 0 && own < margin::kAllResidue * seen.size;
  return std::max({own, typical * seen.size, std::min(typical * typical_.magnitude, resolved ? own * luck : HUGE_VAL)});
}

// The reference never sums over ranks, and never drifts from itself. Both have a largest error, not a distribution.
double NoiseModel::certain(double size) const { return (rounding_.sum + drift_) * size; }

Estimate NoiseModel::tensor(const Observation& seen) const {
  const Arithmetic& arithmetic = arithmetic_of(rounding_.compute);
  const double widen =
      factor(stage_deviations() * arithmetic.measured_spread, seen.elements, deviations_, seen.sketched);
  Estimate estimate;
  if (seen.noise) {
    const double last = rounding_.narrow() ? margin::kLastRoundingsNarrow : margin::kLastRoundingsWide;
    estimate.expected = from_sample(*seen.noise, typical_.noise, seen);
    estimate.limit = widen * estimate.expected + last * rounding_.compute * seen.size;
  }
  if (!seen.noise || rounding_.flips) {
    const Estimate relative = assumed();
    // Terms that cancel leave the same residue in both runs if they round alike.
    const double neighbour =
        declared_.same_bits ? 0 : typical_.magnitude * std::sqrt(static_cast<double>(seen.elements));
    const double residue = margin::kResidueShare * (relative.limit + drift_) * neighbour *
                           root_mean_square_quantile(static_cast<double>(seen.elements), deviations_);
    estimate.expected = std::max(estimate.expected, relative.expected * seen.size);
    estimate.limit =
        std::max(estimate.limit, strict(seen.elements, seen.size, seen.sketched) - rounding_.sum * seen.size + residue);
  }
  const double repeat = from_sample(seen.repeat, typical_.repeat, seen);
  return {std::hypot(estimate.expected, repeat), estimate.limit + widen * repeat + certain(seen.size) + seen.summing};
}

Estimate NoiseModel::part(const Observation& seen, const Observation& whole, std::size_t count) const {
  const Estimate all = tensor(whole);
  // The part's share of the error: by its elements, by its values, or as the reference's own error lies.
  const auto share_of = [](double part, double total) { return total > 0 ? part / total : 0; };
  const double share =
      std::max({std::sqrt(share_of(seen.elements, whole.elements)), share_of(seen.size, whole.size),
                share_of(seen.noise.value_or(0), whole.noise.value_or(0)), share_of(seen.repeat, whole.repeat)});
  // The tensor's limit has the stage's own draw in it already, and independent factors add in their logarithms'
  // squares.
  const double drawn = all.expected > 0 ? std::log(all.limit / all.expected) : 0, z = deviations(count);
  const double further = factor(std::hypot(drawn, z * kPartSpread), seen.elements, z, seen.sketched) / std::exp(drawn);
  return {share * all.expected, std::min(1.0, share * further) * all.limit};
}

double NoiseModel::strict(Index elements, double size, bool sketched) const {
  const double log_factor = stage_deviations() * arithmetic_of(rounding_.compute).assumed_spread;
  const double few = 1 + margin::kFewElements / std::sqrt(static_cast<double>(std::max<Index>(elements, 1)));
  const double limit =
      std::max(assumed().expected * factor(log_factor, elements, deviations_, sketched), few * assumed().limit);
  return (limit + rounding_.sum) * size;
}

double NoiseModel::tie() const { return margin::kTie * (assumed().limit + drift_); }

double NoiseModel::most_credible(Index step) const {
  if (step > 0) return margin::kMostNoise;
  return std::clamp(margin::kMostTimesAssumed * assumed().limit, margin::kAlwaysCredible, margin::kMostNoise);
}

double NoiseModel::common_factor(double error, std::optional<double> terms) const {
  const double others = margin::kDriftInFactor * drift_ + typical_.repeat;
  if (!rounding_.narrow()) return assumed(rounding_.compute).limit + rounding_.sum + error + others;
  const bool bf16 = rounding_.compute == unit_roundoff(DType::bf16);
  const double weight = (bf16 ? margin::kCommonRoundingsBf16 : margin::kCommonRoundings) * rounding_.compute;
  const double share = share_along(terms);
  return others + std::max(weight * std::max(1.0, share),
                           std::clamp(share, margin::kLeastCommonShare, margin::kMostCommonShare) * error);
}

bool NoiseModel::has_few_terms(std::optional<double> terms) const { return rounding_.narrow() && are_few(terms); }

double NoiseModel::from_one_sample(double error) { return stage_deviations() * error; }

bool NoiseModel::may_be_residue(double size, Index elements, std::optional<double> terms) const {
  const double roundoff = std::min(rounding_.compute, unit_roundoff(DType::fp32));  // 16-bit kernels add in fp32
  const double neighbour = typical_.magnitude * std::sqrt(static_cast<double>(elements));
  return are_few(terms) && size <= margin::kLastRoundingsWide * roundoff * neighbour;
}

double NoiseModel::left_by_cancelling(const Observation& seen, double magnitude) const {
  if (declared_.same_bits || declared_.narrow()) return 0;
  const double bound = assumed(declared_.compute).limit * magnitude * std::sqrt(static_cast<double>(seen.elements));
  return seen.size < bound ? margin::kResidueShare * bound : 0;
}

double NoiseModel::conceivable_factor(double residual, double expected, std::optional<double> terms) const {
  if (has_few_terms(terms)) return std::max(residual, expected);
  // What an error has beyond the usual comes from a few ill-conditioned tokens, however many there are in all. Runs
  // that share most of their roundings are near each other, but those tokens make the same share of what is left.
  const double usual = assumed().expected, excess = 1 - usual / std::max({residual, expected, usual});
  return std::min(excess, margin::kMostCommonShare) * residual;
}

// A rank may hold a single row of a matrix, and then all of its error can lie along its values.
double NoiseModel::rank_factor(double error, std::optional<double> terms, std::size_t ranks) const {
  return common_factor(error, terms) + std::exp(deviations(ranks) * kPartSpread) * error + rounding_.sum + drift_;
}

double NoiseModel::loss(const Observation& seen, double stored) const {
  const double roundings = rounding_.narrow() ? margin::kLossRoundingsNarrow : margin::kLossRoundingsWide;
  const double relative = roundings * rounding_.compute / (seen.noise ? 2 : 1) + margin::kOneOperation * stored +
                          margin::kDriftInLoss * drift_;
  return relative * seen.size + from_one_sample(seen.noise.value_or(0) + seen.repeat);
}

// Each addition rounds the sum so far, which makes a random walk of an eighth of a roundoff a step in the norm.
NormLimits NoiseModel::norm(DType type, double elements, double shortfall) {
  const double adding = std::min(unit_roundoff(type), unit_roundoff(DType::fp32));
  const double either = margin::kOneOperation * unit_roundoff(type) +
                        adding * (margin::kNormRoundings + stage_deviations() * std::sqrt(elements) / 8);
  return {either + margin::kShortfall * std::max(0.0, shortfall),
          either + margin::kShortfall * std::max(0.0, -shortfall)};
}

// A square is lost only if it is below half of the last place of its lane's sum. The samples show how many are, to
// within their own luck.
double NoiseModel::most_lost_squares(const std::vector<double>& samples, Index elements, double total) {
  constexpr double kLanes = 8;
  const double half_place = unit_roundoff(DType::fp32) * total / kLanes, z = stage_deviations();
  double lost = 0;  // in half places
  for (double value : samples) lost += value * value < half_place ? value * value / half_place : 0;
  const double most = std::min(1.0, (lost + z * std::sqrt(lost) + z * z / 2) / static_cast<double>(samples.size()));
  return most * half_place * static_cast<double>(elements);
}

double NoiseModel::sketch_blur() { return std::exp(stage_deviations() * kSketchSpread); }

double NoiseModel::sketch_leak() { return stage_deviations() * kSketchSpread; }

// Each addition rounds a partial sum, which on average has half of the terms. A reduction may also cast and divide its
// terms, each axis's result be cast back into the accumulator, and the gradient be cast and multiplied. The errors of
// the largest element do not average out.
Estimate NoiseModel::balance(const SumObservation& seen, std::size_t tensors) {
  const auto variance = [](double roundoff, double additions, double others) {
    const double spare = roundoff <= unit_roundoff(DType::fp32) ? margin::kWideSums : 1;
    const double alike = margin::kLikeTerms * additions * std::min(1.0, additions * roundoff);
    return std::pow(spare * roundoff, 2) *
           (std::pow(margin::kRoundingError, 2) * (additions / 2 + others) + alike * alike);
  };
  const double stores = seen.accumulate > seen.reduce ? seen.axes * seen.reductions : 0;
  const double accumulated = variance(seen.accumulate, seen.microbatches + 1, stores);
  const double others = (seen.cast ? 1 : 0) + (seen.divided ? 1 : 0);
  const double relative =
      std::sqrt(accumulated + variance(seen.reduce, seen.ranks + 1, others) * (seen.reductions + 1) / 2 +
                variance(seen.gradient, 0, 2) + (seen.added > 0 ? variance(seen.own, seen.added + 1, 0) : 0));
  const double z = deviations(tensors), count = static_cast<double>(std::min<Index>(seen.elements, capture::kBuckets));
  const double underflow =
      seen.grid * std::sqrt(static_cast<double>(seen.elements) * seen.microbatches * seen.ranks) * seen.ranks;
  const double rounding = relative * std::hypot(root_mean_square_quantile(count, z) * seen.partial, z * seen.peak);
  return {relative * seen.partial, rounding + seen.resolution * seen.partial + underflow};
}

double NoiseModel::update(const UpdateObservation& seen) {
  if (seen.same_bits) {
    // A vectorised loop may round its last elements otherwise, which turns the last bit of a few weights.
    const double typical =
        seen.weights * std::sqrt(std::min(1.0, margin::kFlippedWeights / std::max(seen.elements, 1.0)));
    const double turned = seen.moved <= margin::kFlippedWeights ? seen.moved_weights : 0;
    return assumed(std::min(seen.master, unit_roundoff(DType::fp32))).limit * seen.size +
           2 * seen.master * std::max(typical, turned);
  }
  double predicted = seen.predicted;
  // The reference shows how little of a gradient's error this optimizer passes on: almost none, in Adam's first step.
  if (seen.noise && seen.elements >= margin::kLeastToLearn && seen.predicted_noise > 0) {
    predicted *= std::min(1.0, margin::kLearnedShare * *seen.noise / seen.predicted_noise);
  }
  return margin::kUpdate * std::max(seen.noise.value_or(0), predicted) + assumed(seen.master).limit * seen.size +
         margin::kOneOperation * seen.master * seen.weights;
}

// Under Adam about this share of the elements changes its sign, and each of those is off by twice its update.
double NoiseModel::unmasked_update(double gradient_error) {
  return margin::kUpdate * std::sqrt(gradient_error) + margin::kLeastUnmasked;
}

double NoiseModel::part_of_update(UpdateObservation seen, const UpdateObservation& whole, std::size_t count) {
  // The few errors that Adam passes on may all lie in one part, so nothing is learnt from the reference here.
  seen.predicted_noise = 0;
  const double z = deviations(count), share = whole.elements > 0 ? std::sqrt(seen.elements / whole.elements) : 0;
  const double further = factor(z * kPartSpread, static_cast<Index>(seen.elements), z);
  return std::max(update(seen), further / margin::kUpdate * share * update(whole)) + margin::kFlips * seen.flip;
}

double NoiseModel::copied(DType a, DType b) {
  const double coarser = std::max(unit_roundoff(a), unit_roundoff(b));
  return (unit_roundoff(a) == unit_roundoff(b) ? 0 : coarser) + 2 * std::min(coarser, unit_roundoff(DType::fp32));
}

double NoiseModel::statistic() const { return margin::kCarried * (assumed().limit + drift_); }

// Adam turns a gradient error e into a wrong sign in about e of the elements, which is 2 sqrt(e) of its update.
double NoiseModel::unseen_update() const {
  return std::min(1.0, margin::kCarried * 2 * std::sqrt(assumed(rounding_.compute).limit));
}

// Where a truth measures a 16-bit run, the reference has drifted from it as far as the candidate has.
double NoiseModel::assumed_drift(Index step, bool measured) const {
  if (measured && rounding_.narrow()) return 0;
  return margin::kSensitivity * margin::kTypicalUpdate * 2 * std::sqrt(rounding_.compute * static_cast<double>(step));
}

}  // namespace gradparity::noise
