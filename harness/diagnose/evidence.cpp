#include "harness/diagnose/evidence.h"

#include <algorithm>
#include <fmt/format.h>

#include "harness/diagnose/updates.h"
#include "harness/diagnose/weights.h"

namespace gradparity::diagnose {
namespace {

compare::Climate climate_of(const Evidence& evidence) {
  return {.rounding = evidence.rounding, .drift = evidence.drift};
}

Comparisons compare_kind(const Evidence& evidence, const std::string& kind, compare::Climate& climate) {
  Comparisons stage;
  for (const std::string& key : evidence.reference().keys(kind)) {
    auto pair =
        evidence.overrides.ignores(key) ? std::nullopt : pair_up(evidence.reference(), evidence.candidate(), key);
    if (!pair) continue;
    pair->truth = whole_field(evidence.sides.truth.get(), key, pair->view.shape());
    pair->repeat = whole_field(evidence.sides.repeat.get(), key, pair->view.shape());
    stage.push_back(std::move(*pair));
  }
  measure_all(stage);
  climate = bound_by_noise(stage, climate_of(evidence), evidence.overrides);
  return stage;
}

// Activations, or their gradients, in the order in which the candidate produced them.
class Activations {
 public:
  explicit Activations(Evidence& evidence) : evidence_(evidence), own_{.state = evidence.rows.state} {
    const Sides& sides = evidence.sides;
    if (sides.truth) truth_rows_ = match_rows(*sides.reference, *sides.truth, evidence.overrides);
    if (sides.repeat) repeat_rows_ = match_rows(*sides.reference, *sides.repeat, evidence.overrides);
    for (const auto& [who, rows] : {std::pair("truth", &truth_rows_), std::pair("repeat", &repeat_rows_)}) {
      if (rows->state != RowMatch::State::different) continue;
      evidence.distrust = fmt::format("the {} saw other rows than the reference; record both from the same data", who);
    }
  }

  Comparisons compare(const std::string& stage_name, const Strings& kinds) {
    Comparisons stage;
    Index unfit = 0;
    for (const std::string& key : evidence_.candidate().keys()) {
      if (std::ranges::count(kinds, capture::kind_of(key)) == 0) continue;
      if (!evidence_.reference().has(key) || evidence_.overrides.ignores(key)) continue;
      const auto view = view_rows(evidence_.candidate(), key, evidence_.rows);
      const auto expected = view ? field(&evidence_.reference(), key, own_, view->shape()) : std::nullopt;
      if (!expected || !view->complete()) {
        ++unfit;
        continue;
      }
      stage.push_back({.key = key,
                       .view = *view,
                       .reference = *expected,
                       .truth = field(evidence_.sides.truth.get(), key, truth_rows_, view->shape()),
                       .repeat = field(evidence_.sides.repeat.get(), key, repeat_rows_, view->shape())});
    }
    measure_all(stage);
    bound_by_noise(stage, climate_of(evidence_), evidence_.overrides);

    // Without inputs the order of the rows is a guess, which one tensor that matches bears out.
    const bool one_share =
        evidence_.candidate().mesh().size(Role::data) * evidence_.reference().mesh().size(Role::data) == 1;
    const auto bears_out = [&](const Comparison& tensor) {
      return tensor.ok && !tensor.negligible() && evidence_.candidate().pieces(tensor.key).front().entry->row_dim;
    };
    order_known_ = order_known_ || one_share || evidence_.rows.state == RowMatch::State::matched ||
                   std::ranges::any_of(stage, bears_out);
    if (!order_known_ && !stage.empty()) {
      evidence_.unchecked[stage_name] = "the order of the ranks' rows is not known";
      return {};
    }
    if (stage.empty()) {
      evidence_.unchecked[stage_name] = unfit > 0 ? "the ranks' parts do not make up the reference's shapes"
                                                  : fmt::format("the captures have no {}/ key in common", kinds[0]);
    } else if (unfit > 0) {
      evidence_.notes.push_back(
          fmt::format("{} of the {} pass went unchecked: the ranks' parts do not make up the reference's",
                      counted(unfit, "tensor"), stage_name));
    }
    return stage;
  }

 private:
  static std::optional<Field> field(const Step* step, const std::string& key, const RowMatch& rows,
                                    const Shape& shape) {
    const auto view = step != nullptr && step->has(key) ? view_rows(*step, key, rows) : std::nullopt;
    if (!view || view->shape() != shape || !view->complete()) return std::nullopt;
    return view->copy(0);
  }

