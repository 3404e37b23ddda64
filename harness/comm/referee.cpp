#include "harness/comm/referee.h"

#include <algorithm>
#include <fmt/format.h>
#include <tuple>
#include <utility>

#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

// Seconds that running ranks get to block before a proven mismatch is judged, and to unwind after a time-out.
constexpr double kGrace = 2;

}  // namespace

std::optional<Collective> Referee::RankSlot::waits_in() const {
  if (pending) return pending->call;
  return open.empty() ? std::nullopt : std::optional(open[0]);
}

// Both wait in a collective.
bool Referee::agree(const RankSlot& a, const RankSlot& b) {
  const auto terms = [](const Request& r) { return std::tie(r.call.axes, r.call.op, r.call.reduce, r.call.dtype); };
  const Request &x = *a.pending, &y = *b.pending;
  if (terms(x) != terms(y)) return false;
  if (!x.counts) return x.call.elements == y.call.elements;
  return x.counts->sent[b.index] == y.counts->received[a.index] &&
         x.counts->received[b.index] == y.counts->sent[a.index];
}

Referee::Referee(const Mesh& mesh, double timeout_seconds)
    : mesh_(mesh), timeout_(timeout_seconds), slots_(mesh.size()), history_(mesh) {}

std::vector<int> Referee::arrive(int rank, Request request) {
  RankSlot& slot = slots_[rank];
  slot.group = mesh_.group_of(rank, request.call.axes);
  slot.index = static_cast<int>(std::ranges::find(slot.group, rank) - slot.group.begin());
  history_.called(rank, request);
  std::vector<int> group = slot.group;  // allocated first, so that running out of memory leaves no rank half released
  slot.pending = std::move(request);
  slot.phase = Phase::blocked;
  if (failed()) return {};
  quiet_ = 0;
  const auto all_agree_with = [&](int member) {
    return std::ranges::all_of(group, [&](int r) { return slots_[r].pending && agree(slots_[r], slots_[member]); });
  };
  // Two ranks may disagree on their counts, though each agrees with this one.
  if (!all_agree_with(rank) || (slot.pending->counts && !std::ranges::all_of(group, all_agree_with))) {
    judge_if_still();
    return {};
  }
  for (const int member : group) {
    slots_[member].last = std::move(slots_[member].pending->call);
    slots_[member].pending.reset();
    slots_[member].phase = Phase::running;
  }
  return group;
}

std::vector<Handover> Referee::post(int rank, std::vector<Collective> halves) {
  RankSlot& slot = slots_[rank];
  history_.posted(rank, halves);
  std::vector<Handover> met;
  met.reserve(halves.size());  // as in `arrive`
  slot.open = std::move(halves);
  slot.phase = Phase::blocked;
  if (failed()) return {};
  quiet_ = 0;
  for (std::size_t h = 0; h < slot.open.size();) {
    const auto half = slot.open.cbegin() + h;
    const int peer = *half->peer;
    const auto other = other_end(rank, *half, slots_[peer].open);
    if (other == slots_[peer].open.end() || !fit(*half, *other)) {
      ++h;
      continue;
    }
    met.push_back(half->op == "send" ? Handover{rank, peer} : Handover{peer, rank});
    close(peer, other);
    close(rank, half);
  }
  judge_if_still();
  return met;
}

void Referee::close(int rank, std::vector<Collective>::const_iterator half) {
  RankSlot& slot = slots_[rank];
  slot.last = std::move(slot.open[half - slot.open.cbegin()]);
  slot.open.erase(half);
  if (slot.open.empty()) slot.phase = Phase::running;
}

void Referee::leave(int rank, const std::optional<std::string>& error) {
  RankSlot& slot = slots_[rank];
  const bool refused = std::exchange(slot.phase, Phase::left) == Phase::refused;
  if (refused) return;
  slot.finished = !error;
  // A rank may also be stopped by a peer in mid-collective, and say so before that peer's own error arrives.
  if (error && *error != Aborted().what()) errors_[rank] = *error;
  if (failed()) return;
  quiet_ = 0;
  if (error) {
    failure_ = Failure{Failure::Kind::error, {}, fmt::format("rank {} failed: {}", rank, *error)};
  } else {
    history_.finished(rank);
    judge_if_still();
  }
}

