// The ranks of a group disagree on a collective, or one never arrives at it; or the same of a transfer's two ends.

#include <algorithm>
#include <map>
#include <set>

#include "harness/diagnose/rules/rule.h"

namespace gradparity::diagnose::rules {
namespace {

bool fit(const Collective& a, const Collective& b) {
  return (!a.dtype || !b.dtype || a.dtype == b.dtype) && (!a.elements || !b.elements || a.elements == b.elements);
}

// The first transfer from one rank to another whose ends disagree, or that has only one.
struct Unpaired {
  int sender = 0, receiver = 0;
  std::size_t position = 0;                              // among the transfers from that sender to that receiver
  const Collective *send = nullptr, *receive = nullptr;  // null for the end that is missing

  bool has_both_ends() const { return send != nullptr && receive != nullptr; }
  int absent() const { return send != nullptr ? receiver : sender; }
  int present() const { return send != nullptr ? sender : receiver; }
};

// Transfers may be asynchronous, so only the order between one sender and one receiver counts. A line without a peer
// could belong to any pair, so that rank's sends, or its receives, are left out. It finds nothing unless every rank has
// a trace.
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

// Shards and the parts of an all-to-all may be uneven, so only reductions and broadcasts must agree on their size.
bool agree(const Collective* a, const Collective* b, bool by_keys) {
  if (a == nullptr || b == nullptr) return a == b;
  if (by_keys && a->keys != b->keys) return false;
  const bool sized = a->op != "all_gather" && a->op != "all_to_all" && a->elements && b->elements;
  return a->op == b->op && a->reduce == b->reduce && (!a->dtype || !b->dtype || a->dtype == b->dtype) &&
         (!sized || a->elements == b->elements);
}

using Calls = std::map<int, std::vector<const Collective*>>;  // by rank

// Ranks may name different keys in one call, each those that it holds. But where all name the same keys in the end,
// another order has added up different tensors.
bool carry_the_same(Calls& calls, const std::vector<int>& ranks) {
  const auto cargo = [&](int rank) {
    std::multiset<Strings> all;
    for (const Collective* call : calls[rank]) all.insert(call->keys);
    return all;
  };
  const auto first = cargo(ranks[0]);
  return std::ranges::all_of(ranks, [&](int rank) { return cargo(rank) == first; });
}

bool involves_all(const Collective& call) {
  static const Strings kOps{"all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "barrier"};
  return std::ranges::count(kOps, call.op) > 0;
}

struct Disagreement {
  AxisNames axes;
  std::size_t position = 0;
  bool by_keys = false;
  std::map<int, const Collective*> calls;  // null for a rank that never arrived
};

std::vector<Disagreement> find_disagreements(const Step& step) {
  std::map<AxisNames, Calls> calls;
  for (const capture::Record& record : step.records()) {
    if (!record.collectives) return {};
    for (const Collective& call : *record.collectives) {
      const AxisNames axes = step.mesh().wide(call.axes);
      if (!axes.empty() && involves_all(call)) calls[axes][record.rank].push_back(&call);
    }
  }
  std::vector<Disagreement> found;
  for (auto& [axes, by_rank] : calls) {
    std::map<int, std::vector<int>> groups;
    for (int rank = 0; rank < step.ranks(); ++rank) groups[step.leader(rank, axes)].push_back(rank);
    for (const auto& [leader, ranks] : groups) {
      const bool by_keys = carry_the_same(by_rank, ranks);
      for (std::size_t i = 0;; ++i) {
        Disagreement here{axes, i, by_keys};
        for (int rank : ranks) here.calls[rank] = i < by_rank[rank].size() ? by_rank[rank][i] : nullptr;
        const Collective* first = here.calls.begin()->second;
        if (!std::ranges::all_of(here.calls, [&](const auto& call) { return agree(first, call.second, by_keys); })) {
          found.push_back(std::move(here));
          break;
        }
        if (first == nullptr) break;
      }
    }
  }
  return found;
}

// Where the ranks stand in the calls that do not match. A rank may be in several of these.
struct RankStates {
  std::set<int> waiting;  // in a collective, or in a transfer whose ends disagree
  std::set<int> posted;   // has a transfer with no other end, which need not have blocked it
  std::set<int> absent;

  bool held_up(int rank) const { return waiting.contains(rank) || posted.contains(rank); }
};

RankStates states_in(const std::vector<Disagreement>& groups, const std::vector<Unpaired>& transfers) {
  RankStates ranks;
  for (const Disagreement& group : groups) {
    for (const auto& [rank, call] : group.calls) (call != nullptr ? ranks.waiting : ranks.absent).insert(rank);
  }
  for (const Unpaired& transfer : transfers) {
    if (transfer.has_both_ends()) {
      ranks.waiting.insert({transfer.sender, transfer.receiver});
    } else {
      ranks.posted.insert(transfer.present());
      ranks.absent.insert(transfer.absent());
    }
  }
  return ranks;
}

// A rank that stopped with an error of its own, with no call pending, left the others waiting: that is no mismatch.
bool a_rank_died(const Step& step, const RankStates& ranks) {
  std::map<std::string, int> complaints;
  for (const capture::Record& record : step.records()) {
    if (ranks.held_up(record.rank)) ++complaints[record.aborted.value_or("")];
  }
  return std::ranges::any_of(ranks.absent, [&](int rank) {
    const auto& error = step.records()[rank].aborted;
    const bool posted = ranks.posted.contains(rank);
    if (ranks.waiting.contains(rank) || !error || complaints[*error] > (posted ? 1 : 0)) return false;
    // Of ranks that wait for each other, the first times out, and the others only see it leave.
    if (posted && matches_any({"*connectionclosed*", "*connectionreset*"}, squeeze(*error))) return false;
    return !matches_any({"*timeout*", "*timedout*", "*time-out*"}, squeeze(*error));
  });
}

// Whether it only follows from another mismatch: the calls that were made agree, and the rest are held up elsewhere.
bool follows(const Disagreement& group, const RankStates& ranks) {
  const auto made = std::ranges::find_if(group.calls, [](const auto& item) { return item.second != nullptr; });
  return std::ranges::all_of(group.calls, [&](const auto& item) {
    return item.second != nullptr ? agree(made->second, item.second, group.by_keys) : ranks.held_up(item.first);
  });
}

Finding finding_for(const Disagreement& group) {
  std::vector<std::pair<const Collective*, std::vector<int>>> camps;
  for (const auto& item : group.calls) {
    auto camp =
        std::ranges::find_if(camps, [&](const auto& other) { return agree(other.first, item.second, group.by_keys); });
    if (camp == camps.end()) camp = camps.insert(camp, {item.second, {}});
    camp->second.push_back(item.first);
  }
  // The smallest camp is the odd one; of equals, the one that never arrived.
  std::ranges::stable_sort(camps, {},
                           [](const auto& camp) { return std::pair(camp.second.size(), camp.first != nullptr); });
  Finding finding{.cause = Cause::collective_mismatch, .axis = group.axes[0], .rank = camps[0].second[0]};
  finding.message = fmt::format("{} did not make the others' call number {} over {}", list_ranks(camps[0].second),
                                group.position + 1, name_axes(group.axes));
  for (const auto& [call, ranks] : camps) {
    finding.notes.push_back(
        fmt::format("{}: {}", list_ranks(ranks), call != nullptr ? describe(*call) : "never arrived"));
    if (call == nullptr) continue;
    if (group.by_keys && !call->keys.empty()) finding.notes.back() += ", carrying " + call->keys[0];
    finding.collectives.push_back({ranks, *call});
    if (finding.tensors.empty()) finding.tensors = call->keys;
  }
  return finding;
}

}  // namespace

Answer collective_mismatch(const Question& asked) { return mismatch_in_trace(asked.evidence.candidate()); }

Answer mismatch_in_trace(const Step& step) {
  const std::vector<Disagreement> groups = find_disagreements(step);
  const std::vector<Unpaired> transfers = find_unpaired(step);
  const RankStates ranks = states_in(groups, transfers);
  if ((groups.empty() && transfers.empty()) || a_rank_died(step, ranks)) return std::nullopt;
  if (transfers.empty()) return finding_for(groups[0]);
  // One mismatch stalls a whole pipeline, so the one to name is that which no other explains.
  if (const auto both = std::ranges::find_if(transfers, &Unpaired::has_both_ends); both != transfers.end()) {
    return finding_for(*both, step);
  }
  for (const Disagreement& group : groups) {
    if (!follows(group, ranks)) return finding_for(group);
  }
  const auto root = std::ranges::find_if(transfers, [&](const Unpaired& t) { return !ranks.held_up(t.absent()); });
  if (root != transfers.end()) return finding_for(*root, step);
  return groups.empty() ? finding_for(transfers[0], step) : finding_for(groups[0]);
}

}  // namespace gradparity::diagnose::rules
