#include "harness/diagnose/updates.h"

#include <algorithm>
#include <array>

namespace gradparity::diagnose {
namespace {

// Adam gives a gradient that is lost in its noise a full step, of either sign. So a move is judged only on the
// elements whose gradient is this many times its error.
constexpr double kClear = 8;

// One run's weights before and after, and its gradient, which is zero for a frozen weight.
struct Move {
  Field before, after, gradient;
};

enum Sum : std::uint8_t {
  kJudged,          // elements
  kMoved,           // judged elements that the reference moved
  kCandidateMoved,  // any elements that the candidate moved
  kBaseline,        // squares from here on: the baseline's move
  kProduct,         // the candidate's move times the baseline's
  kError,           // the candidate's from it
  kNoise,           // the reference's from it
  kWeights,
  kOwnWeighted,  // the gradient's relative error times the move, for the candidate
  kOwnPlain,     // that error alone
  kRefWeighted,  // and both for the reference
  kRefPlain,
  kApart,  // all the updated weights, from the reference's
  kSums
};

struct Sums {
  std::array<double, kSums> sum{};
  double largest = 0, largest_expected = 0;  // moves, over all elements

  Sums& operator+=(const Sums& more) {
    for (std::size_t i = 0; i < kSums; ++i) sum[i] += more.sum[i];
    largest = worse(largest, more.largest);
    largest_expected = std::max(largest_expected, more.largest_expected);
    return *this;
  }

  // How far the gradient's errors can take the move, if it follows them in proportion. Momentum can cancel in an
  // element without its error doing so, hence the term in the mean move.
  double predicted(Sum weighted, Sum plain, double common) const {
    const double mean = sum[kJudged] > 0 ? sum[kBaseline] / sum[kJudged] : 0;
    return std::sqrt(sum[weighted] + sum[plain] * mean) + common * std::sqrt(sum[kBaseline]);
  }
};

// A gradient's errors are taken for the candidate and, to learn what the optimizer makes of them, for the reference.
struct Mask {
  double noise = 0;  // the larger error of one element, now or earlier
  Errors earlier;    // earlier alone: it lives on in the optimizer's state
  Errors
      common;  // relative, and shared by all elements: that of the clip's coefficient, and of any norm in the optimizer
  bool zeros = true;  // whether elements with no gradient are judged
};

Sums sum_moves(const Move& candidate, const Move& reference, const Move* truth, const Mask& mask) {
  compare::Fields fields;
  for (const Move* move : {&candidate, &reference, truth}) {
    if (move != nullptr) fields.insert(fields.end(), {&move->before, &move->after, &move->gradient});
  }
  const std::size_t base = fields.size() - 3;
  return compare::fold<Sums>(fields, [&](const compare::Window& window, Sums& total) {
    const auto& v = window.values;
    Sums sums;
    auto& sum = sums.sum;
    for (std::size_t i = 0; i < window.count; ++i) {
      const double own = v[1][i] - v[0][i], ref = v[4][i] - v[3][i], expected = v[base + 1][i] - v[base][i];
      const double gradient = std::abs(v[base + 2][i]);
      const double own_error = std::abs(v[2][i] - v[base + 2][i]), ref_error = std::abs(v[5][i] - v[base + 2][i]);
      sum[kApart] += (v[1][i] - v[4][i]) * (v[1][i] - v[4][i]);
      sum[kCandidateMoved] += own != 0 ? 1 : 0;
      sums.largest = std::max(sums.largest, std::abs(own));
      sums.largest_expected = std::max({sums.largest_expected, std::abs(expected), std::abs(ref)});
      const double doubt = std::max(own_error, ref_error);
      const bool clear = gradient > kClear * std::max(mask.noise, doubt);
      if (!clear && !(mask.zeros && gradient == 0 && doubt == 0)) continue;
      const double inverse = clear ? 1 / gradient : 0;
      const double own_share = (own_error + mask.earlier.candidate) * inverse,
                   ref_share = (ref_error + mask.earlier.reference) * inverse;
      sum[kJudged] += 1;
      sum[kMoved] += ref != 0 ? 1 : 0;
      sum[kBaseline] += expected * expected;
      sum[kProduct] += own * expected;
      sum[kError] += (own - expected) * (own - expected);
      sum[kNoise] += (ref - expected) * (ref - expected);
      sum[kWeights] += v[4][i] * v[4][i];
      sum[kOwnPlain] += own_share * own_share;
      sum[kOwnWeighted] += own_share * own_share * expected * expected;
      sum[kRefPlain] += ref_share * ref_share;
      sum[kRefWeighted] += ref_share * ref_share * expected * expected;
    }
    total += sums;
  });
}

std::optional<Move> move_in(const Step* step, const Step* after, const std::string& name, const std::string& after_key,
                            const Shape& shape) {
  auto before = whole_field(step, "param/" + name, shape), later = whole_field(after, after_key, shape);
  if (!before || !later) return std::nullopt;
  return Move{std::move(*before), std::move(*later),
              whole_field(step, "grad/" + name, shape).value_or(Field(shape, {}))};
}

// The relative error of the global norm, and so of the clip's coefficient.
Errors common_errors(const Evidence& evidence) {
  double apart = 0, noise = 0, size = 0, norms = 0;
  for (const Comparison& gradient : evidence.gradients) {
    apart = std::hypot(apart, gradient.distance);
    noise = std::hypot(noise, gradient.observed.noise.value_or(0));
    size = std::hypot(size, gradient.observed.size);
  }
  if (size == 0) return {};
  const auto& audits = evidence.clipping.norms;
  const auto expected = by_rank(evidence.reference(), "grad_norm");
  for (const NormAudit& audit : audits) {
    if (audit.coefficient == 1) continue;
    const bool both_logged = audits.size() == 1 && !audit.logged.empty() && !expected.empty();
    const double seen = both_logged ? audit.error + std::abs(audit.logged[0] / expected[0] - 1) : HUGE_VAL;
    norms += std::fmin(seen, 2 * audit.bound + (both_logged ? apart / size : 0));
  }
  return {apart / size + norms, noise / size};
}

class UpdateJudge {
 public:
  UpdateJudge(const Evidence& evidence, const Sides& next) : evidence_(evidence), common_(common_errors(evidence)) {
    const bool recorded =
        !evidence.reference().keys("updated").empty() && !evidence.candidate().keys("updated").empty();
    after_ = recorded ? evidence.sides : next;
    prefix_ = recorded ? "updated/" : "param/";
    for (const Comparison& gradient : evidence.gradients) gradients_[capture::name_in(gradient.key)] = &gradient;
    for (const Comparison& state : evidence.state) {
      if (!state.key.starts_with("state/")) continue;
      const std::string slot = capture::name_in(state.key);
      double& error = state_errors_[slot.substr(0, slot.rfind('/'))];
      error = std::max(error, state.error());
    }
  }

