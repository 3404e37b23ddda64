#include "harness/cli/process.h"

#include <cstdlib>
#include <initializer_list>

namespace gradparity::cli {
namespace {

int from_environment(std::initializer_list<const char*> names, int fallback) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return fallback;
}

}  // namespace

int process_index() { return from_environment({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}, 0); }
int process_count() { return from_environment({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, 1); }

}  // namespace gradparity::cli
