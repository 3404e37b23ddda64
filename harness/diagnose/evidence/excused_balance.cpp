
#include "harness/diagnose/evidence/balance.h"
#include "harness/diagnose/evidence/parts.h"
#include "harness/diagnose/stage.h"

namespace gradparity::diagnose::evidence {
namespace {

// The imbalance of the worst copy, relatively: along the sum, and across it.
std::pair<double, double> shape_of(const SumCheck& check, double factor) {
  if (check.copies.empty()) return {-1, 0};
  const Proportion& copy = check.copies[check.worst];
  return {check.relative((copy.factor / factor - 1) * check.length), check.relative(copy.residual)};
}

}  // namespace

Balance balance_beside_reference(const Evidence& so_far) {
  Balance balance = so_far.balances.candidate;
  if (balance.failing().empty()) return balance;
  const Balance& theirs = so_far.balances.reference;
  std::map<std::string, const SumCheck*> expected;
  for (const SumCheck& check : theirs.checks) expected[check.key] = &check;
  std::map<std::string, const Comparison*> compared;
  for (const Comparison& gradient : so_far.gradients) compared[gradient.key] = &gradient;

  const auto is_shared = [&](const SumCheck& own) {
    if (!expected.contains(own.key)) {
      if (!own.gradient) return !so_far.reference().has(own.key);
      return compared.contains(own.key) && compared[own.key]->ok &&
             compared[own.key]->direct.distance() + compared[own.key]->spread <= margin::kWellExplained * own.distance;
    }
    const SumCheck& other = *expected[own.key];
    const auto [along, across] = shape_of(own, balance.factor);
    const auto [other_along, other_across] = shape_of(other, theirs.factor);
    // What is added to a gradient on purpose, such as noise, is only of the same size in both runs.
    const double allowed =
        own.relative(own.allowed) + other.relative(other.allowed) + margin::kWellExplained * other_across;
    return !other.ok && std::hypot(along - other_along, across - other_across) <= allowed;
  };
  std::erase_if(balance.checks, [&](const SumCheck& check) {
    if (check.ok || !is_shared(check)) return false;
    balance.left_out["both runs modify it in the same way after the backward pass"].push_back(check.key);
    return true;
  });
  if (balance.checks.empty())
    balance.unchecked = "both runs modify their gradients in the same way after the backward pass";
  return balance;
}

// An optimizer that sat out the step before may be meant to get that step's gradients too, which no capture holds.
Balance balance_alone(const Step& step, const Step* previous, const Overrides& overrides) {
  Balance balance = balance_of(step, overrides);
  std::erase_if(balance.checks, [&](const SumCheck& check) {
    // A sample's recorder says so itself, as the step before may be in no capture.
    const bool has_waited = (previous != nullptr && previous->was_not_stepped(capture::name_in(check.key))) ||
                            step.first().left_out.contains(balance_key(check.key));
    if (check.ok || !has_waited) return false;
    balance.left_out[kMayBeCarriedOver].push_back(check.key);
    return true;
  });
  return balance;
}

double late_factor(const Balance& balance) {
  const bool is_common = balance.unchecked.empty() && 2 * balance.failing().size() < balance.checks.size();
  return is_common ? balance.factor / balance.usual : 1;
}

std::shared_ptr<const Step> at_final_scale(const std::shared_ptr<const Step>& step, std::optional<LateFactor>& first) {
  const Balance balance = step->first().found_loss ? balance_of(*step, {}) : Balance{};
  double factor = late_factor(balance);
  if (!first) first = {factor, factor == 1 ? 0 : balance.doubt};
  if (!step->first().found_loss) return step;
  const double ratio = factor / first->value, whole = ratio < 1 ? 1 / std::round(1 / ratio) : std::round(ratio);
  if (std::abs(ratio / whole - 1) <= first->doubt + balance.doubt) factor = first->value * whole;
  if (factor == 1) return step;
  std::vector<capture::Record> records = step->records();
  for (capture::Record& record : records) {
    record.loss_size *= std::abs(factor);
    for (capture::Entry& entry : record.entries) {
      const Kind kind = capture::kind(entry.key);
      if (kind == Kind::loss || kind == Kind::microbatch_loss || stage_of(kind) == Stage::backward)
        entry.scale *= factor;
    }
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace gradparity::diagnose::evidence