  // Returns the comparison, and the largest moves in `sums`.
  std::optional<Comparison> judge(const std::string& name, Sums& sums) const {
    const std::string key = prefix_ + name;
    const Step& candidate = evidence_.candidate();
    if (!after_.candidate || !after_.reference || !after_.candidate->has(key)) return std::nullopt;
    const Shape& shape = after_.candidate->shape(key);
    const auto expected = move_in(&evidence_.reference(), after_.reference.get(), name, key, shape);
    auto own = move_in(&candidate, after_.candidate.get(), name, key, shape);
    if (!expected || !own) return std::nullopt;
    std::optional<Move> truth;
    if (evidence_.measured && !evidence_.history.truth_ahead &&
        evidence_.sides.truth->skipped().empty() == evidence_.reference().skipped().empty()) {
      truth = move_in(evidence_.sides.truth.get(), after_.truth.get(), name, key, shape);
    }

    Comparison result{
        .key = "updated/" + name, .view = TensorView(*after_.candidate, key), .reference = expected->after};
    const Mask mask = mask_of(name, result.view.size());
    const double master =
        std::max(unit_roundoff(after_.candidate->dtype(key)), unit_roundoff(after_.reference->dtype(key)));
    double worst_ratio = -1, length = 0, apart = 0;
    for (std::size_t k : result.view.distinct_copies()) {
      if (k > 0)
        own = Move{TensorView(candidate, "param/" + name).copy(k), result.view.copy(k), own_gradient(name, k, shape)};
      const Sums here = sum_moves(*own, *expected, truth ? &*truth : nullptr, mask);
      const double limit = allowance(here, mask.common, master, truth.has_value());
      const double ratio = here.sum[kError] == 0 ? 0 : std::sqrt(here.sum[kError]) / limit;
      const double largest = worse(sums.largest, here.largest);
      apart = worse(apart, here.sum[kApart]);
      if (!(ratio <= worst_ratio) && !std::isnan(worst_ratio)) {
        std::tie(sums, length, worst_ratio, result.worst) = std::tuple(here, limit, ratio, k);
      }
      sums.largest = largest;
    }
    result.observed = {.elements = result.view.size(), .size = std::sqrt(sums.sum[kBaseline])};
    result.direct = {.bb = sums.sum[kBaseline], .ab = sums.sum[kProduct], .dd = apart};
    result.distance = std::isfinite(apart) ? std::sqrt(sums.sum[kError]) : apart;
    result.allow(length, 0, evidence_.overrides);
    // Where rounding hides the size of a move, it still shows that there was one.
    const bool still = sums.sum[kCandidateMoved] == 0 && sums.sum[kMoved] >= std::max(8.0, sums.sum[kJudged] / 8);
    if (still && !result.overridden) result.ok = false;
    return result;
  }

