#include "harness/core/collective.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace gradparity::inline core {

std::string describe(const Collective& call) {
  std::string text = call.op;
  if (!call.reduce.empty()) text += fmt::format("({})", call.reduce);
  if (call.elements && call.dtype) text += fmt::format(" of {} {}", *call.elements, name_of(*call.dtype));
  if (call.peer) text += fmt::format(" {} rank {}", call.op == "receive" ? "from" : "to", *call.peer);
  if (!call.axes.empty()) text += fmt::format(" over {}", fmt::join(call.axes, ","));
  if (!call.phase.empty()) text += ", in " + call.phase;
  return text;
}

}  // namespace gradparity::inline core
