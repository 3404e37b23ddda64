#include "harness/diagnose/evidence/balance.h"

#include <algorithm>

#include "harness/compare/viewed_tensor.h"
#include "harness/diagnose/evidence/declared.h"
#include "harness/diagnose/trace.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::evidence {
namespace {

// How often a rank all-reduced what it had accumulated so far: once under no_sync.
double count_reductions(const Step& step) {
  if (!step.first().collectives) return HUGE_VAL;
  std::set<std::optional<int>> microbatches;
  for (const Collective& call : *step.first().collectives) {
    if (call.op == "all_reduce" && reduces_gradients(call, step.mesh())) microbatches.insert(call.microbatch);
  }
  return std::max(1.0, static_cast<double>(microbatches.size()));
}

// How often a rank reduce-scattered each gradient.
std::map<std::string, double> count_scatters(const Step& step) {
  std::map<std::string, double> counts;
  for (const Collective& call : step.first().collectives.value_or(std::vector<Collective>{})) {
    for (const std::string& key : call.op == "reduce_scatter" ? call.keys : Strings{}) ++counts[key];
  }
  return counts;
}

double squares_of(const auto& sums) {
  double squares = 0;
  for (const auto& [label, sum] : sums) squares += moments_of(sum, sum).aa;
  return squares;
}

// The lengths and counts of a sum, from its terms.
noise::SumObservation observe_terms(const SumCheck& check) {
  noise::SumObservation seen{.elements = elements(check.terms.all[0].source->entry.shape)};
  std::map<std::pair<int, Box>, std::pair<double, double>> counts;  // terms and additions, by rank and block
  double squares = 0;
  for (const Term& term : check.terms.all) {
    const capture::Entry& entry = term.source->entry;
    squares += term.weight() * entry.scale * entry.sketch->squares;
    seen.peak = std::max(seen.peak, std::abs(entry.scale) * entry.sketch->peak);
    seen.resolution = std::max(seen.resolution, capture::resolution(entry.sketch->values.dtype, seen.elements));
    seen.own = std::max(seen.own, unit_roundoff(entry.stored.dtype));
    auto& [terms, added] = counts[{term.rank, entry.box}];
    seen.microbatches = std::max(seen.microbatches, terms += static_cast<double>(term.source->terms));
    seen.added = std::max(seen.added, added += static_cast<double>(term.source->added));
  }
  seen.partial = std::sqrt(std::max({squares, check.size * check.size, squares_of(sums_by(check.terms, &Term::rank)),
                                     squares_of(sums_by(check.terms, &Term::microbatch))}));
  return seen;
}

class SumChecker {
 public:
  explicit SumChecker(const Step& step)
      : step_(step),
        declared_(step),
        scatters_(count_scatters(step)),
        reductions_(count_reductions(step)),
        alike_(NoiseModel::assumed(noise::rounding_of(step).compute).limit) {}

  SumCheck open(const std::string& key) const {
    SumCheck check{.key = key, .terms = terms_of(step_, key, alike_)};
    for (const Term& term : check.terms.all) term.add_to(check.sum);
    check.size = moments_of(check.sum, check.sum).norm();
    check.seen = observe_terms(check);
    add_types(check);
    for (const auto& [rank, entry] : step_.pieces(key)) {
      if (entry->absent) check.lacking.push_back(rank);
    }
    check.gradient = whole_tensor(&step_, key, check.terms.all[0].source->entry.shape);
    if (check.gradient) add_copies(check);
    if (!std::isfinite(check.seen.partial)) check.terms.unclear = "its contributions are too large to square";
    return check;
  }

 private:
  void add_types(SumCheck& check) const {
    noise::SumObservation& seen = check.seen;
    const capture::Entry& first = check.terms.all[0].source->entry;
    const DType gradient = step_.has(check.key) ? step_.dtype(check.key) : first.stored.dtype;
    const DType reduce = declared_.of(check.key).reduce.value_or(gradient);
    seen.ranks = step_.mesh().size(&Axis::splits_tokens) * check.terms.parts;
    seen.axes = static_cast<double>(step_.axes(&Axis::splits_tokens).size() + (check.terms.parts > 1 ? 1 : 0));
    seen.reductions = std::min(reductions_, seen.microbatches);
    // Each term goes straight into a reduction. A wrapper that puts that off keeps them in the dtype of either end.
    const auto scattered = scatters_.find(check.key);
    const bool direct = seen.axes == 1 && seen.microbatches <= (scattered == scatters_.end() ? 1 : scattered->second);
    const DType accumulate =
        step_.first().precision.accumulate.value_or(!direct && narrower(reduce, gradient) ? reduce : gradient);
    seen.cast = !direct || first.stored.dtype != reduce;
    seen.gradient = unit_roundoff(gradient);
    seen.reduce = unit_roundoff(reduce);
    seen.accumulate = unit_roundoff(accumulate);
    for (DType type : {gradient, reduce, accumulate, seen.added > 0 ? first.stored.dtype : gradient}) {
      // Some processors flush the values of fp32 and bf16 that are below the normal ones.
      const double smallest = type == DType::fp16 ? 0x1p-24 : type == DType::fp64 ? 0 : 0x1p-126;
      seen.grid = std::max(seen.grid, smallest * (type == gradient ? std::max(1.0, first.scale) : first.scale));
    }
  }

