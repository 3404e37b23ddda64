#include "harness/comm/history.h"

#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>
#include <set>
#include <utility>

#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

std::string wording(const Request& request) {
  std::string text = (request.counts ? "uneven " : "") + describe(request.call);
  if (request.call.microbatch) text += fmt::format(" of microbatch {}", *request.call.microbatch);
  return text;
}

}  // namespace

History::History(Mesh mesh) : mesh_(std::move(mesh)), entries_(mesh_.size()), counts_(mesh_.size()) {}

void History::called(int rank, const Request& request) {
  const Collective& call = request.call;
  Request kind{{call.op, call.reduce, call.dtype, call.axes, 0, call.phase, call.microbatch}};
  if (request.counts) kind.counts.emplace();
  counts_[rank] = request.counts;
  const auto [found, fresh] = kind_by_name_.try_emplace(wording(kind), kinds_.size());
  if (fresh) kinds_.push_back(std::move(kind));
  entries_[rank].push_back({found->second, call.elements.value_or(0)});
}

void History::posted(int rank, const std::vector<Collective>& halves) {
  transfers_.push_back(halves);
  entries_[rank].push_back({kTransfer, std::ssize(transfers_) - 1});
  counts_[rank].reset();
}

void History::finished(int rank) {
  entries_[rank].emplace_back();
  counts_[rank].reset();
}

class History::Replay {
 public:
  explicit Replay(const History& history)
      : history_(history), next_(history.entries_.size()), open_(next_.size()), all_(next_.size()) {
    std::iota(all_.begin(), all_.end(), 0);
    for (const int rank : all_) open_halves(rank);
  }

  Failure run() {
    for (;;) {
      pair_transfers();
      std::vector<Side> sides;
      for (const auto& [entry, ranks] : split(all_, false)) {
        if (entry.kind != kTransfer) sides.push_back(side_of(entry, ranks));
      }
      const std::optional<Side> ready = ready_among(sides);
      if (!ready) return impasse(sides);
      if (auto failure = compare_sizes(*ready)) return *failure;
      for (const int rank : ready->present) advance(rank);
    }
  }

 private:
  using Ranks = std::vector<int>;

  // The ranks whose next call is of one kind, and those of their groups whose next call is another.
  struct Side {
    Ranks present, absent;
    std::vector<Ranks> groups;
    std::size_t support = 0;  // ranks of the whole mesh that do the same
    bool finished = false;
  };

  const Entry* next_of(int rank) const {
    return next_[rank] < history_.entries_[rank].size() ? &history_.entries_[rank][next_[rank]] : nullptr;
  }

  bool in_transfer(int rank) const { return !open_[rank].empty(); }

  void open_halves(int rank) {
    const Entry* entry = next_of(rank);
    if (entry != nullptr && entry->kind == kTransfer) open_[rank] = history_.transfers_[entry->elements];
  }

  void advance(int rank) {
    ++next_[rank];
    open_halves(rank);
  }

  // Closes one of the rank's halves, if it can. A peer that was still running is taken to make the other end.
  bool pair_one(int rank) {
    const auto close = [&](int owner, OpenHalves::const_iterator half) {
      open_[owner].erase(half);
      if (open_[owner].empty()) advance(owner);
    };
    for (auto half = open_[rank].cbegin(); half != open_[rank].cend(); ++half) {
      const int peer = *half->peer;
      if (next_of(peer) != nullptr) {
        const auto other = other_end(rank, *half, open_[peer]);
        if (other == open_[peer].cend() || !fit(*half, *other)) continue;
        close(peer, other);
      }
      close(rank, half);
      return true;
    }
    return false;
  }

