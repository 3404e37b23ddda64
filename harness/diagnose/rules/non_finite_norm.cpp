// A logged norm is a NaN or an infinity.

#include "harness/diagnose/rules/shared/parts.h"

namespace gradparity::diagnose::rules {

Answer non_finite_norm(const Question& asked) {
  if (asked.evidence.skipped()) return std::nullopt;
  for (const NormAudit& norm : asked.evidence.clipping.audit.norms) {
    if (norm.ok()) continue;
    if (Answer finding = first_non_finite(norm.clip.norm_key, *norm.tensor, nullptr)) return finding;
  }
  return std::nullopt;
}

}  // namespace gradparity::diagnose::rules
