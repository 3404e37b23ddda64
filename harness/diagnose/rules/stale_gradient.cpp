// The gradient is this step's plus the previous step's.

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {

Answer stale_gradient(const Evidence& evidence, const Suspects& suspects) {
  const Step* previous = evidence.history.previous.get();
  if (previous == nullptr) return std::nullopt;
  // What stays behind was usually clipped in place. A capture without clipped/ still gives the coefficient.
  const ClipAudit clips = suspects.empty() || !previous->keys("clipped").empty()
                              ? ClipAudit{}
                              : audit_clipping(*previous, previous->first().clips, {}, {});
  std::vector<double> factors{1};
  for (const NormAudit& norm : clips.norms) factors.push_back(norm.coefficient);
  // A wrapper that sums its replicas adds what each of them kept.
  for (std::size_t i = 0, count = factors.size(); i < count; ++i)
    factors.push_back(factors[i] * previous->mesh().size(Role::data));

  const auto stale = [&](const Comparison* tensor) {
    for (const char* kind : {"clipped/", "grad/"}) {
      const auto old = whole_field(previous, kind + capture::name_in(tensor->key), tensor->view.shape());
      for (double factor : old ? factors : std::vector<double>{}) {
        const double growth = 1 + factor * compare::norm(*old, 2) / tensor->observed.size;
        if (tensor->explained_by(tensor->baseline() + *old * factor, growth)) return true;
      }
    }
    return false;
  };
  Finding finding{.cause = "stale_gradient"};
  for (const Comparison* tensor : suspects) {
    if (stale(tensor)) finding.tensors.push_back(tensor->key);
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = with_verb(finding.tensors.size(), "gradient", "still holds", "still hold") + " the previous step's";
  finding.notes.push_back(
      fmt::format("each matches the reference's plus what step {} left behind", previous->number()));
  return finding;
}

}  // namespace gradparity::diagnose::rules
