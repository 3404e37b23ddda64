// Any text is refused with an InputError, or is a layout that its own name gives back.

#include <cstdint>
#include <cstdlib>

#include "harness/core/error.h"
#include "harness/scenario/layout.h"

using gradparity::scenario::Layout;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Layout layout;
  try {
    layout = Layout::parse({reinterpret_cast<const char*>(data), size});
  } catch (const gradparity::InputError&) {
    return 0;
  }
  if (Layout::parse(layout.name()) != layout || layout.mesh().size() != layout.ranks()) std::abort();
  return 0;
}
