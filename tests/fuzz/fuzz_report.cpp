// Any text is refused with an InputError, or is a report that every format can show, and whose JSON is read again.

#include <cstring>

#include "harness/core/error.h"
#include "harness/report/formats.h"
#include "harness/report/outputs.h"
#include "harness/report/terminal.h"
#include "mutation.h"

using namespace gradparity;

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  static const Json kValues = Json::parse(R"([null, true, 0, 1, -1, 7, 0.5, 1e300, 2147483647, 9223372036854775807,
      "", "NaN", "Infinity", "pass", "fail", "inconclusive", "balance", "dtype", "fp64", "a.0.b", [], {}, [""], [0], [9, 0]])");
  static const Strings kFields{"refused",     "unexpected", "rank",     "ranks",       "module",  "stage",    "power",
                               "reason_code", "protection", "warnings", "differences", "samples", "bisection"};
  std::minstd_rand random(seed);
  Json json = Json::parse(data, data + size, nullptr, false);
  if (json.is_discarded() || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  const Json value = random() % 4 == 0 ? any_part(json, random) : kValues[random() % kValues.size()];
  change(any_part(json, random), kFields[random() % kFields.size()], value, random);
  const std::string text = dump(json);
  if (text.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::memcpy(data, text.data(), text.size());
  return text.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  report::Report saved;
  try {
    saved = report::from_json({reinterpret_cast<const char*>(data), size}, "input");
  } catch (const InputError&) {
    return 0;
  }
  for (const bool verbose : {false, true}) report::to_terminal(saved, {.verbose = verbose});
  saved = report::anonymous(std::move(saved));
  for (const auto render : {report::to_junit, report::to_markdown, report::to_html}) render(saved);
  report::from_json(report::to_json(saved), "output");
  return 0;
}
