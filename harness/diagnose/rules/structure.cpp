// The two runs do not have the same parameters.

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

bool knows(const Step& step, const std::string& name) {
  return step.has(key_of(Kind::param, name)) || !step.pieces(key_of(Kind::grad, name)).empty();
}

// A parameter that starts as a copy of another is what a tied weight leaves when it comes apart.
std::optional<std::string> twin_of(const Step& step, const std::string& key) {
  const auto own = capture::kind(key) == Kind::param ? whole_values(&step, key, step.shape(key)) : std::nullopt;
  if (!own || step.shape(key).size() < 2) return std::nullopt;
  for (const std::string& other : step.keys(Kind::param)) {
    const auto values = other == key ? std::nullopt : whole_values(&step, other, step.shape(key));
    if (values && compare::moments(*own, *values).dd == 0) return capture::name_in(other);
  }
  return std::nullopt;
}

}  // namespace

Answer structure(const Question& asked) {
  const Evidence& evidence = asked.evidence;
  if (evidence.aborted()) return std::nullopt;  // what it lacks, it never got to
  const Step &reference = evidence.reference(), &candidate = evidence.candidate();
  Finding finding{.cause = Cause::structure};
  std::set<std::string> blamed;
  const auto blame = [&](const std::string& key, const std::string& what) {
    const std::string name = capture::name_in(key);
    if (evidence.overrides.ignores(key) || !blamed.insert(name).second) return;
    finding.tensors.push_back(key);
    if (finding.notes.size() < 4) finding.notes.push_back(name + " " + what);
  };

  std::map<std::string, bool> complete;
  for (const Comparisons* stage : {&evidence.state, &evidence.clipping.audit.clipped, &evidence.updates}) {
    for (const Comparison& tensor : *stage) complete[tensor.key] = tensor.tensor->layout().complete;
  }
  const auto held_whole = [&](const std::string& key) {
    return complete[key] || whole_values(&candidate, key, candidate.shape(key)).has_value();
  };

  for (const std::string& key : candidate.keys()) {
    const Kind kind = capture::kind(key);
    const std::string name = capture::name_in(key);
    if (kind != Kind::param && kind != Kind::grad && kind != Kind::buffer && kind != Kind::clipped &&
        kind != Kind::updated)
      continue;
    if (reference.has(key) && reference.shape(key) != candidate.shape(key)) {
      blame(key, fmt::format("has the shape {}, and {} in the reference", to_string(candidate.shape(key)),
                             to_string(reference.shape(key))));
    } else if (kind != Kind::grad && reference.has(key) && !held_whole(key)) {
      blame(key, "has elements that no rank holds");
    } else if (kind == Kind::param && !reference.keys(Kind::param).empty() && !reference.has(key)) {
      const auto twin = blamed.empty() ? twin_of(candidate, key) : std::nullopt;
      blame(key, twin ? fmt::format("is a copy of {}, where the reference has one tied weight", *twin)
                      : "is not in the reference");
    } else if (kind == Kind::grad && !reference.has(key) && !reference.keys(Kind::grad).empty() &&
               !reference.was_not_stepped(name)) {
      // Wrappers fill in zeros for parameters that took no part.
      const auto values = whole_values(&candidate, key, candidate.shape(key));
      if (values && compare::moments(*values, {}).aa == 0) continue;
      blame(key, knows(reference, name) ? "has a gradient, but none in the reference, where it is frozen or unused"
                                        : "is not in the reference");
    }
  }
  // Without its weights, a parameter that the candidate lacks looks like a lost gradient, unless names differ both
  // ways.
  const Kind kind = candidate.keys(Kind::param).empty() ? Kind::grad : Kind::param;
  for (const std::string& key : kind == Kind::grad && blamed.empty() ? Strings{} : reference.keys(kind)) {
    if (!candidate.has(key)) blame(key, "is not in the candidate");
  }
  if (finding.tensors.empty()) return std::nullopt;
  finding.message = with_verb(finding.tensors.size(), "parameter", "is", "are") + " not as in the reference";
  return finding;
}

}  // namespace gradparity::diagnose::rules
