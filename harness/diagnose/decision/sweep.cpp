#include "harness/diagnose/decision/sweep.h"

#include "harness/core/text.h"

namespace gradparity::diagnose::decision {
namespace {

bool has(const Strings& items, const std::string& item) { return std::ranges::find(items, item) != items.end(); }

void add(Strings& items, const std::string& item) {
  if (!has(items, item)) items.push_back(item);
}

// "fsdp=2,tp=2,sp" is made of fsdp, tp and sp. An axis of one rank does nothing.
Strings ingredients_of(const std::string& layout) {
  Strings names;
  for (const std::string& part : split(layout, ',')) {
    if (part != "single" && !part.ends_with("=1")) add(names, part.substr(0, part.find('=')));
  }
  return names;
}

Strings ingredients_of(const Strings& layouts) {
  Strings names;
  for (const std::string& layout : layouts) {
    for (const std::string& name : ingredients_of(layout)) add(names, name);
  }
  return names;
}

std::string pass(const Strings& items) { return in_words(items) + (items.size() == 1 ? " passes" : " pass"); }

// The condition that tells the failing layouts from the passing ones, as in "tp", "fsdp and tp" or "ddp or fsdp".
std::string condition(const Strings& failing, const Strings& passing) {
  const auto all_have = [](const Strings& layouts, const std::string& name) {
    return std::ranges::all_of(layouts, [&](const std::string& layout) { return has(ingredients_of(layout), name); });
  };
  const Strings innocent = ingredients_of(passing);
  Strings common, guilty;
  for (const std::string& name : ingredients_of(failing)) {
    if (all_have(failing, name)) common.push_back(name);
    if (!has(innocent, name)) guilty.push_back(name);
  }
  const auto holds = [](const std::string& layout, const Strings& names) {
    return std::ranges::count_if(ingredients_of(layout), [&](const std::string& name) { return has(names, name); });
  };
  for (const std::string& name : common) {
    if (has(guilty, name)) return name;
  }
  if (std::ranges::none_of(passing,
                           [&](const std::string& layout) { return holds(layout, common) == common.size(); })) {
    return in_words(common);
  }
  const auto covered = [&](const Strings& names) {
    return std::ranges::all_of(failing, [&](const std::string& layout) { return holds(layout, names) > 0; });
  };
  if (!covered(guilty)) return "";
  for (std::size_t i = guilty.size(); i-- > 0;) {
    Strings fewer = guilty;
    fewer.erase(fewer.begin() + i);
    if (covered(fewer)) guilty = fewer;
  }
  return in_words(guilty, "or");
}

std::string layout_note(const Strings& failing, const Strings& passing, const Strings& refused) {
  if (passing.empty() && !refused.empty()) {
    const std::string blamed = condition(failing, refused);
    return blamed.empty() ? "every layout fails that the fault can apply to"
                          : fmt::format("every layout with {} fails; the fault cannot apply to the others", blamed);
  }
  if (passing.empty()) {
    return has(failing, "single") ? "every layout fails, even single, so the cause needs no sharding"
                                  : "no layout passes";
  }
  const std::string blamed = condition(failing, passing);
  if (blamed.empty()) {
    return fmt::format("passing layouts: {}; failing: {}", fmt::join(passing, " | "), fmt::join(failing, " | "));
  }
  const Strings innocent = ingredients_of(passing);
  const bool jointly = blamed.find(" and ") != std::string::npos;
  return fmt::format("{}{}; every layout with {} fails", pass(innocent.empty() ? passing : innocent),
                     jointly ? " in other combinations" : "", blamed);
}

}  // namespace

Verdict overall_verdict(const RunVerdicts& runs) {
  const auto any = [&](Verdict verdict) {
    return std::ranges::any_of(runs, [&](const RunVerdict& run) { return !run.refused && run.verdict == verdict; });
  };
  if (any(Verdict::fail)) return Verdict::fail;
  return any(Verdict::pass) && !any(Verdict::inconclusive) ? Verdict::pass : Verdict::inconclusive;
}

Strings blame_axes(const RunVerdicts& runs) {
  Strings failing_layouts, failing_precisions, passing_layouts, passing_precisions, refused_layouts;
  for (const RunVerdict& run : runs) {
    if (run.refused || run.verdict != Verdict::fail) continue;
    add(failing_layouts, run.layout);
    add(failing_precisions, run.precision);
  }
  if (failing_layouts.empty()) return {};
  // A pass is evidence only where it differs from a failure in layout or in precision, and not in both.
  bool mixed = false;
  for (const RunVerdict& run : runs) {
    if (run.refused && !has(failing_layouts, run.layout)) add(refused_layouts, run.layout);
    if (run.refused || run.verdict != Verdict::pass) continue;
    const bool layout_fails = has(failing_layouts, run.layout),
               precision_fails = has(failing_precisions, run.precision);
    if (precision_fails && !layout_fails) add(passing_layouts, run.layout);
    if (layout_fails && !precision_fails) add(passing_precisions, run.precision);
    mixed = mixed || (layout_fails && precision_fails);
  }
  Strings notes;
  if (failing_layouts.size() + passing_layouts.size() + refused_layouts.size() > 1) {
    notes.push_back(layout_note(failing_layouts, passing_layouts, refused_layouts) +
                    (mixed ? ", though not in every precision" : ""));
  }
  if (!passing_precisions.empty()) {
    notes.push_back(fmt::format("{}; only {} fail{}", pass(passing_precisions), in_words(failing_precisions),
                                failing_precisions.size() == 1 ? "s" : ""));
  }
  return notes;
}

}  // namespace gradparity::diagnose::decision
