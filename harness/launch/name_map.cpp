#include <algorithm>
#include <fmt/format.h>

#include "harness/core/fields.h"
#include "harness/launch/job.h"

namespace gradparity::launch {
namespace {

Strings patterns_of(const Value& field) {
  Strings patterns = field.strings();
  if (patterns.empty() || std::ranges::count(patterns, "") > 0)
    field.refuse("is empty; give a name, or a list of names");
  return patterns;
}

Json read_rule(const Value& item) {
  constexpr Index kMostGroups = 1 << 20, kLastDim = 15;
  item.allow({"job", "reference", "dim", "groups", "transposed"});
  const Strings job = patterns_of(item["job"]), reference = patterns_of(item["reference"]);
  if (job.size() > 1 && reference.size() > 1)
    item.refuse("both sides are lists; give one fused weight on one side, and its parts on the other");
  for (const Strings* side : {&job, &reference}) {
    for (const std::string& pattern : *side) {
      if (std::ranges::count(pattern, '*') == std::ranges::count(job[0], '*')) continue;
      item.refuse(fmt::format("{} and {} differ in their number of *; each stands for the same text in all names",
                              job[0], pattern));
    }
  }
  return {{"job", job},
          {"reference", reference},
          {"dim", item["dim"].integer_or(0, 0, kLastDim)},
          {"groups", item["groups"].integer_or(1, 1, kMostGroups)},
          {"transposed", item["transposed"].boolean_or(false)}};
}

}  // namespace

Json read_name_map(const Path& file) {
  constexpr std::size_t kMostBytes = 16 << 20;
  const Json text = parse_written_json(read_file(file, kMostBytes), file.string());
  const Value map(text, file.string());
  map.allow({"format", "names"});
  map["format"].integer_or(1, 1, 1);
  Json rules = Json::array();
  for (const Value& item : map["names"].items()) rules.push_back(read_rule(item));
  if (rules.empty())
    map["names"].refuse(R"(is missing or empty; list pairs such as {"job": "a.*", "reference": "b.*"})");
  return {{"source", file.string()}, {"rules", std::move(rules)}};
}

}  // namespace gradparity::launch
