#include "harness/diagnose/evidence/loss.h"

#include <algorithm>
#include <fmt/format.h>
#include <limits>
#include <numeric>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::diagnose::evidence {
namespace {

using capture::TensorView;

// A scalar over all ranks, whether it is stored as [] or [1]. Ranks with different rows have different values, so a
// writer that declares nothing of them is read as `averaged` or summed over the data axes.
std::optional<TensorView> scalar(const Step* step, Kind kind, bool averaged) {
  const std::string key = key_of(kind);
  if (step == nullptr || !step->has(key) || elements(step->shape(key)) != 1) return std::nullopt;
  std::vector<capture::Block> blocks = TensorView(*step, key).blocks();
  for (capture::Block& block : blocks)
    block = {{}, block.data, {}, block.dtype, block.scale, block.rank, block.partial};
  const TensorView view(*step, key, {}, blocks);
  if (!step->pieces(key).front().entry->partial.empty()) return view;
  AxisNames axes = step->axes(&Axis::splits_tokens);
  if (std::ranges::all_of(axes,
                          [&](const std::string& axis) { return compare::tensor_of(view)->spread_along(axis) == 0; }))
    return view;
  for (capture::Block& block : blocks) block.scale /= averaged ? step->mesh().size(axes) : 1;
  return TensorView(*step, key, {}, blocks).summed_over(axes);
}

double value_of(const TensorView& view) { return compare::read(view.copy(0), {0, 1})[0]; }
Values first_copy(const TensorView& view) { return compare::tensor_of(view)->copy(); }

struct Terms {
  std::vector<double> losses, tokens;
  double per_rank = 1;
};

// One loss and token count per data rank, or per microbatch of each.
std::optional<Terms> terms_of(const Step& step, bool microbatches) {
  const std::string loss_key = key_of(microbatches ? Kind::microbatch_loss : Kind::loss),
                    tokens_key = key_of(microbatches ? Kind::microbatch_tokens : Kind::tokens);
  Terms terms;
  if (!step.has(loss_key)) return std::nullopt;
  const AxisNames splitting = step.axes(&Axis::splits_tokens);
  const int holder = step.leader(step.pieces(loss_key)[0].rank, splitting);  // of the last stage
  for (int rank = 0; rank < step.ranks(); ++rank) {
    if (step.leader(rank, splitting) != holder) continue;
    const auto losses = step.values(loss_key, rank), tokens = step.values(tokens_key, rank);
    if (losses.empty() || losses.size() != tokens.size()) return std::nullopt;
    terms.losses.insert(terms.losses.end(), losses.begin(), losses.end());
    terms.tokens.insert(terms.tokens.end(), tokens.begin(), tokens.end());
    terms.per_rank = static_cast<double>(losses.size());
  }
  return terms;
}

// Gives each microbatch the same tokens over all ranks, as a reference does that takes a mean in each of its own.
void even_out_microbatches(Terms& terms) {
  const auto each = static_cast<std::size_t>(terms.per_rank);
  std::vector<double> totals(each);
  for (std::size_t i = 0; i < terms.tokens.size(); ++i) totals[i % each] += terms.tokens[i];
  for (std::size_t i = 0; i < terms.tokens.size(); ++i) terms.tokens[i] /= std::max(1.0, totals[i % each]);
}

enum class Parts : std::uint8_t { ranks, microbatches, ranks_in_each_microbatch };

std::optional<Reweighting> reweigh(const Step& step, Parts parts, double expected) {
  auto terms = terms_of(step, parts != Parts::ranks);
  if (!terms || terms->losses.size() < 2) return std::nullopt;
  if (parts == Parts::ranks_in_each_microbatch) even_out_microbatches(*terms);
  const bool microbatches = parts == Parts::microbatches;
  const auto count = static_cast<double>(terms->losses.size());
  double tokens = 0, weighted = 0, skew = 0;
  for (std::size_t i = 0; i < terms->losses.size(); ++i) {
    tokens += terms->tokens[i];
    weighted += terms->tokens[i] > 0 ? terms->losses[i] * terms->tokens[i] : 0;
  }
  for (double own : terms->tokens) skew += own > 0 ? own / tokens * std::pow(tokens / count / own - 1, 2) : 0;
  // A loop logs each mean as it is, or already divided by the microbatches, the ranks or both.
  std::vector<double> readings;
  for (double divisor : {1.0, terms->per_rank, count / terms->per_rank, count})
    readings.push_back(divisor * weighted / tokens);
  const double best = std::ranges::min(readings, {}, [&](double value) { return std::abs(value - expected); });
  const double plain = std::accumulate(terms->losses.begin(), terms->losses.end(), 0.0) / count;
  return Reweighting{best, std::sqrt(skew), microbatches, plain * best / (weighted / tokens)};
}

}  // namespace

