#include "harness/diagnose/inspect.h"

#include <algorithm>
#include <fmt/ranges.h>

#include "harness/core/parallel.h"
#include "harness/diagnose/evidence/replicas.h"

namespace gradparity::diagnose {
namespace {

using capture::Step;

// How a key is laid out along one axis, from the ranks that differ on that axis alone.
std::string placement_along(const Step& step, const std::string& key, const Axis& axis) {
  const auto& pieces = step.pieces(key);
  const capture::Entry& first = *pieces[0].entry;
  if (const auto how = first.partial.find(axis.name); how != first.partial.end()) {
    return how->second == capture::Partial::sum ? "partial sum" : "partial mean";
  }
  if (axis.role == Role::data && (first.row_dim || capture::is_per_microbatch(capture::kind(key)))) return "rows";
  if (capture::kind(key) == capture::Kind::local_grad && axis.role == Role::tensor) return "as each rank has it";
  std::set<int> seen{pieces[0].rank};
  for (const auto& [rank, entry] : pieces) {
    if (entry->empty() || step.leader(rank, {axis.name}) != step.leader(pieces[0].rank, {axis.name}) ||
        !seen.insert(rank).second)
      continue;
    const auto cut = std::ranges::mismatch(first.box.offset, entry->box.offset).in1;
    if (cut != first.box.offset.end()) return fmt::format("dim {}", cut - first.box.offset.begin());
    if (entry->flat != first.flat) return "flat";
  }
  return std::ssize(seen) == axis.size ? "replicated" : fmt::format("on {} of {}", seen.size(), axis.size);
}

std::string placement_of(const Step& step, const std::string& key) {
  Strings parts;
  for (const Axis& axis : step.mesh().axes) {
    if (axis.size > 1) parts.push_back(fmt::format("{}: {}", axis.name, placement_along(step, key, axis)));
  }
  return parts.empty() ? "whole" : fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

StepSummary summarize(const Step& step) {
  StepSummary summary{.step = step.number()};
  for (const capture::Record& record : step.records())
    summary.collectives += record.collectives ? std::ssize(*record.collectives) : 0;
  summary.tensors.resize(step.keys().size());
  parallel_for(step.keys().size(), [&](std::size_t i) {
    const std::string& key = step.keys()[i];
    TensorSummary& tensor =
        summary.tensors[i] = {key, step.shape(key), step.dtype(key), placement_of(step, key), std::nan("")};
    for (const auto& [rank, entry] : step.pieces(key))
      tensor.bytes +=
          entry->absent ? 0 : static_cast<Index>((entry->sketch ? entry->sketch->values : entry->stored).bytes());
    if (const auto held = evidence::joined(step, key))
      std::tie(tensor.shape, tensor.norm) = std::pair(held->tensor->shape(), held->norm);
  });
  for (const TensorSummary& tensor : summary.tensors) summary.bytes += tensor.bytes;
  return summary;
}

}  // namespace gradparity::diagnose
