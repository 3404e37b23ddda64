#include "harness/diagnose/rules/shared/unpaired.h"

#include <algorithm>
#include <fmt/format.h>
#include <map>
#include <set>

#include "harness/diagnose/rules/shared/wording.h"

namespace gradparity::diagnose::rules {
namespace {

bool fit(const Collective& a, const Collective& b) {
  return (!a.dtype || !b.dtype || a.dtype == b.dtype) && (!a.elements || !b.elements || a.elements == b.elements);
}

}  // namespace

std::vector<Unpaired> find_unpaired(const capture::Step& step) {
  struct Ends {
    std::vector<const Collective*> sends, receives;
  };
  std::map<std::pair<int, int>, Ends> pairs;  // by sender and receiver
  std::set<int> vague_senders, vague_receivers;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) return {};
    if (record.trace_began_late) {
      vague_senders.insert(record.rank);
      vague_receivers.insert(record.rank);
    }
    for (const Collective& call : *record.collectives) {
      if (!is_transfer(call)) continue;
      const bool sends = call.op == "send";
      if (const int peer = call.peer.value_or(-1); peer < 0 || peer >= step.ranks()) {
        (sends ? vague_senders : vague_receivers).insert(record.rank);
      } else {
        (sends ? pairs[{record.rank, peer}].sends : pairs[{peer, record.rank}].receives).push_back(&call);
      }
    }
  }
  std::vector<Unpaired> found;
  for (const auto& [ranks, ends] : pairs) {
    if (vague_senders.contains(ranks.first) || vague_receivers.contains(ranks.second)) continue;
    const auto [send, receive] =
        std::ranges::mismatch(ends.sends, ends.receives, [](const auto* a, const auto* b) { return fit(*a, *b); });
    if (send == ends.sends.end() && receive == ends.receives.end()) continue;
    found.push_back({ranks.first, ranks.second, static_cast<std::size_t>(send - ends.sends.begin()),
                     send != ends.sends.end() ? *send : nullptr, receive != ends.receives.end() ? *receive : nullptr});
  }
  return found;
}

Finding finding_for(const Unpaired& transfer, const capture::Step& step) {
  const auto& [sender, receiver, position, send, receive] = transfer;
  // The trace need not give the axes, but the ranks' places do.
  Finding finding{.cause = Cause::collective_mismatch,
                  .axis = axis_between(step, sender, receiver),
                  .rank = transfer.has_both_ends() ? receiver : transfer.absent()};
  const char* flaw = transfer.has_both_ends() ? "has ends that disagree"
                     : send != nullptr        ? "was sent and never received"
                                              : "was awaited and never sent";
  finding.message = fmt::format("transfer number {} from rank {} to rank {} {}", position + 1, sender, receiver, flaw);
  for (const auto& [rank, call] : {std::pair(sender, send), std::pair(receiver, receive)}) {
    finding.notes.push_back(fmt::format("rank {}: {}", rank, call != nullptr ? describe(*call) : "never arrived"));
    if (call == nullptr) continue;
    finding.collectives.push_back({{rank}, *call});
    if (finding.tensors.empty()) finding.tensors = call->keys;
  }
  return finding;
}

}  // namespace gradparity::diagnose::rules
