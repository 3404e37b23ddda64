#include "harness/faults/catalogue.h"
#include "harness/report/terminal.h"
#include "harness/run/commands.h"

namespace gradparity::run {
namespace {

Strings limits_of(const faults::Fault& fault) {
  Strings limits;
  for (const auto& [limit, name] : {std::pair(faults::kParameters, "parameters"), std::pair(faults::kRanks, "ranks"),
                                    std::pair(faults::kStep, "step"), std::pair(faults::kFactor, "factor")}) {
    if ((fault.limits & limit) != 0) limits.emplace_back(name);
  }
  return limits;
}

// The fault's self-test scenario, cut down to the last layout and precision where it applies.
Json example_of(const faults::Fault& fault) {
  Json example = scenario_for(fault);
  const scenario::Scenario scenario = scenario::parse_scenario(example);
  const auto model = reference::make_model(scenario);
  for (const scenario::Layout& layout : scenario.layouts) {
    for (const scenario::Precision& precision : scenario.precisions) {
      if (faults::obstacle({{fault.name}}, {*model, scenario, layout, precision, at::kCPU, true})) continue;
      example["layouts"] = Json::array({layout.name()});
      example["precisions"] = Json::array({precision.name});
      if (precision.compute == DType::bf16) break;
    }
  }
  example["name"] = fault.name;
  example["faults"] = Json::array({fault.name});
  example["expect"] = {{"verdict", "fail"}, {"cause", fault.cause.name()}};
  return example;
}

std::string as_json() {
  Json list = Json::array();
  for (const faults::Fault& fault : faults::catalogue()) {
    if (fault.cause.empty()) continue;
    list.push_back({{"name", fault.name},
                    {"cause", fault.cause.name()},
                    {"mechanism", fault.mechanism},
                    {"applies", where_it_applies(fault)},
                    {"limits", limits_of(fault)},
                    {"needs_reference", !why_it_needs_a_reference(fault).empty()},
                    {"example", example_of(fault)}});
  }
  return list.dump(1) + "\n";
}

std::string as_text() {
  std::string text, crashes;
  for (const faults::Fault& fault : faults::catalogue()) {
    if (fault.cause.empty()) {
      crashes += report::wrap(fmt::format("  {:<20}", fault.name), fault.mechanism, 22);
      continue;
    }
    const Strings limits = limits_of(fault);
    text += fmt::format("{:<28}cause: {}\n", fault.name, fault.cause.name()) +
            report::wrap("    ", fault.mechanism, 4) +
            report::wrap("    ",
                         fmt::format("Applies {}.{}", where_it_applies(fault),
                                     limits.empty() ? "" : fmt::format(" Takes {}.", fmt::join(limits, ", "))),
                         4);
  }
  return text + "\nCrashes and hangs, which test how a job ends and have no cause:\n" + crashes;
}

}  // namespace

int faults_command(bool json) {
  if (launcher_rank().value_or(0) == 0) report::print(json ? as_json() : as_text());
  return kParity;
}

}  // namespace gradparity::run
