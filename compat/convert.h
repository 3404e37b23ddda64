// Between the released types of harness/diagnose and the current ones.
#pragma once

#include "harness/compare/stored_tensor.h"
#include "harness/diagnose/decision/doubts.h"
#include "harness/diagnose/decision/root_cause.h"
#include "harness/diagnose/decision/summary.h"
#include "harness/diagnose/evidence.h"
#include "harness/diagnose/rules/shared/alone.h"

namespace gradparity::diagnose::compat {

evidence::Comparison current(const Comparison& tensor);
evidence::Comparisons current(const Comparisons& stage);
evidence::ClipAudit current(const ClipAudit& audit, const Step& step);
evidence::RowMatch current(const RowMatch& rows);
evidence::History current(const History& history);
evidence::Sides current(const Sides& sides);
noise::Rounding current(const compare::Rounding& rounding);

Comparison released(const evidence::Comparison& tensor);
Comparisons released(const evidence::Selection& stage);
ClipAudit released(const evidence::ClipAudit& audit);
RowMatch released(const evidence::RowMatch& rows);
LossEvidence released(const evidence::LossEvidence& loss);
History released(const evidence::History& history);

// Released evidence has had whatever does not count taken out of it, so all of this one's is admitted.
struct Current {
  explicit Current(const Evidence& from);
  Current(const Current&) = delete;  // `step` refers to `history`
  Current& operator=(const Current&) = delete;

  evidence::History history;
  evidence::Evidence step;
  decision::Coverage coverage;
};

}  // namespace gradparity::diagnose::compat
