#include <algorithm>

#include "harness/capture/sketch.h"
#include "harness/diagnose/evidence/optimizers.h"
#include "harness/diagnose/evidence/parts.h"

namespace gradparity::diagnose::evidence {
namespace {

using compare::larger;
using compare::Tally;

// One run's weights before and after, and its gradient, which is null for a frozen weight.
struct Update {
  TensorPtr before, after, gradient;

  void add_copy(std::size_t k, std::vector<Values>& operands) const {
    operands.insert(operands.end(), {before->copy(k), after->copy(k), gradient ? gradient->copy(k) : Values{}});
  }
};

enum Sum : std::uint8_t {
  kJudged,          // elements
  kMoved,           // judged elements that the reference moved
  kCandidateMoved,  // any elements that the candidate moved
  kDiffering,       // judged elements whose update is not the baseline's
  kTouched,         // any elements with a gradient
  kBaseline,        // squares from here on: the baseline's update
  kProduct,         // the candidate's update times the baseline's
  kError,           // the candidate's from it
  kNoise,           // the reference's from it
  kWeights,
  kDifferingWeights,
  kOwnWeighted,  // the gradient's relative error times the update, for the candidate
  kOwnPlain,     // that error alone
  kRefWeighted,  // and both for the reference
  kRefPlain,
  kApart,  // all the updated weights, from the reference's
};

enum Peak : std::uint8_t { kLargest, kLargestExpected };  // moves, over all elements

// A gradient's errors are taken for the candidate and, to learn what the optimizer makes of them, for the reference.
struct Mask {
  double noise = 0;    // the larger error of one element, now or earlier
  Errors earlier;      // earlier alone: it lives on in the optimizer's state
  Errors common;       // relative, and shared by all elements: of the clip's coefficient, and of the optimizer's norms
  double counted = 1;  // the share of the candidate's present errors that is carried into the bound
  bool same_gradients = false;  // both optimizers got the candidate's, whatever the reference had computed
  bool same_kernel = false;     // and they do the same with them
  bool zeros = true;            // whether elements with no gradient are judged
};

// The window holds the candidate's update, the reference's, and last the baseline's.
void add_updates(const Mask& mask, const compare::Window& window, Tally& total) {
  const auto& v = window.values;
  const std::size_t base = v.size() - 3;
  Tally tally;
  auto& [sum, peak] = tally;
  for (std::size_t i = 0; i < window.count; ++i) {
    const double own = v[1][i] - v[0][i], ref = v[4][i] - v[3][i], expected = v[base + 1][i] - v[base][i];
    const double gradient = std::abs(v[base + 2][i]);
    const double own_error = mask.same_gradients ? 0 : std::abs(v[2][i] - v[base + 2][i]);
    const double ref_error = std::abs(v[5][i] - v[base + 2][i]);
    sum[kApart] += (v[1][i] - v[4][i]) * (v[1][i] - v[4][i]);
    sum[kTouched] += gradient != 0 ? 1 : 0;
    sum[kCandidateMoved] += own != 0 ? 1 : 0;
    peak[kLargest] = std::max(peak[kLargest], std::abs(own));
    peak[kLargestExpected] = std::max({peak[kLargestExpected], std::abs(expected), std::abs(ref)});
    const double doubt = std::max(own_error, ref_error);
    const bool clear = gradient > margin::kClearGradient * std::max(mask.noise, doubt);
    if (!clear && !(mask.zeros && gradient == 0 && doubt == 0)) continue;
    const double inverse = clear ? 1 / gradient : 0;
    const double own_share = (mask.counted * own_error + mask.earlier.candidate) * inverse,
                 ref_share = (ref_error + mask.earlier.reference) * inverse;
    sum[kJudged] += 1;
    sum[kMoved] += ref != 0 ? 1 : 0;
    sum[kBaseline] += expected * expected;
    sum[kProduct] += own * expected;
    sum[kError] += (own - expected) * (own - expected);
    sum[kNoise] += (ref - expected) * (ref - expected);
    sum[kDiffering] += own != expected ? 1 : 0;
    sum[kDifferingWeights] += own != expected ? v[4][i] * v[4][i] : 0;
    sum[kWeights] += v[4][i] * v[4][i];
    sum[kOwnPlain] += own_share * own_share;
    sum[kOwnWeighted] += own_share * own_share * expected * expected;
    sum[kRefPlain] += ref_share * ref_share;
    sum[kRefWeighted] += ref_share * ref_share * expected * expected;
  }
  total += tally;
}

noise::UpdateObservation observe(const Tally& tally, const Mask& mask, double master, bool measured) {
  const auto& sum = tally.sums;
  // Momentum can cancel in an element without its error doing so, hence the term in the mean update.
  const double mean = sum[kJudged] > 0 ? sum[kBaseline] / sum[kJudged] : 0, size = std::sqrt(sum[kBaseline]);
  return {.elements = sum[kJudged],
          .size = size,
          .weights = std::sqrt(sum[kWeights]),
          .predicted = std::sqrt(sum[kOwnWeighted] + sum[kOwnPlain] * mean) + mask.common.candidate * size,
          .noise = measured ? std::optional(std::sqrt(sum[kNoise])) : std::nullopt,
          .predicted_noise = std::sqrt(sum[kRefWeighted] + sum[kRefPlain] * mean) + mask.common.reference * size,
          .master = master,
          .flip = mask.earlier.candidate > 0 ? 2 * tally.peaks[kLargestExpected] : 0,
          .same_bits = mask.same_kernel,
          .moved = sum[kDiffering],
          .moved_weights = std::sqrt(sum[kDifferingWeights])};
}

// Where rounding hides the size of an update, it still shows that there was one.
bool stood_still(const Tally& tally) {
  const auto& sum = tally.sums;
  return sum[kCandidateMoved] == 0 && sum[kMoved] >= std::max(margin::kLeastMoved, sum[kJudged] / margin::kLeastMoved);
}

// The relative error of the global norm, and so of the clip's coefficient.
Errors common_errors(const Evidence& evidence) {
  double apart = 0, noise = 0, size = 0, norms = 0;
  if (evidence.overflowed() || evidence.has_same_update_inputs()) return {};
  for (const Comparison& gradient : evidence.gradients) {
    apart = std::hypot(apart, gradient.carried());
    noise = std::hypot(noise, gradient.observed.noise.value_or(0));
    size = std::hypot(size, gradient.observed.size);
  }
  if (size == 0) return {};
  const auto& audits = evidence.clipping.audit.norms;
  const auto expected = by_rank(evidence.reference(), key_of(Kind::grad_norm));
  for (const NormAudit& audit : audits) {
    if (audit.coefficient == 1 || evidence.skipped()) continue;
    const bool both_logged = audits.size() == 1 && !audit.logged.empty() && !expected.empty();
    const double seen = both_logged ? audit.error + std::abs(audit.logged[0] / expected[0] - 1) : HUGE_VAL;
    norms += std::fmin(seen, audit.limits.below + audit.limits.above + (both_logged ? apart / size : 0));
  }
  return {apart / size + norms, noise / size};
}

class UpdateJudge {
 public:
  UpdateJudge(const Evidence& evidence, const RunSteps& next)
      : evidence_(evidence),
        own_groups_(evidence.candidate()),
        their_groups_(evidence.reference()),
        common_(common_errors(evidence)),
        after_(evidence.runs.record_updates() ? evidence.runs : next),
        after_kind_(evidence.runs.record_updates() ? Kind::updated : Kind::param),
        truth_in_step_(evidence.measured() && !evidence.history.truth_ahead &&
                       evidence.runs.truth->skipped().empty() == evidence.reference().skipped().empty()) {
    for (const Comparison* gradient : evidence.overflowed() ? Selection{} : all_of(evidence.gradients)) {
      gradients_[capture::name_in(gradient->key)] = gradient;
    }
    for (const Comparison& state : evidence.state) {
      if (state.kind() != Kind::state) continue;
      const std::string slot = capture::name_in(state.key);
      double& error = state_errors_[slot.substr(0, slot.rfind('/'))];
      error = std::max(error, state.relative(state.carried()));
    }
  }

