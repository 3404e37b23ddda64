// Any text is refused with an InputError, or is a scenario that survives being written and read.

#include <cstdint>
#include <cstdlib>

#include "harness/core/error.h"
#include "harness/scenario/scenario.h"

using namespace gradparity;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Json resolved;
  try {
    const Json json = parse_written_json({reinterpret_cast<const char*>(data), size}, "input");
    // A checkpoint is a path, and the fuzzer has no business in the file system.
    if (dump(json).find("\"checkpoint\"") != std::string::npos) return -1;
    resolved = to_json(scenario::parse_scenario(json));
  } catch (const InputError&) {
    return 0;
  }
  if (to_json(scenario::parse_scenario(resolved)) != resolved) std::abort();
  return 0;
}