 private:
  Field own_gradient(const std::string& name, std::size_t k, const Shape& shape) const {
    const auto found = gradients_.find(name);
    return found == gradients_.end() ? Field(shape, {}) : found->second->view.copy(k);
  }

  Mask mask_of(const std::string& name, Index size) const {
    const auto gradient = gradients_.find(name);
    const auto earlier = evidence_.history.gradient_noise.find(name);
    Mask mask{.earlier = earlier == evidence_.history.gradient_noise.end() ? Errors{} : earlier->second,
              .common = common_};
    Errors now;
    if (gradient != gradients_.end()) {
      const Comparison& tensor = *gradient->second;
      const double noise = tensor.observed.noise.value_or(0), root = std::sqrt(static_cast<double>(size));
      now = {tensor.distance / root, noise / root};
      mask.common.candidate += std::min(1.0, tensor.error());
      mask.common.reference += std::min(1.0, tensor.relative(noise));
    }
    if (const auto state = state_errors_.find(name); state != state_errors_.end() && evidence_.step() > 0) {
      mask.earlier = {2 * now.candidate, 2 * now.reference};
      mask.common.candidate += state->second;
    }
    const double before = std::max(mask.earlier.candidate, mask.earlier.reference);
    mask.noise = std::max({now.candidate, now.reference, before});
    mask.zeros = before == 0 && (evidence_.step() == 0 || gradient == gradients_.end());
    return mask;
  }

  static double allowance(const Sums& sums, const Errors& common, double master, bool measured) {
    double predicted = sums.predicted(kOwnWeighted, kOwnPlain, common.candidate);
    const double noise = measured ? std::sqrt(sums.sum[kNoise]) : 0;
    // The reference shows how little of a gradient's error this optimizer passes on: almost none, in Adam's first step.
    const double for_reference = sums.predicted(kRefWeighted, kRefPlain, common.reference);
    if (measured && sums.sum[kJudged] >= 64 && for_reference > 0)
      predicted *= std::min(1.0, 1.5 * noise / for_reference);
    return 4 * std::max(noise, predicted) + compare::dtype_bound(master, 0) * std::sqrt(sums.sum[kBaseline]) +
           4 * master * std::sqrt(sums.sum[kWeights]);
  }

  const Evidence& evidence_;
  Errors common_;
  Sides after_;
  std::string prefix_;
  std::map<std::string, const Comparison*> gradients_;
  std::map<std::string, double> state_errors_;
};

}  // namespace

Comparisons compare_updates(const Evidence& evidence, const Sides& next) {
  const UpdateJudge judge(evidence, next);
  const Strings keys = evidence.reference().keys("param");
  std::vector<std::optional<Comparison>> results(keys.size());
  std::vector<Sums> sums(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) {
    const std::string name = capture::name_in(keys[i]);
    if (!evidence.overrides.ignores("updated/" + name)) results[i] = judge.judge(name, sums[i]);
  });

  // The elements that were not judged may go either way, but no further than any element of the reference goes.
  double furthest = 0;
  for (const Sums& tensor : sums) furthest = std::max(furthest, tensor.largest_expected);
  Comparisons updates;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!results[i]) continue;
    if (sums[i].largest > 4 * furthest && !results[i]->overridden) results[i]->ok = false;
    updates.push_back(std::move(*results[i]));
  }
  return updates;
}

}  // namespace gradparity::diagnose
