#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <utility>

#include "harness/comm/history.h"
#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

constexpr std::size_t kMostShown = 4;  // waits of a cycle

std::string describe_calls(int rank, const Collective& half) {
  return fmt::format("rank {} called {}{}", rank, describe(half),
                     half.microbatch ? fmt::format(" of microbatch {}", *half.microbatch) : "");
}

std::optional<Failure> find_disagreement(const std::vector<OpenHalves>& open) {
  for (int rank = 0; rank < open.size(); ++rank) {
    for (const Collective& half : open[rank]) {
      const auto other = other_end(rank, half, open[*half.peer]);
      if (other == open[*half.peer].end()) continue;
      return Failure{Failure::Kind::mismatch,
                     {rank, *half.peer},
                     fmt::format("the ends of a transfer disagree: {}, while {}", describe_calls(rank, half),
                                 describe_calls(*half.peer, *other))};
    }
  }
  return std::nullopt;
}

std::optional<Failure> find_absent_peer(const std::vector<OpenHalves>& open, const std::vector<bool>& finished) {
  for (int rank = 0; rank < open.size(); ++rank) {
    for (const Collective& half : open[rank]) {
      if (!finished[*half.peer]) continue;
      return Failure{Failure::Kind::mismatch,
                     {*half.peer},
                     fmt::format("rank {} had finished, while {}", *half.peer, describe_calls(rank, half))};
    }
  }
  return std::nullopt;
}

std::optional<Failure> find_cycle(const std::vector<OpenHalves>& open) {
  // Strikes out the ranks whose waits all lead to something other than a transfer. The rest lead into a cycle.
  std::vector<bool> out(open.size());
  const auto onward = [&](int rank) {
    return std::ranges::find_if(open[rank], [&](const Collective& half) { return !out[*half.peer]; });
  };
  for (bool struck = true; std::exchange(struck, false);) {
    for (int rank = 0; rank < open.size(); ++rank) {
      if (!out[rank] && onward(rank) == open[rank].end()) out[rank] = struck = true;
    }
  }
  int rank = static_cast<int>(std::find(out.begin(), out.end(), false) - out.begin());
  if (rank == open.size()) return std::nullopt;
  std::vector<int> cycle;
  for (; std::ranges::count(cycle, rank) == 0; rank = *onward(rank)->peer) cycle.push_back(rank);
  cycle.erase(cycle.begin(), std::ranges::find(cycle, rank));
  Strings waits;
  for (const int member : cycle) waits.push_back(describe_calls(member, *onward(member)));
  if (waits.size() > kMostShown) {
    waits.resize(kMostShown);
    waits.emplace_back("and so on");
  }
  std::ranges::sort(cycle);
  return Failure{Failure::Kind::mismatch, cycle,
                 fmt::format("{} wait for each other in a cycle: {}", list_ranks(cycle), fmt::join(waits, "; "))};
}

}  // namespace

OpenHalves::const_iterator other_end(int rank, const Collective& half, const OpenHalves& peers) {
  return std::ranges::find_if(peers,
                              [&](const Collective& other) { return other.peer == rank && other.op != half.op; });
}

bool fit(const Collective& a, const Collective& b) {
  return a.axes == b.axes && a.dtype == b.dtype && a.elements == b.elements;
}

std::optional<Failure> blame_transfers(const std::vector<OpenHalves>& open, const std::vector<bool>& finished) {
  if (auto failure = find_disagreement(open)) return failure;
  if (auto failure = find_absent_peer(open, finished)) return failure;
  return find_cycle(open);
}

}  // namespace gradparity::comm