  static void add_copies(SumCheck& check) {
    noise::SumObservation& seen = check.seen;
    seen.resolution = std::max(seen.resolution, check.gradient->layout().resolution);
    for (std::size_t k : check.gradient->layout().distinct) {
      const capture::Folded sums = check.gradient->sketch(k);
      Proportion& copy = check.copies.emplace_back(proportion_of(sums.buckets, check.sum));
      copy.copy = k;
      if (sums.nans + sums.infinities > 0) copy.residual = HUGE_VAL;
      const double length = moments_of(sums.buckets, sums.buckets).norm();
      if (k == 0 && length > 0)
        seen.peak = std::max(seen.peak, sums.peak * std::min(check.size / length, seen.partial / sums.peak));
    }
  }

  const Step& step_;
  Declared declared_;
  std::map<std::string, double> scatters_;
  double reductions_, alike_;
};

double usual_factor(const Step& step) {
  const std::string loss = key_of(Kind::loss);
  if (!step.has(loss)) return 1.0 / step.mesh().size(&Axis::splits_tokens);
  double factor = 1;
  const capture::PartialAxes& partial = step.pieces(loss)[0].entry->partial;
  for (const std::string& axis : step.axes(&Axis::splits_tokens)) {
    const auto how = partial.find(axis);
    if (how == partial.end() || how->second == capture::Partial::avg) factor /= step.mesh().size({axis});
  }
  return factor;
}

// The run's usual factor where enough gradients have it, or that over the microbatches, as a schedule leaves it; else
// that of the median gradient. Zero is never the factor.
double common_factor(const Balance& balance, double microbatches) {
  std::vector<double> clear, all;
  const double mean = balance.usual / std::max(microbatches, 1.0);
  double usual = 0, averaged = 0;
  for (const SumCheck& check : balance.checks) {
    if (check.size <= check.limit) continue;
    for (const Proportion& copy : check.copies) {
      if (copy.factor == 0 || !std::isfinite(copy.residual)) continue;
      all.push_back(copy.factor);
      const bool telling = check.elements() >= margin::kLeastForFactor && check.terms.or_times == 1;
      if (telling && check.is_proportional(copy)) clear.push_back(copy.factor);
      usual += check.distance_of(copy, balance.usual) <= balance.usual * check.limit ? 1 : 0;
      averaged += check.distance_of(copy, mean) <= mean * check.limit ? 1 : 0;
    }
  }
  if (all.empty() || usual >= margin::kUsualShare * static_cast<double>(all.size())) return balance.usual;
  if (averaged >= margin::kUsualShare * static_cast<double>(all.size())) return mean;
  // A mean of two middle values would be the factor of no gradient.
  std::vector<double>& factors = clear.empty() ? all : clear;
  const auto middle = factors.begin() + (std::ssize(factors) - 1) / 2;
  std::ranges::nth_element(factors, middle);
  return *middle;
}

// Replicas that are nearly equal were parts after all, if the gradient says so.
void settle_replicas(SumCheck& check, double factor) {
  const double times = check.terms.or_times;
  if (times == 1 || !(check.distance_at(times * factor) < check.distance_at(factor))) {
    check.limit += check.terms.spread;
    return;
  }
  for (Term& term : check.terms.all) term.share *= times;
  for (double& bucket : check.sum) bucket *= times;
  for (Proportion& copy : check.copies) copy.factor /= times;
  check.size *= times;
  check.seen.partial *= times;
  check.seen.peak *= times;
  check.seen.ranks *= times;
  check.limit *= times * std::sqrt(times);
}

// A factor that was fitted is off by the rounding of a typical gradient: `doubt`, relatively.
void close(SumCheck& check, double factor, double doubt, const Overrides& overrides) {
  settle_replicas(check, factor);
  check.length = std::abs(factor) * check.size;
  check.allowed = std::abs(factor) * check.limit + doubt * check.length;
  // A bound on a gradient is one on its distance from the reference, and may well be zero.
  check.allowed = std::max(check.allowed, overrides.bound(check.key).value_or(0) * check.length);
  if (const auto own = overrides.bound(balance_key(check.key)); own && own != overrides.bound(check.key))
    check.allowed = *own * check.length;
  check.distance = check.distance_at(factor);
  const auto off = [&](const Proportion& copy) { return check.distance_of(copy, factor); };
  check.worst = check.copies.empty() ? 0 : std::ranges::max_element(check.copies, {}, off) - check.copies.begin();
  check.ok = check.distance <= check.allowed;
}

std::string why_unchecked(const Step& step) {
  if (!std::ranges::all_of(step.records(), [](const auto& record) { return record.contributions.has_value(); }))
    return "the capture has no contributions; gradparity.record writes them, unless balance=False";
  if (!step.aborted().empty()) return "the step ended early";
  return std::ssize(step.skipped()) == step.ranks() ? "a loss scaler skipped the step" : "";
}

bool is_left_out(const Step& step, const std::string& key) {
  return std::ranges::any_of(step.records(),
                             [&](const capture::Record& record) { return record.left_out.contains(key); });
}

}  // namespace