  Evidence& evidence_;
  RowMatch own_, truth_rows_, repeat_rows_;
  bool order_known_ = false;
};

void compare_fixed_inputs(Evidence& evidence) {
  const Step& candidate = evidence.candidate();
  for (const std::string& key : evidence.reference().keys("input")) {
    if (!candidate.has(key) || candidate.pieces(key).front().entry->row_dim || evidence.overrides.ignores(key))
      continue;
    auto pair = pair_up(evidence.reference(), candidate, key);
    if (!pair || !view_rows(candidate, key, {})) continue;
    // Equal shares of a count, such as the batch's size, are the ranks' own too.
    const double share = 1.0 * evidence.reference().mesh().size(Role::data) / candidate.mesh().size(Role::data);
    pair->measure();
    if (pair->view.size() == 1 && share != 1 && std::abs(pair->direct.fit() / share - 1) < 1e-9) continue;
    const double length =
        std::max(unit_roundoff(candidate.dtype(key)), unit_roundoff(evidence.reference().dtype(key))) *
        pair->observed.size;
    pair->allow(length, length, evidence.overrides);
    evidence.fixed_inputs.push_back(std::move(*pair));
  }
}

// Rounding errors in different tensors point different ways, so a common factor shows far below each tensor's bound.
CommonScale fit_common_scale(const Evidence& evidence, const compare::Climate& climate) {
  compare::Moments pooled;
  std::vector<double> factors;
  for (const Comparison& tensor : evidence.gradients) {
    if (tensor.negligible() || tensor.overridden || !std::isfinite(tensor.direct.dd)) continue;
    pooled += tensor.direct;
    factors.push_back(tensor.direct.fit());
  }
  if (!(pooled.bb > 0)) return {};
  // Noise in the reference shrinks a plain fit; the ratio of the norms is unbiased where both are equally noisy.
  const double fitted = pooled.fit(), ratio = std::copysign(pooled.norm() / pooled.baseline(), fitted);
  const double residual = std::sqrt(std::max(0.0, pooled.dd - std::pow(fitted - 1, 2) * pooled.bb) / pooled.bb);
  const double factor = (fitted + ratio) / 2;
  const double bound = compare::scale_bound(evidence.rounding, residual, evidence.loss.expected_tokens) +
                       evidence.drift / 8 + climate.typical_repeat;
  // One large tensor can carry the pooled fit, so most tensors must agree with it.
  const bool shared = (median(factors) - 1) / (factor - 1) > 0.5;
  return {factor, bound, std::abs(factor - 1) <= bound || !shared};
}

// A truth or repeat of other weights, data or code would pass anything.
void doubt_the_noise(Evidence& evidence, const compare::Climate& climate) {
  constexpr double kMostTimesUsual = 256;
  const double usual = compare::dtype_bound(evidence.rounding.compute, climate.tensors);
  const double most = evidence.step() == 0 ? std::min(0.5, std::max(kMostTimesUsual * usual, 1e-4)) : 0.5;
  const auto doubt = [&](const char* who, const std::string& what, double noise) {
    evidence.distrust = fmt::format(
        "the {}'s {} {} from the reference's, which is more than rounding; record both from the same code, weights "
        "and data",
        who, what, scientific(noise));
  };
  for (const Comparison& tensor : evidence.gradients) {
    // In a 16-bit type, or after a step, rounding can swamp a single tensor.
    if (evidence.rounding.narrow() || evidence.step() > 0 || tensor.overridden) continue;
    const compare::Observation& seen = tensor.observed;
    const double limit = most * (seen.size + climate.magnitude * std::sqrt(static_cast<double>(seen.elements)));
    if (seen.noise.value_or(0) > limit) doubt("truth", tensor.key + " is", *seen.noise / seen.size);
    if (seen.repeat > limit) doubt("repeat", tensor.key + " is", seen.repeat / seen.size);
  }
  if (climate.typical_noise > most) doubt("truth", "gradients are", climate.typical_noise);
  if (climate.typical_repeat > most) doubt("repeat", "gradients are", climate.typical_repeat);
}

// Whether the truth shows what rounding costs this run. Any other would only move the baseline away.
bool measures(const Step& truth, const Step& reference, const Step& candidate) {
  const double expected = compare::rounding_of(reference).compute;
  const bool finer = narrower(compare::compute_dtype(reference), compare::compute_dtype(truth)) ||
                     compare::rounding_of(truth).compute < expected;
  return finer && compare::rounding_of(candidate).compute <= expected;
}

// A writer that leaves out the `scale` for the mean over the data ranks has every module's gradient off by their
// number.
void excuse_unscaled_backward(Evidence& evidence) {
  const double ranks = evidence.candidate().mesh().size(Role::data);
  const auto unscaled = [&](const Comparison& tensor) {
    return tensor.negligible() ? tensor.ok : tensor.explained_by(tensor.baseline() * ranks, ranks);
  };
  if (ranks == 1 || failing(evidence.backward).empty() || !failing(evidence.gradients).empty()) return;
  if (!std::ranges::all_of(evidence.backward, unscaled)) return;
  evidence.backward.clear();
  evidence.unchecked["backward"] =
      fmt::format("all of it is {} times the reference's, though the weights' gradients match; declare a scale", ranks);
}

bool declares_clips(const Step& step) { return !step.first().clips.empty(); }

void compare_clipping(Evidence& evidence) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  const auto clips = clips_or_none(declares_clips(reference) ? reference : candidate);
  const bool logged =
      std::ranges::any_of(clips, [&](const capture::Clip& clip) { return candidate.has(clip.norm_key); });
  if (!logged && candidate.keys("clipped").empty()) {
    evidence.unchecked["clipping"] = "the candidate has no grad_norm and no clipped/ key";
    return;
  }
  std::map<std::string, double> own, expected;
  for (const Comparison& tensor : evidence.gradients) {
    own[tensor.key] = tensor.direct.norm();
    expected[tensor.key] = tensor.direct.baseline();
  }
  ClipAudit& audit = evidence.clipping = audit_clipping(candidate, clips, own, evidence.overrides);
  const bool unclipped_by_default = !declares_clips(reference) && !reference.keys("clipped").empty();
  if (audit.norms_ok() && failing(audit.clipped).empty() && !unclipped_by_default) return;

