#include "harness/diagnose/evidence/optimizers.h"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "harness/noise/margins.h"

namespace gradparity::diagnose::evidence {
namespace {

// The header keeps these as they were written, so any field may be missing or of another type.
const Json& field(const Json& object, const char* name) {
  static const Json kNone;
  return object.contains(name) ? object[name] : kNone;
}

double number(const Json& value) { return value.is_number() ? value.get<double>() : 0; }

ParameterGroup read_group(const Json& entry) {
  const Json &names = field(entry, "parameters"), &settings = field(entry, "settings"), &name = field(entry, "name");
  ParameterGroup group{.optimizer = name.is_string() ? name.get<std::string>() : "",
                       .has_others = !names.is_array() || entry.contains("others"),
                       .lr = number(field(settings, "lr"))};
  group.settings = settings;
  if (field(entry, "at").is_string()) group.at = entry["at"];
  if (field(entry, "kernel").is_string()) group.kernel = entry["kernel"];
  if (settings.contains("betas")) group.adaptive = number(field(settings, "eps"));
  for (const Json& pattern : names) {
    if (names.is_array() && pattern.is_string()) group.names.add(pattern);
  }
  return group;
}

void add_differences(const ParameterGroup& own, const ParameterGroup& expected, const std::string& name,
                     Strings& texts) {
  // These choose a kernel, or only remember something.
  static const std::set<std::string> kHarmless{"foreach",        "fused",      "capturable",
                                               "differentiable", "initial_lr", "name"};
  if (!own.settings.is_object()) return;
  const auto shown = [](const Json& json) {
    return json.is_number() ? fmt::format("{:.6g}", number(json)) : json.dump();
  };
  for (const auto& [setting, value] : own.settings.items()) {
    const Json& other = field(expected.settings, setting.c_str());
    const bool near = value.is_number() &&
                      std::abs(number(value) - number(other)) <= noise::margin::kSameNumber * std::abs(number(other));
    if (other.is_null() || other == value || near || kHarmless.contains(setting)) continue;
    const std::string text =
        fmt::format("{} is {}, and {} in the reference, for {}", setting == "lr" ? "the learning rate" : setting,
                    shown(value), shown(other), name);
    if (std::ranges::count(texts, text) == 0) texts.push_back(text);
  }
}

}  // namespace

Optimizers::Optimizers(const capture::Step& step) {
  std::vector<const Json*> seen;
  for (const capture::Record& record : step.records()) {
    const auto same = [&](const Json* other) { return *other == record.optimizers; };
    if (!record.optimizers.is_array() || std::ranges::any_of(seen, same)) continue;
    seen.push_back(&record.optimizers);
    for (const Json& entry : record.optimizers) groups_.push_back(read_group(entry));
  }
}

const ParameterGroup* Optimizers::group_of(const std::string& name) const {
  const auto found =
      std::ranges::find_if(groups_, [&](const ParameterGroup& group) { return group.names.matches(name); });
  return found == groups_.end() ? nullptr : &*found;
}

bool Optimizers::all_named() const {
  return std::ranges::none_of(groups_, &ParameterGroup::has_others) &&
         std::ranges::any_of(groups_, [](const ParameterGroup& group) { return !group.names.empty(); });
}

Strings differing_settings(const capture::Step& reference, const capture::Step& candidate, const Strings& keys) {
  const Optimizers own(candidate), theirs(reference);
  std::set<std::pair<const ParameterGroup*, const ParameterGroup*>> seen;
  Strings texts;
  for (const std::string& key : keys) {
    const std::string name = capture::name_in(key);
    const ParameterGroup* expected = theirs.group_of(name);
    if (expected == nullptr) continue;
    // Ranks whose settings differ each have a group of their own.
    for (const ParameterGroup& group : own.groups()) {
      if (group.names.matches(name) && seen.emplace(&group, expected).second)
        add_differences(group, *expected, name, texts);
    }
  }
  return texts;
}

}  // namespace gradparity::diagnose::evidence
