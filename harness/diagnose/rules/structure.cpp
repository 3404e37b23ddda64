// The two runs do not have the same parameters.

#include <algorithm>

#include "harness/diagnose/rules.h"
#include "harness/diagnose/wording.h"

namespace gradparity::diagnose::rules {
namespace {

bool knows(const Step& step, const std::string& name) {
  return step.has("param/" + name) || !step.pieces("grad/" + name).empty();
}

// A parameter that starts as a copy of another is what a tied weight leaves when it comes apart.
std::optional<std::string> twin_of(const Step& step, const std::string& key) {
  const auto own = key.starts_with("param/") ? whole_field(&step, key, step.shape(key)) : std::nullopt;
  if (!own || own->shape().size() < 2) return std::nullopt;
  for (const std::string& other : step.keys("param")) {
    const auto values = other == key ? std::nullopt : whole_field(&step, other, own->shape());
    if (values && compare::measure(*own, *values).dd == 0) return capture::name_in(other);
  }
  return std::nullopt;
}

}  // namespace

Answer structure(const Evidence& evidence) {
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  Finding finding{.cause = "structure", .message = "the parameters are not the reference's"};
  std::set<std::string> blamed;
  const auto blame = [&](const std::string& key, const std::string& what) {
    const std::string name = capture::name_in(key);
    if (evidence.overrides.ignores(key) || !blamed.insert(name).second) return;
    finding.tensors.push_back(key);
    if (finding.notes.size() < 4) finding.notes.push_back(name + " " + what);
  };

  for (const std::string& key : candidate.keys()) {
    const std::string kind = capture::kind_of(key), name = capture::name_in(key);
    if (kind != "param" && kind != "grad" && kind != "buffer" && kind != "clipped" && kind != "updated") continue;
    if (reference.has(key) && reference.shape(key) != candidate.shape(key)) {
      blame(key, fmt::format("has the shape {}, and {} in the reference", to_string(candidate.shape(key)),
                             to_string(reference.shape(key))));
    } else if (kind != "grad" && reference.has(key) && !TensorView(candidate, key).complete()) {
      blame(key, "has elements that no rank holds");
    } else if (kind == "param" && !reference.keys("param").empty() && !reference.has(key)) {
      const auto twin = blamed.empty() ? twin_of(candidate, key) : std::nullopt;
      blame(key, twin ? fmt::format("is a copy of {}, where the reference has one tied weight", *twin)
                      : "is not in the reference");
    } else if (kind == "grad" && !reference.has(key) && !reference.keys("grad").empty()) {
      // Wrappers fill in zeros for parameters that took no part.
      const TensorView view(candidate, key);
      if (view.complete() && compare::norm(view.copy(0), 2) == 0) continue;
      blame(key, knows(reference, name) ? "has a gradient, but none in the reference, where it is frozen or unused"
                                        : "is not in the reference");
    }
  }
  // Without its weights, a parameter that the candidate lacks looks like a lost gradient, unless names differ both
  // ways.
  const std::string kind = !candidate.keys("param").empty() ? "param" : blamed.empty() ? "" : "grad";
  for (const std::string& key : reference.keys(kind)) {
    if (!candidate.has(key)) blame(key, "is not in the candidate");
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = with_verb(finding.tensors.size(), "parameter", "is", "are") + " not as in the reference";
  return finding;
}

}  // namespace gradparity::diagnose::rules