  // The reference may break the formula too: its capture lacks some gradients, or it clips in a way that it doesn't
  // declare. Then the two are compared with each other instead.
  const ClipAudit theirs = audit_clipping(reference, clips, expected, evidence.overrides);
  for (std::size_t i = 0; i < audit.norms.size(); ++i) {
    NormAudit& norm = audit.norms[i];
    if (theirs.norms[i].ok() || norm.logged.empty()) continue;
    norm.own = theirs.norms[i].logged[0];
    norm.error = std::abs(norm.logged[0] / norm.own - 1);
    norm.bound = 2 * norm.bound + compare::dtype_bound(evidence.rounding.compute, own.size()) + evidence.drift;
    evidence.notes.push_back(
        norm.clip.norm_key +
        " does not follow from the captured gradients in the reference either, so the two logged norms were compared");
  }
  const bool undeclared = !declares_clips(reference) && !declares_clips(candidate);
  if (!failing(theirs.clipped).empty()) {
    compare::Climate climate;
    audit.clipped = compare_kind(evidence, "clipped", climate);
  } else if (undeclared && theirs.clipped.empty()) {
    audit.clipped.clear();
    evidence.notes.emplace_back("clipped/ went unchecked: no threshold is declared, and the reference has no such key");
    if (!logged) evidence.unchecked["clipping"] = "no threshold is declared, and the reference has no clipped/ key";
  }
}

void compare_after_gradients(Evidence& evidence, const Sides& next) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  if (evidence.excused) {
    evidence.unchecked["clipping"] = "a loss scaler skipped the step";
  } else {
    compare_clipping(evidence);
  }
  const bool stateless = reference.keys("state").empty() || candidate.keys("state").empty();
  if (!evidence.history.updates_unknown.empty()) {
    evidence.unchecked["update"] = evidence.history.updates_unknown;
  } else if (evidence.history.steps == 0 && evidence.step() > 0 && stateless) {
    evidence.unchecked["update"] = "the captures start late, without the optimizer's state";
  } else if (evidence.excused && (reference.skipped().empty() || candidate.skipped().empty())) {
    evidence.unchecked["update"] = "a loss scaler skipped a step in one run alone";
  } else {
    evidence.updates = compare_updates(evidence, next);
    if (evidence.updates.empty())
      evidence.unchecked["update"] = "the captures have no param/ and updated/ keys in common";
  }
}

// A replay copies the weights and the batch from the candidate, so that they match proves nothing.
void discount_copies(Evidence& evidence) {
  for (const Step* step : {&evidence.reference(), &evidence.candidate()}) {
    for (const std::string& kind : step->first().copied) {
      const char* stage = kind == "input" ? "data" : kind == "param" ? "state" : nullptr;
      if (stage != nullptr) evidence.unchecked[stage] = "one capture copied it from the other";
    }
  }
}

}  // namespace