  // Returns the comparison, and the largest updates in `peaks`.
  std::optional<Comparison> judge(const std::string& name, std::array<double, 2>& peaks) const {
    const std::string key = key_of(after_kind_, name);
    if (!after_.candidate || !after_.reference || !after_.candidate->has(key)) return std::nullopt;
    const Shape& shape = after_.candidate->shape(key);
    const auto expected = update_in(&evidence_.reference(), after_.reference.get(), name, shape);
    const auto own = update_in(&evidence_.candidate(), after_.candidate.get(), name, shape);
    if (!expected || !own) return std::nullopt;
    const auto truth =
        truth_in_step_ ? update_in(evidence_.runs.truth.get(), after_.truth.get(), name, shape) : std::nullopt;

    Comparison result{.key = key_of(Kind::updated, name), .tensor = own->after, .reference = expected->after->copy()};
    const Mask mask = mask_of(name, own->after->size());
    const double master = stored_roundoff(*after_.candidate, *after_.reference, key);
    std::map<int, compare::Part<Tally>> by_rank;
    Tally worst;
    double worst_ratio = -1, length = 0, apart = 0;
    for (std::size_t k : own->after->layout().distinct) {
      std::vector<Values> operands;
      own->add_copy(k, operands);
      expected->add_copy(0, operands);
      if (truth) truth->add_copy(0, operands);
      const auto parts = own->after->tally_parts(k, operands, std::bind_front(add_updates, std::cref(mask)));
      compare::add_by_rank(parts, by_rank);
      Tally here;
      for (const auto& part : parts) here += part.sums;
      const double limit = NoiseModel::update(observe(here, mask, master, truth.has_value()));
      const double ratio = here.sums[kError] == 0 ? 0 : std::sqrt(here.sums[kError]) / limit;
      for (Peak peak : {kLargest, kLargestExpected}) peaks[peak] = std::fmax(peaks[peak], here.peaks[peak]);
      // Samples would miss the few elements that carry most of this distance.
      const bool sampled = own->after->sketched();
      apart = larger(apart, sampled ? compare::moments(own->after->copy(k), result.reference).dd : here.sums[kApart]);
      if (!(ratio <= worst_ratio) && !std::isnan(worst_ratio)) {
        std::tie(worst, length, worst_ratio, result.worst) = std::tuple(here, limit, ratio, k);
      }
    }
    result.observed = {.elements = own->after->size(), .size = std::sqrt(worst.sums[kBaseline])};
    result.direct = {
        .bb = worst.sums[kBaseline], .ab = worst.sums[kProduct], .dd = apart, .peak_b = peaks[kLargestExpected]};
    result.distance = std::isfinite(apart) ? std::sqrt(worst.sums[kError]) : apart;
    if (own->after->sketched())
      result.sampled = std::min(1.0, capture::kSamples / static_cast<double>(own->after->size()));
    allow(result, length, 0, evidence_.overrides);
    if (stood_still(worst) && !result.overridden) result.ok = false;

    const noise::UpdateObservation whole = observe(worst, mask, master, truth.has_value());
    for (const auto& [rank, part] : by_rank) {
      const noise::UpdateObservation seen = observe(part.sums, mask, master, truth.has_value());
      RankPart judged{
          .rank = rank, .observed = {part.elements, seen.size}, .distance = std::sqrt(part.sums.sums[kError])};
      allow_part(result, judged, NoiseModel::part_of_update(seen, whole, by_rank.size()));
      if (stood_still(part.sums) && !result.overridden) result.ok = judged.ok = false;
      result.parts.push_back(judged);
    }
    const bool sparse = own->after->sketched() && own->gradient && worst.sums[kTouched] < margin::kLeastTouched;
    if (sparse && result.ok) judge_by_buckets(*own, *expected, mask, master, result);
    // From the same gradients no element may go either way, so the buckets show the few that the samples miss.
    if (!sparse && result.ok && own->after->sketched() && mask.same_gradients) {
      Comparison all = result;
      judge_by_buckets(*own, *expected, mask, master, all);
      if (!all.ok) return all;
    }
    return result;
  }

