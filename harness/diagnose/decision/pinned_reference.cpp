#include "harness/diagnose/decision/pinned_reference.h"

#include <fmt/format.h>

#include "harness/core/text.h"
#include "harness/diagnose/decision/order.h"

namespace gradparity::diagnose::decision {
namespace {

// Among a reference's pins, this says only that its own weights have confirmed an inferred layout.
constexpr const char* kConfirmsLayout = "layout";

std::optional<std::string> first_caveat(const capture::Capture& reference) {
  for (Index number : reference.steps()) {
    const auto step = reference.step(number);
    for (const capture::Record& record : step->records()) {
      if (!record.caveats.empty()) return record.caveats[0].text;
    }
  }
  return std::nullopt;
}

std::string describe_pins(const Strings& pins) {
  static const std::map<std::string, std::string> kWords{{"optimizer", "optimizer state"},
                                                         {"settings", "optimizer settings"},
                                                         {"rng", "random numbers"},
                                                         {"gradients", "gradients for its update"},
                                                         {"routing", "choice of experts"}};
  Strings words;
  for (const std::string& pin : pins) {
    if (pin != kConfirmsLayout) words.push_back(kWords.contains(pin) ? kWords.at(pin) : pin);
  }
  return in_words(words, "and", words.size());
}

// The weights confirm an inferred layout if they are the reference's own, and else a forward pass that matches does.
bool may_be_misplaced(const Judgement& compared, const capture::Capture& reference, const capture::Capture& candidate) {
  if (compared.findings.empty() || !candidate.first_step()->first().inferred_layout) return false;
  if (std::ranges::count(reference.first_step()->first().pins, kConfirmsLayout) > 0) return false;
  const Finding& first = compared.findings[0];
  if (first.step > candidate.steps().front()) return false;  // a whole step has matched
  const bool has_outputs = std::ranges::count(compared.checked, Named(Stage::forward)) > 0;
  const bool only_a_place = first.cause == Cause::unexplained || first.cause == Cause::backward_divergence;
  return first.stage.known() <= Stage::loss || (only_a_place && !has_outputs);
}

bool is_own(const char* pin, const capture::Capture& pinned) {
  return std::ranges::count(pinned.first_step()->first().own, pin) > 0;
}

bool has_other_batch(const Judgement& compared, const capture::Capture& pinned) {
  return !compared.findings.empty() && compared.findings[0].cause == Cause::data_mismatch && !is_own("batches", pinned);
}

// Parity holds, but both runs may be wrong alike, as when a weight is in no optimizer.
void warn_of_common_fault(const Judgement& alone, const char* other, Judgement& compared) {
  if (alone.findings.empty()) return;
  compared.warnings.push_back(
      fmt::format("the job matches its {}, so both may have this fault: {}", other, alone.findings[0].message));
}

}  // namespace

bool wants_reference(const Judgement& alone) {
  if (alone.findings.empty()) return alone.reason_code != Reason::unknown_axis_role;
  const Finding& first = alone.findings[0];
  return first.stage != Stage::state && first.stage != Stage::data && first.cause != Cause::collective_mismatch &&
         first.cause != Cause::missing_wait;
}

Judgement without_reference(Judgement alone, const NoVerdict& why) {
  const std::string text = "there is no reference: " + why.text;
  if (alone.verdict == Verdict::fail) {
    alone.notes.push_back(text);
  } else if (why.code == Reason::interrupted) {
    alone.withhold({why.code, text});
  } else {
    alone.withhold({why.code, text + ". Give `check --reference` a command that takes this step on one device"});
    alone.notes.emplace_back(
        "if no device holds the model, `check --no-reference` checks far less: no forward pass, loss or common factor");
  }
  return alone;
}

Judgement with_pinned_reference(Judgement alone, Judgement compared, const capture::Capture& reference,
                                const capture::Capture& candidate) {
  if (compared.verdict == Verdict::pass) {
    // The reference has no say on a step that it did not take.
    if (!alone.findings.empty() && !reference.has(alone.findings[0].step)) return alone;
    const Strings pins = reference.last_step()->first().pins;
    compared.notes.push_back(fmt::format("the reference was given the job's {}", describe_pins(pins)));
    warn_of_common_fault(alone, "reference", compared);
    return compared;
  }
  if (may_be_misplaced(compared, reference, candidate)) {
    return Judgement::without_verdict(
        {Reason::unknown_axis_role,
         "the places of the job's shards were inferred from the reference's shapes, and the runs differ, as they would "
         "if a fused weight were cut in sections. Build the whole weights from one seed in both runs, so that their "
         "values confirm the places, or record the loop with gradparity.record and placement="});
  }
  const bool other_batch = has_other_batch(compared, reference);
  if (const auto caveat = first_caveat(reference); caveat || other_batch) {
    const std::string why =
        "the one that ran is not like the job, since " + caveat.value_or("it got a different batch");
    return without_reference(std::move(alone), {Reason::reference_differs, why});
  }
  alone.notes.emplace_back("the comparison with the reference names no cause, so this is what the job shows by itself");
  return leads_over_comparison(alone, compared) ? std::move(alone) : std::move(compared);
}

Judgement with_baseline(Judgement alone, Judgement compared, const capture::Capture& candidate) {
  const Strings pins = candidate.last_step()->first().pins;
  if (compared.verdict == Verdict::pass) {
    if (!pins.empty())
      compared.notes.push_back(fmt::format("the job was given the baseline's {}", describe_pins(pins)));
    warn_of_common_fault(alone, "baseline", compared);
    return compared;
  }
  std::optional<std::string> why = first_caveat(candidate);
  if (has_other_batch(compared, candidate))
    why = "it has other rows, and only a DataLoader's plain samples and random numbers can be replayed";
  const bool has_own_weights = std::ranges::count(pins, "weights") == 0 && !is_own("weights", candidate);
  if (has_own_weights && !compared.findings.empty() && compared.findings[0].cause == Cause::initial_state)
    why = fmt::format(
        "a sketched baseline holds no weights, and the job begins with others, such as {}. Begin both "
        "from one seed or checkpoint",
        compared.findings[0].tensors.at(0));
  if (!why) return leads_over_comparison(alone, compared) ? std::move(alone) : std::move(compared);
  const std::string text = "the job cannot be compared with its baseline: " + *why;
  if (alone.verdict != Verdict::fail) return Judgement::without_verdict({Reason::reference_differs, text});
  alone.notes.push_back(text);
  return alone;
}

}  // namespace gradparity::diagnose::decision