Suspects Evidence::all() const {
  Suspects every;
  for (const Comparisons* stage :
       {&state, &fixed_inputs, &forward, &backward, &gradients, &clipping.clipped, &updates}) {
    if (stage == &backward && loss.loss) every.push_back(&*loss.loss);
    for (const Comparison& tensor : *stage) every.push_back(&tensor);
  }
  return every;
}

std::unique_ptr<Evidence> gather_evidence(Sides sides, const Sides& next, const History& history,
                                          const Overrides& overrides) {
  auto result = std::make_unique<Evidence>(Evidence{std::move(sides), history, overrides});
  Evidence& evidence = *result;
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  evidence.rounding = coarser(compare::rounding_of(reference), compare::rounding_of(candidate));
  evidence.measured = evidence.sides.truth && measures(*evidence.sides.truth, reference, candidate);
  if (!evidence.measured) evidence.sides.truth.reset();
  const Step* truth = evidence.sides.truth.get();
  evidence.compute = compare::compute_dtype(candidate);
  evidence.reference_compute = compare::compute_dtype(reference);
  if (evidence.compute != evidence.reference_compute && !candidate.keys("grad").empty()) {
    evidence.notes.push_back(
        fmt::format("the candidate computes in {} and the reference in {}; the bounds allow for the coarser",
                    name_of(evidence.compute), name_of(evidence.reference_compute)));
  }
  const std::size_t skipped = candidate.skipped().size();
  evidence.excused = skipped == candidate.ranks() || (skipped == 0 && !reference.skipped().empty());

  compare_state(evidence);
  if (evidence.state.empty()) evidence.unchecked["state"] = "the captures have no param/ key in common";
  evidence.rows = match_rows(reference, candidate, overrides);
  if (evidence.rows.state == RowMatch::State::unknown) evidence.unchecked["data"] = evidence.rows.reason;
  compare_fixed_inputs(evidence);
  discount_copies(evidence);

  Activations activations(evidence);
  evidence.forward = activations.compare("forward", {"activation"});
  evidence.loss = compare_losses(
      {reference, candidate, truth, evidence.sides.repeat.get(), evidence.rounding, evidence.drift}, overrides);
  if (evidence.loss.counts_differ()) evidence.notes.push_back(evidence.loss.describe_counts());
  if (!evidence.loss.loss) evidence.unchecked["loss"] = "the captures do not both have a loss";
  evidence.backward = activations.compare("backward", {"activation_grad", "input_grad"});

  compare::Climate climate;
  evidence.gradients = compare_kind(evidence, "grad", climate);
  const auto overflowed = [](const Comparison& tensor) { return !std::isfinite(tensor.distance + tensor.direct.dd); };
  if (evidence.excused && std::ranges::any_of(evidence.gradients, overflowed)) {
    evidence.gradients.clear();
    evidence.backward.clear();
    evidence.unchecked["gradients"] = evidence.unchecked["backward"] =
        "they overflowed, and a loss scaler skipped the step";
  } else if (evidence.gradients.empty()) {
    evidence.unchecked["gradients"] = "the captures have no grad/ key in common";
  }
  doubt_the_noise(evidence, climate);
  excuse_unscaled_backward(evidence);
  evidence.scale = fit_common_scale(evidence, climate);
  compare_after_gradients(evidence, next);
  return result;
}

void remember(const Evidence& evidence, History& history) {
  ++history.steps;
  history.previous = evidence.sides.candidate;
  for (const Comparison& tensor : evidence.gradients) {
    const std::string name = capture::name_in(tensor.key);
    Errors& largest = history.gradient_noise[name];
    const double root = std::sqrt(tensor.view.size());
    largest = {std::max(largest.candidate, tensor.distance / root),
               std::max(largest.reference, tensor.observed.noise.value_or(0) / root)};
    if (tensor.negligible()) history.idle.insert(name);
  }
  history.weight_distance.clear();
  for (const Comparison& tensor : evidence.updates) {
    history.weight_distance[capture::name_in(tensor.key)] = tensor.direct.distance();
  }
  const auto unchecked = evidence.unchecked.find("update");
  const bool truth_ahead =
      evidence.sides.truth && evidence.sides.truth->skipped().empty() != evidence.reference().skipped().empty();
  history.truth_ahead = history.truth_ahead || truth_ahead;
  if (unchecked != evidence.unchecked.end() && (evidence.excused || (history.steps == 1 && evidence.step() > 0))) {
    history.updates_unknown = unchecked->second;
  }
}

}  // namespace gradparity::diagnose