 private:
  // Samples miss an update that lies in a few rows, as an embedding's does. The buckets have all of it, but cannot
  // leave out the elements that may go either way.
  void judge_by_buckets(const Update& own, const Update& expected, const Mask& mask, double master,
                        Comparison& result) const {
    const auto update_of = [](const Update& move, std::size_t k) {
      return move.after->copy(k) + move.before->copy(k) * -1;
    };
    Moments sums;
    for (std::size_t k : own.after->layout().distinct) {
      const Moments here = compare::moments(update_of(own, k), update_of(expected, 0));
      if (!(here.dd < sums.dd)) std::tie(sums, result.worst) = std::pair(here, k);
    }
    const double gradient = expected.gradient ? expected.gradient->norm(0, 2) : 0;
    const double noise = mask.noise * std::sqrt(static_cast<double>(own.after->size()));
    const double error = mask.common.candidate + (gradient > 0 ? noise / gradient : 1);
    const double weights = expected.after->norm(0, 2);
    const double rounded = mask.same_kernel ? 2 * std::sqrt(margin::kFlippedWeights) * expected.after->norm(0, HUGE_VAL)
                                            : margin::kOneOperation * weights;
    const double stored = master * rounded + 2 * own.after->layout().resolution * weights;
    result.observed.size = sums.baseline();
    result.distance = sums.distance();
    result.direct = {
        .bb = sums.bb,
        .ab = sums.ab,
        .dd = result.direct.dd,
        .peak_b = std::max(result.direct.peak_b, sums.baseline() / std::sqrt(static_cast<double>(own.after->size())))};
    result.parts.clear();
    result.sampled = 1;
    const double relative =
        mask.same_gradients ? NoiseModel::assumed(master).limit : NoiseModel::unmasked_update(error);
    allow(result, relative * sums.baseline() + stored, 0, evidence_.overrides);
  }

