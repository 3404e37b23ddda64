#include "harness/core/launcher_rank.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace gradparity::inline core {
namespace {

std::optional<int> first_number_in(std::initializer_list<const char*> variables) {
  for (const char* name : variables) {
    const char* text = std::getenv(name);
    int number = 0;
    if (text != nullptr && std::from_chars(text, text + std::strlen(text), number).ec == std::errc{}) return number;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> launcher_rank() { return first_number_in({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}); }
int launcher_size() { return first_number_in({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}).value_or(1); }

}  // namespace gradparity::inline core