Moments moments_of(const Buckets& a, const Buckets& b) { return compare::moments_of(a.data(), b.data(), a.size()); }

Proportion proportion_of(const Buckets& values, const Buckets& sum) {
  const double factor = moments_of(values, sum).fit();
  Buckets scaled = sum;
  for (double& bucket : scaled) bucket *= factor;
  return {.factor = factor, .residual = moments_of(values, scaled).distance()};
}

std::string balance_key(const std::string& gradient) {
  return name_of(Stage::balance) + "/" + capture::name_in(gradient);
}

double SumCheck::distance_at(double factor) const {
  double furthest = !gradient || !lacking.empty() ? std::abs(factor) * size : 0;
  for (const Proportion& copy : copies) furthest = compare::larger(furthest, distance_of(copy, factor));
  return furthest;
}

bool SumCheck::is_proportional(const Proportion& copy) const { return copy.residual <= std::abs(copy.factor) * limit; }

SumChecks Balance::failing() const {
  SumChecks suspects;
  for (const SumCheck& check : checks) {
    if (!check.ok) suspects.push_back(&check);
  }
  return suspects;
}

Balance balance_of(const Step& step, const Overrides& overrides) {
  Balance balance{.usual = usual_factor(step), .unchecked = why_unchecked(step)};
  if (!balance.unchecked.empty()) return balance;
  const auto ignored = [&](const std::string& key) {
    return overrides.ignores(key) || overrides.ignores(balance_key(key));
  };
  Strings keys;
  for (const std::string& key : step.keys(Kind::grad)) {
    if (ignored(key)) continue;
    if (!step.contributions(key).empty()) {
      keys.push_back(key);
    } else if (compare::tensor_of(step, key)->norm(0, 2) != 0) {
      balance.left_out["autograd was not seen to produce it"].push_back(key);
    }
  }
  std::ranges::copy_if(step.contributed(), std::back_inserter(keys),
                       [&](const std::string& key) { return !step.has(key) && !ignored(key); });

  if (keys.empty()) {
    balance.unchecked = "every gradient is ignored, or lacks contributions";
    return balance;
  }
  const SumChecker checker(step);
  std::vector<SumCheck> opened(keys.size());
  parallel_for(keys.size(), [&](std::size_t i) { opened[i] = checker.open(keys[i]); });
  std::vector<double> roundings;
  for (SumCheck& check : opened) {
    if (!check.gradient && is_left_out(step, check.key)) check.terms.unclear = "the capture left it out";
    if (!check.terms.unclear.empty()) {
      balance.left_out[check.terms.unclear].push_back(check.key);
      continue;
    }
    const noise::Estimate estimate = NoiseModel::balance(check.seen, keys.size());
    check.limit = estimate.limit;
    if (check.size > 0)
      roundings.push_back((estimate.expected + check.seen.resolution * check.seen.partial) / check.size);
    balance.checks.push_back(std::move(check));
  }
  balance.factor = common_factor(balance, static_cast<double>(step.microbatches()));
  balance.doubt = balance.factor == balance.usual ? 0 : margin::kFittedFactor * noise::median(roundings);
  int exponent = 0;
  const bool divides_exactly = balance.factor == balance.usual && std::frexp(balance.factor, &exponent) == 0.5;
  for (SumCheck& check : balance.checks) {
    check.seen.divided = !divides_exactly;
    check.limit = NoiseModel::balance(check.seen, keys.size()).limit;
    close(check, balance.factor, balance.doubt, overrides);
  }
  if (std::ranges::all_of(balance.checks, [](const SumCheck& check) { return check.ok && check.negligible(); }))
    balance.unchecked = "no gradient has contributions that are larger than the rounding of their sum";
  return balance;
}

Balances balances_of(const Step& reference, const Step& candidate, const Overrides& overrides) {
  Balances both{balance_of(candidate, overrides)};
  const auto is_odd = [](const SumCheck& check) { return !check.ok || check.holds_more(); };
  if (reference.first().same_bits || std::ranges::any_of(both.candidate.checks, is_odd))
    both.reference = balance_of(reference, overrides);
  return both;
}

}  // namespace gradparity::diagnose::evidence