std::string LossEvidence::describe_counts() const {
  return fmt::format("the ranks' losses have {} terms together, and the reference's has {}", *tokens, *expected_tokens);
}

void LossEvidence::allow_for(double factor) {
  if (factor == 1 || !loss || loss->ok || !loss->replicas_agree()) return;
  const double distance = std::abs(*combined / factor - *expected);
  if (distance > margin::kCarried * loss->allowed) return;
  loss->distance = std::min(distance, loss->allowed);
  loss->ok = true;
}

std::optional<double> tokens_of(const Step& step) {
  const auto tokens = scalar(&step, Kind::tokens, false);
  return tokens ? std::optional(value_of(*tokens)) : std::nullopt;
}

std::vector<double> by_rank(const Step& step, const std::string& key) {
  if (!step.has(key)) return {};
  std::vector<double> values(step.ranks(), std::numeric_limits<double>::quiet_NaN());
  for (const auto& [rank, entry] : step.pieces(key)) {
    if (!entry->empty()) values[rank] = entry->stored[0] * entry->scale;
  }
  return values;
}

LossEvidence compare_losses(const LossInputs& in, const NoiseModel& model, const Overrides& overrides) {
  const std::string key = key_of(Kind::loss), tokens_key = key_of(Kind::tokens);
  LossEvidence evidence;
  const auto tokens = scalar(&in.candidate, Kind::tokens, false),
             expected_tokens = scalar(&in.reference, Kind::tokens, false);
  if (tokens && expected_tokens && !overrides.ignores(tokens_key)) {
    evidence.tokens = value_of(*tokens);
    evidence.expected_tokens = value_of(*expected_tokens);
    // Equal counts with no declared combination may each be one rank's.
    const bool undeclared = in.candidate.pieces(tokens_key).front().entry->partial.empty();
    const double summed = *evidence.tokens * in.candidate.mesh().size(&Axis::splits_tokens);
    if (undeclared && summed == *evidence.expected_tokens) evidence.tokens = summed;
  }

  const auto seen = scalar(&in.candidate, Kind::loss, true), expected = scalar(&in.reference, Kind::loss, true);
  if (seen) evidence.combined = value_of(*seen);
  if (expected) evidence.expected = value_of(*expected);
  if (!seen || !expected || overrides.ignores(key)) return evidence;

  Comparison& loss = evidence.loss.emplace(
      Comparison{.key = key, .tensor = compare::tensor_of(*seen), .reference = first_copy(*expected)});
  if (const auto truth = scalar(in.truth, Kind::loss, true)) loss.truth = first_copy(*truth);
  if (const auto repeat = scalar(in.repeat, Kind::loss, true)) loss.repeat = first_copy(*repeat);
  measure(loss);
  // Terms of both signs can cancel, and leave their rounding errors.
  double size = std::max(loss.observed.size, in.reference.first().loss_size);
  const auto values = by_rank(in.candidate, key);
  const auto negative = [](double value) { return value < 0; };
  if (std::ranges::any_of(values, negative) && !std::ranges::all_of(values, negative)) {
    for (double value : values) size = std::max(size, std::abs(value));
  }
  const double stored = stored_roundoff(in.candidate, in.reference, key);
  const double length = model.loss({1, size, loss.observed.noise, loss.observed.repeat}, stored);
  allow(loss, length, length, overrides);

  const double gap = std::abs(*evidence.combined - *evidence.expected);
  for (Parts parts : {Parts::ranks, Parts::microbatches, Parts::ranks_in_each_microbatch}) {
    const auto reading = reweigh(in.candidate, parts, *evidence.expected);
    if (!reading || !(reading->skew > 0)) continue;
    // The reading must account for the loss that was logged, which a rightly weighted one it does not.
    if (!(std::abs(reading->plain - *evidence.combined) <=
          (margin::kMeanRoundings * stored + margin::kSameNumber) * size))
      continue;
    const double miss = std::abs(reading->loss - *evidence.expected);
    const bool best = !evidence.reweighted || miss < std::abs(evidence.reweighted->loss - *evidence.expected);
    // Losses that were weighted rightly grow with their tokens, so weighting them again adds about skew^2 to them.
    const bool not_weighted_yet = miss <= reading->skew * reading->skew * size * margin::kReweightedSkew;
    if (best && miss <= loss.allowed && (miss <= gap * margin::kReweightedGap || not_weighted_yet))
      evidence.reweighted = reading;
  }
  return evidence;
}

}  // namespace gradparity::diagnose::evidence