  std::optional<Update> update_in(const Step* step, const Step* after, const std::string& name,
                                  const Shape& shape) const {
    Update move{whole_tensor(step, key_of(Kind::param, name), shape),
                whole_tensor(after, key_of(after_kind_, name), shape),
                whole_tensor(step, key_of(Kind::grad, name), shape)};
    return move.before && move.after ? std::optional(std::move(move)) : std::nullopt;
  }

  Mask mask_of(const std::string& name, Index size) const {
    if (evidence_.has_same_update_inputs()) {
      const ParameterGroup *own = own_groups_.group_of(name), *theirs = their_groups_.group_of(name);
      const bool both = own != nullptr && theirs != nullptr;
      return {.same_gradients = true, .same_kernel = both && !own->kernel.empty() && own->kernel == theirs->kernel};
    }
    const auto gradient = gradients_.find(name);
    const auto earlier = evidence_.history.gradient_noise.find(name);
    Mask mask{.earlier = earlier == evidence_.history.gradient_noise.end() ? Errors{} : earlier->second,
              .common = common_};
    Errors now;
    if (gradient != gradients_.end()) {
      const Comparison& tensor = *gradient->second;
      const double noise = tensor.observed.noise.value_or(0), root = std::sqrt(static_cast<double>(size));
      now = {tensor.carried() / root, noise / root};
      if (tensor.distance > 0) mask.counted = tensor.carried() / tensor.distance;
      mask.common.candidate += std::min(1.0, tensor.relative(tensor.carried()));
      mask.common.reference += std::min(1.0, tensor.relative(noise));
    }
    if (const auto state = state_errors_.find(name); state != state_errors_.end() && evidence_.step() > 0) {
      mask.earlier = {margin::kCarried * now.candidate, margin::kCarried * now.reference};
      mask.common.candidate += state->second;
    }
    const double before = std::max(mask.earlier.candidate, mask.earlier.reference);
    mask.noise = std::max({now.candidate, now.reference, before});
    mask.zeros = before == 0 && (evidence_.step() == 0 || gradient == gradients_.end());
    return mask;
  }

  const Evidence& evidence_;
  Optimizers own_groups_, their_groups_;
  Errors common_;
  const RunSteps& after_;
  Kind after_kind_;
  bool truth_in_step_;
  std::map<std::string, const Comparison*> gradients_;
  std::map<std::string, double> state_errors_;
};

}  // namespace

Comparisons compare_updates(const Evidence& so_far, const RunSteps& next) {
  const UpdateJudge judge(so_far, next);
  const Strings& keys = so_far.reference().keys(Kind::param);
  std::vector<std::optional<Comparison>> results(keys.size());
  std::vector<std::array<double, 2>> peaks(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) {
    const bool ignored = so_far.overrides.ignores(sibling(Kind::updated, keys[i]));
    if (!ignored) results[i] = judge.judge(capture::name_in(keys[i]), peaks[i]);
  });

  // The elements that were not judged may go either way, but no further than any element of the reference goes.
  double furthest = 0;
  for (const auto& tensor : peaks) furthest = std::max(furthest, tensor[kLargestExpected]);
  Comparisons updates;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!results[i]) continue;
    if (peaks[i][kLargest] > margin::kUpdate * furthest && !results[i]->overridden) results[i]->ok = false;
    updates.push_back(std::move(*results[i]));
  }
  return updates;
}

}  // namespace gradparity::diagnose::evidence
