#include "harness/diagnose/evidence/parts.h"
#include "harness/noise/model.h"

namespace gradparity::diagnose::evidence {
namespace {

// The gradient of a single row is one vector times another, and where one of them is a number whose terms cancel, all
// of its error is a factor. A truth shows that in the reference; without one, few terms make it likely.
bool rounds_to_factor(const Comparison& tensor, const NoiseModel& model, std::optional<double> terms) {
  if (!tensor.truth) return model.has_few_terms(terms);
  return std::abs(tensor.direct.fit() - 1) < NoiseModel::from_one_sample(std::abs(tensor.to_truth.fit() - 1));
}

double median_of(const std::map<std::string, double>& errors) {
  std::vector<double> all;
  all.reserve(errors.size());
  for (const auto& [key, error] : errors) all.push_back(error);
  return noise::median(all);
}

}  // namespace

Comparisons measure_kind(Kind kind, const Evidence& so_far) {
  Strings keys = so_far.reference().keys(kind);
  std::erase_if(keys, [&](const std::string& key) { return so_far.overrides.ignores(key); });
  Comparisons stage = pair_up_all(so_far.reference(), so_far.candidate(), keys);
  parallel_for(stage.size(), [&](std::size_t i) {
    Comparison& pair = stage[i];
    pair.truth = whole_values(so_far.baseline_truth(), pair.key, pair.tensor->shape());
    pair.repeat = whole_values(so_far.runs.repeat.get(), pair.key, pair.tensor->shape());
    measure(pair);
  });
  return stage;
}

void take_stated_noise(Comparisons& stage, const Evidence& so_far) {
  std::map<std::string, double> summing;
  // The reference adds up as many terms as the candidate, so without contributions it is taken to round as much.
  const auto& [own_sums, theirs] = so_far.balances;
  for (const Balance* balance : {&own_sums, theirs.checks.empty() ? &own_sums : &theirs}) {
    for (const SumCheck& check : balance->checks) summing[check.key] += std::abs(balance->factor) * check.limit;
  }
  const auto& stated = so_far.reference().first().noise;
  const auto repeat_noise =
      so_far.noise.rounding().same_bits ? std::map<std::string, double>{} : so_far.reference().first().repeat_noise;
  const double typical = median_of(stated), usual = median_of(repeat_noise);
  for (Comparison& tensor : stage) {
    noise::Observation& seen = tensor.observed;
    if (so_far.noise.rounding().same_bits) seen.summing = summing[tensor.key];
    const auto repeated = repeat_noise.find(tensor.key);
    if (!repeat_noise.empty())
      seen.repeat = std::max(seen.repeat, (repeated == repeat_noise.end() ? usual : repeated->second) * seen.size);
    if (!so_far.has_stated_noise()) continue;
    const auto own = stated.find(tensor.key);
    if (own == stated.end() || so_far.is_joined_besides()) {
      seen.repeat = std::max(seen.repeat, (own == stated.end() ? typical : own->second) * seen.size);
    } else {
      seen.noise = own->second * seen.size;
      // Nothing was measured of single elements, so those keep the dtype's bound.
      tensor.peak = std::max(0.0, tensor.peak - margin::kPeak * so_far.noise.assumed().limit);
    }
  }
}

void allow_for_cancelling(Comparisons& gradients, const NoiseModel& model) {
  const auto owner = [](const Comparison& tensor) { return tensor.key.substr(0, tensor.key.rfind('.') + 1); };
  std::map<std::string, double> magnitudes;  // by module
  for (const Comparison& tensor : gradients) {
    if (tensor.tensor->shape().size() < 2) continue;
    double& largest = magnitudes[owner(tensor)];
    largest = std::fmax(largest, tensor.observed.size / std::sqrt(static_cast<double>(tensor.observed.elements)));
  }
  for (Comparison& tensor : gradients) {
    if (tensor.tensor->shape().size() == 1)
      tensor.observed.summing += model.left_by_cancelling(tensor.observed, magnitudes[owner(tensor)]);
  }
}

bool truth_is_far(const Comparisons& gradients, const noise::Rounding& rounding, Index step) {
  const NoiseModel model(rounding, 0, typical_of(gradients));
  std::vector<double> apart;
  for (const Comparison& tensor : gradients) {
    const double distance = tensor.direct.distance() / tensor.observed.size;
    if (std::isfinite(distance)) apart.push_back(distance);
  }
  // One that is further still is of another run, which the decision has to say.
  const double noise = model.typical().noise, between = noise::median(apart), assumed = model.assumed().limit;
  return noise > margin::kFarShare * assumed && noise > margin::kFarRatio * between &&
         between <= margin::kNearShare * assumed && noise <= model.most_credible(step);
}

Comparisons doubtful_among(const Comparisons& gradients, const NoiseModel& model, std::optional<double> terms) {
  Comparisons doubtful;
  for (const Comparison& tensor : gradients) {
    const noise::Observation& seen = tensor.observed;
    const bool all_residue = seen.size < margin::kAllResidue * seen.noise.value_or(0);
    if (!tensor.ok || tensor.overridden || all_residue || seen.elements < margin::kLeastInDoubt) continue;
    const double strict = model.strict(seen.elements, tensor.direct.baseline(), seen.sketched);
    if (!(tensor.direct.distance() + tensor.spread > strict) || !(tensor.direct.bb > 0)) continue;

    Comparison alone{.key = tensor.key, .tensor = tensor.tensor, .reference = tensor.reference};
    measure(alone);
    if (!(alone.distance > strict)) continue;
    // What an explanation leaves may still hold the drift.
    alone.allowed = std::min(strict + model.drift() * alone.observed.size, alone.distance * margin::kWellExplained);
    alone.allowed_spread = margin::kReplicaShare * alone.allowed;
    alone.most_left = margin::kWellExplained;
    alone.rounds_to_factor = rounds_to_factor(tensor, model, terms);
    alone.ok = false;
    for (RankPart& part : alone.parts) allow_part(alone, part, alone.allowed);
    doubtful.push_back(std::move(alone));
  }
  return doubtful;
}

}  // namespace gradparity::diagnose::evidence
