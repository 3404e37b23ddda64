// The ranks together did not see the reference's rows.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {

Answer data_mismatch(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  const RowMatch& rows = evidence.rows.candidate;
  Finding finding{.cause = Cause::data_mismatch, .tensors = rows.keys, .axis = rows.axis};
  if (rows.replicas_differ) {
    finding.message = fmt::format("the ranks of axis {} should share a batch, but have different ones", *rows.axis);
    return finding;
  }
  // A step that ended early has not read all of its microbatches.
  const bool stopped = evidence.aborted();
  if (rows.state == RowMatch::State::different && !(stopped && rows.repeated + rows.foreign == 0)) {
    finding.message = "the ranks together did not see the reference's samples";
    finding.notes.push_back(
        fmt::format("they saw {} for the reference's {}: {} missing, {} seen again, {} not in the reference",
                    counted(rows.seen, "sample"), rows.expected, rows.missing, rows.repeated, rows.foreign));
    if (rows.missing + rows.repeated + rows.foreign == 0)
      finding.notes = {"the samples start alike, but are cut to other lengths"};
    if (rows.axis) finding.notes.push_back(fmt::format("all ranks of axis {} have the same batch", *rows.axis));
    finding.evidence = {{"missing", rows.missing}, {"repeated", rows.repeated}, {"foreign", rows.foreign}};
    return finding;
  }
  if (const Selection& inputs = asked.suspects; !inputs.empty()) {
    finding.tensors = keys_of(inputs);
    finding.message = with_verb(inputs.size(), "input", "differs", "differ") + " from the reference's";
    finding.notes.push_back(against_bound(worst_of(inputs)));
    return finding;
  }
  // Runs count their tokens in many ways, so the counts speak only where the rows can't and the gradients differ.
  const LossEvidence& loss = evidence.loss;
  const bool differ = !evidence.overflowed() && !failing(evidence.gradients).empty();
  if (!loss.counts_differ() || rows.state == RowMatch::State::matched || stopped || !differ) return std::nullopt;
  finding.tensors = {key_of(Kind::tokens)};
  finding.message = loss.describe_counts();
  finding.evidence = {{"tokens", *loss.tokens}, {"reference_tokens", *loss.expected_tokens}};
  return finding;
}

}  // namespace gradparity::diagnose::rules
