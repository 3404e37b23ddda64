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
  if (call.group) text += fmt::format(" over {} ranks", *call.group);
  if (!call.phase.empty()) text += call.phase == "before" ? ", before the forward pass" : ", in " + call.phase;
  if (!call.at.empty()) text += ", at " + call.at;
  return text;
}

}  // namespace gradparity::inline core