  void pair_transfers() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (const int rank : all_) moved = pair_one(rank) || moved;
    }
  }

  // A side that lacks nobody. Failing that, the complete groups of one that lacks only ranks in transfers, which may be
  // waiting for those very groups.
  std::optional<Side> ready_among(const std::vector<Side>& sides) const {
    for (const Side& side : sides) {
      if (side.absent.empty()) return side;
    }
    for (const Side& side : sides) {
      if (!std::ranges::all_of(side.absent, [&](int rank) { return in_transfer(rank); })) continue;
      Side complete;
      for (const Ranks& group : side.groups) {
        const auto calls = split(group, false);
        if (calls.size() != 1) continue;
        complete.groups.push_back(group);
        std::ranges::copy(calls.begin()->second, std::back_inserter(complete.present));
      }
      if (!complete.groups.empty()) return complete;
    }
    return std::nullopt;
  }

  // A rank that waits in a transfer, having made fewer calls than its group, is only held up by the odd one.
  bool held_up(const Ranks& group, int kind) const {
    const auto calls = split(group, false);
    if (kind == kEnd || calls.size() != 2 || !calls.contains({kTransfer})) return false;
    const std::size_t position = next_[calls.at({kind})[0]];
    return std::ranges::all_of(calls.at({kTransfer}), [&](int rank) { return next_[rank] < position; });
  }

  Failure impasse(const std::vector<Side>& sides) const {
    std::vector<bool> finished;
    for (const int rank : all_) finished.push_back(next_of(rank) != nullptr && next_of(rank)->kind == kEnd);
    if (auto failure = blame_transfers(open_, finished)) return *failure;
    if (sides.empty()) return {Failure::Kind::mismatch, all_, "the ranks wait for each other"};
    std::vector<Side> wronged;
    for (const Side& side : sides) {
      const int kind = next_of(side.present[0])->kind;
      Ranks present;
      for (const Ranks& group : side.groups) {
        if (!held_up(group, kind)) std::ranges::copy(split(group, false).at({kind}), std::back_inserter(present));
      }
      if (!present.empty()) wronged.push_back(side_of({kind}, present));
    }
    return verdict(wronged.empty() ? sides : wronged);
  }

  // These ranks by their next call. One that was still running has none, and counts for no side.
  std::map<Entry, Ranks> split(const Ranks& ranks, bool by_size) const {
    std::map<Entry, Ranks> parts;
    for (const int rank : ranks) {
      if (const Entry* entry = next_of(rank)) parts[{entry->kind, by_size ? entry->elements : 0}].push_back(rank);
    }
    return parts;
  }

  Side side_of(const Entry& entry, const Ranks& present) const {
    Side side{.present = present, .support = present.size(), .finished = entry.kind == kEnd};
    std::vector<bool> seen(all_.size());
    for (const int rank : present) {
      if (seen[rank]) continue;
      side.groups.push_back(side.finished ? all_
                                          : history_.mesh_.group_of(rank, history_.kinds_[entry.kind].call.axes));
      for (const auto& [other, members] : split(side.groups.back(), false)) {
        for (const int member : members) seen[member] = true;
        if (other != entry) side.absent.insert(side.absent.end(), members.begin(), members.end());
      }
    }
    return side;
  }

  std::optional<Failure> compare_counts(const Ranks& group, const Request& kind) const {
    const auto counts = [&](int rank) {
      return next_[rank] + 1 == history_.entries_[rank].size() ? &*history_.counts_[rank] : nullptr;
    };
    for (std::size_t i = 0; i < group.size(); ++i) {
      for (std::size_t j = 0; j < group.size(); ++j) {
        const Counts *from = counts(group[i]), *to = counts(group[j]);
        if (from == nullptr || to == nullptr || from->sent[j] == to->received[i]) continue;
        Request call = kind;
        call.call.elements.reset();
        return Failure{
            Failure::Kind::mismatch,
            {group[std::min(i, j)], group[std::max(i, j)]},
            fmt::format("at collective {}, an {}, rank {} sends {} to rank {}, which expects {}", next_[group[i]] + 1,
                        wording(call), group[i], counted(from->sent[j], "element"), group[j], to->received[i])};
      }
    }
    return std::nullopt;
  }

  std::optional<Failure> compare_sizes(const Side& side) const {
    const int kind = next_of(side.present[0])->kind;
    for (const Ranks& group : side.groups) {
      if (kind != kEnd && history_.kinds_[kind].counts) {
        if (auto failure = compare_counts(group, history_.kinds_[kind])) return failure;
        continue;
      }
      const auto sizes = split(group, true);
      if (sizes.size() == 1) continue;
      const auto everywhere = split(all_, true);
      std::vector<Side> sides;
      for (const auto& [entry, ranks] : sizes) {
        sides.push_back({.present = ranks, .support = everywhere.at(entry).size()});
        for (const auto& [other, members] : sizes) {
          if (other != entry) sides.back().absent.insert(sides.back().absent.end(), members.begin(), members.end());
        }
      }
      return verdict(sides);
    }
    return std::nullopt;
  }

  std::string describe_calls(Ranks ranks, bool by_size) const {
    std::ranges::sort(ranks);
    Strings texts;
    for (const auto& [key, alike] : split(ranks, by_size)) {
      if (key.kind == kTransfer) {
        for (const int rank : alike) texts.push_back(fmt::format("rank {} called {}", rank, wording({open_[rank][0]})));
        continue;
      }
      Request request = key.kind == kEnd ? Request{} : history_.kinds_[key.kind];
      if (split(alike, true).size() == 1) {
        request.call.elements = history_.entries_[alike[0]][next_[alike[0]]].elements;
      } else {
        request.call.elements.reset();
      }
      texts.push_back(list_ranks(alike) + (key.kind == kEnd ? " had finished" : " called " + wording(request)));
    }
    std::ranges::sort(texts);
    return fmt::format("{}", fmt::join(texts, " and "));
  }

  // The side that blames the fewest is right. An even split is settled by the rest of the mesh, and then against
  // whoever left early.
  Failure verdict(const std::vector<Side>& sides) const {
    const auto weight = [](const Side& side) {
      return std::tuple(-std::ssize(side.absent), side.support, !side.finished);
    };
    const Side& best = *std::ranges::max_element(sides, {}, weight);
    std::set<int> odd;
    for (const Side& side : sides) {
      if (weight(side) == weight(best)) odd.insert(side.absent.begin(), side.absent.end());
    }
    const Ranks culprits(odd.begin(), odd.end());
    const bool even = std::ranges::count(sides, weight(best), weight) > 1;
    return {Failure::Kind::mismatch, culprits,
            fmt::format("at collective {}, {}{}", next_[culprits[0]] + 1, describe_calls(culprits, true),
                        even ? "; neither side is a majority" : ", while " + describe_calls(best.present, false))};
  }

  const History& history_;
  std::vector<std::size_t> next_;  // by rank: where it stands in its entries
  std::vector<OpenHalves> open_;   // by rank: what is left of that entry, if it is a transfer
  Ranks all_;
};

Failure History::blame() const { return Replay(*this).run(); }

}  // namespace gradparity::comm