void Referee::tick(double seconds) {
  quiet_ += seconds;
  if (failed() || quiet_ < std::min(kGrace, timeout_)) return;
  if (deadlocked()) {
    failure_ = history_.blame();
    return;
  }
  const std::vector<int> running = ranks_in(Phase::running);
  // While every rank computes, nobody waits, and a large model may take as long as it needs.
  if (quiet_ < timeout_ || running.empty() || running.size() == slots_.size()) return;
  const std::vector<int> blocked = ranks_in(Phase::blocked);
  const std::string wait =
      blocked.empty() ? "the others had finished"
                      : fmt::format("rank {} waited in {}", blocked[0], describe(*slots_[blocked[0]].waits_in()));
  failure_ = {Failure::Kind::timeout, running,
              fmt::format("{} made no call for {:g} s, while {}. If it is only slow, raise --timeout",
                          list_ranks(running), timeout_, wait)};
}

void Referee::judge_if_still() {
  const auto any = [&](Phase phase) { return std::ranges::find(slots_, phase, &RankSlot::phase) != slots_.end(); };
  if (!any(Phase::running) && any(Phase::blocked)) failure_ = history_.blame();
}

// Supposes the best of every running rank, and sees whether some blocked rank would still never be released.
bool Referee::deadlocked() const {
  std::vector<bool> free(slots_.size());
  for (const int rank : ranks_in(Phase::running)) free[rank] = true;
  std::vector<int> blocked = ranks_in(Phase::blocked);
  const auto release = [&](int rank) {
    const RankSlot& slot = slots_[rank];
    const auto may_join = [&](int member) {
      const RankSlot& other = slots_[member];
      return other.pending && other.pending->call.axes == slot.pending->call.axes ? agree(other, slot)
                                                                                  : bool{free[member]};
    };
    // A peer that had the other end open, and agreed, would have met this one already. So it must first get free.
    const auto may_meet = [&](const Collective& half) { return bool{free[*half.peer]}; };
    free[rank] = slot.pending ? std::ranges::all_of(slot.group, may_join) : std::ranges::all_of(slot.open, may_meet);
    return bool{free[rank]};
  };
  while (std::erase_if(blocked, release) != 0) {
  }
  return !blocked.empty();
}

std::vector<int> Referee::take_refused() {
  if (!failed()) return {};
  std::vector<int> ranks = ranks_in(Phase::blocked);
  for (const int rank : ranks) slots_[rank].phase = Phase::refused;
  return ranks;
}

std::vector<int> Referee::ranks_in(Phase phase) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < slots_.size(); ++rank) {
    if (slots_[rank].phase == phase) ranks.push_back(rank);
  }
  return ranks;
}

bool Referee::over() const { return std::ranges::count(slots_, Phase::left, &RankSlot::phase) == slots_.size(); }

bool Referee::stuck() const { return failed() && !over() && quiet_ > timeout_ + kGrace; }

std::vector<RankState> Referee::states() const {
  std::vector<RankState> states;
  for (const RankSlot& slot : slots_) states.push_back({slot.last, slot.waits_in(), slot.finished});
  return states;
}

std::optional<Failure> Referee::outcome() const {
  if (!failed()) return std::nullopt;
  Failure failure = *failure_;
  failure.ranks = states();
  if (failure.kind != Failure::Kind::error || errors_.empty()) return failure;
  const std::string& first = errors_.begin()->second;
  std::vector<int> alike, others;
  for (const auto& [rank, error] : errors_) {
    failure.culprits.push_back(rank);
    (error == first ? alike : others).push_back(rank);
  }
  failure.message = fmt::format("{} failed: {}", list_ranks(alike), first);
  if (!others.empty()) {
    failure.message += fmt::format("; {} too, rank {} with: {}", list_ranks(others), others[0], errors_.at(others[0]));
  }
  return failure;
}

std::optional<std::string> error_of(const std::function<void()>& body) {
  try {
    body();
    return std::nullopt;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    return without_trace(error.what());
  } catch (...) {
    return "an exception of unknown type";
  }
}

}  // namespace gradparity::comm
