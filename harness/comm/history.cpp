#include "harness/comm/history.h"

#include <algorithm>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <numeric>
#include <set>

#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

std::string wording(const Request& request) {
  std::string text = describe(request.call);
  if (request.call.microbatch) text += fmt::format(" of microbatch {}", *request.call.microbatch);
  if (request.call.op == "broadcast") text += fmt::format(", from root {}", request.root);
  return text;
}

}  // namespace

History::History(Mesh mesh) : mesh_(std::move(mesh)), entries_(mesh_.size()) {}

void History::called(int rank, const Request& request) {
  const Collective& call = request.call;
  Request kind{{call.op, call.reduce, call.dtype, call.axes, 0, call.phase, call.microbatch}, request.root};
  const auto [found, fresh] = kind_by_name_.try_emplace(wording(kind), kinds_.size());
  if (fresh) kinds_.push_back(std::move(kind));
  entries_[rank].push_back({found->second, call.elements.value_or(0)});
}

void History::finished(int rank) { entries_[rank].emplace_back(); }

class History::Replay {
 public:
  explicit Replay(const History& history) : history_(history), next_(history.entries_.size()), all_(next_.size()) {
    std::iota(all_.begin(), all_.end(), 0);
  }

  Failure run() {
    for (;;) {
      std::vector<Side> sides;
      for (const auto& [entry, ranks] : split(all_, false)) sides.push_back(side_of(entry, ranks));
      if (sides.empty()) return {Failure::Kind::mismatch, all_, "the ranks wait for each other"};
      const auto whole = std::ranges::find_if(sides, [](const Side& side) { return side.absent.empty(); });
      if (whole == sides.end()) return verdict(sides);
      if (auto failure = compare_sizes(*whole)) return *failure;
      for (const int rank : whole->present) ++next_[rank];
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

  // These ranks by their next call. One that was still running has none, and counts for no side.
  std::map<Entry, Ranks> split(const Ranks& ranks, bool by_size) const {
    std::map<Entry, Ranks> parts;
    for (const int rank : ranks) {
      if (next_[rank] >= history_.entries_[rank].size()) continue;
      const Entry& entry = history_.entries_[rank][next_[rank]];
      parts[{entry.kind, by_size ? entry.elements : 0}].push_back(rank);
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

  std::optional<Failure> compare_sizes(const Side& side) const {
    for (const Ranks& group : side.groups) {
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

  std::string deeds(Ranks ranks, bool by_size) const {
    std::ranges::sort(ranks);
    Strings texts;
    for (const auto& [key, alike] : split(ranks, by_size)) {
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
            fmt::format("at collective {}, {}{}", next_[culprits[0]] + 1, deeds(culprits, true),
                        even ? "; neither side is a majority" : ", while " + deeds(best.present, false))};
  }

  const History& history_;
  std::vector<std::size_t> next_;  // by rank: where it stands in its entries
  Ranks all_;
};

Failure History::blame() const { return Replay(*this).run(); }

}  // namespace gradparity::comm
