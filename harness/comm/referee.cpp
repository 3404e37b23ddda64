#include "harness/comm/referee.h"

#include <algorithm>
#include <fmt/format.h>
#include <tuple>
#include <utility>

#include "harness/comm/transfers.h"
#include "harness/core/text.h"

namespace gradparity::comm {
namespace {

// Seconds that running ranks get to block before a proven mismatch is judged, and to unwind after a time-out.
constexpr double kGrace = 2;

}  // namespace

std::optional<Collective> Referee::Seat::waits_in() const {
  if (pending) return pending->call;
  return open.empty() ? std::nullopt : std::optional(open[0]);
}

// Both wait in a collective.
bool Referee::agree(const Seat& a, const Seat& b) {
  const auto terms = [](const Request& r) {
    return std::tie(r.call.axes, r.call.op, r.call.reduce, r.call.dtype, r.root);
  };
  const Request &x = *a.pending, &y = *b.pending;
  if (terms(x) != terms(y) || x.counts.has_value() != y.counts.has_value()) return false;
  if (!x.counts) return x.call.elements == y.call.elements;
  return x.counts->sent[b.index] == y.counts->received[a.index] &&
         x.counts->received[b.index] == y.counts->sent[a.index];
}

Referee::Referee(const Mesh& mesh, double timeout_seconds)
    : mesh_(mesh), timeout_(timeout_seconds), seats_(mesh.size()), history_(mesh) {}

std::vector<int> Referee::arrive(int rank, Request request) {
  Seat& seat = seats_[rank];
  seat.group = mesh_.group_of(rank, request.call.axes);
  seat.index = static_cast<int>(std::ranges::find(seat.group, rank) - seat.group.begin());
  history_.called(rank, request);
  std::vector<int> group = seat.group;  // allocated first, so that running out of memory leaves no rank half released
  seat.pending = std::move(request);
  seat.phase = Phase::blocked;
  if (failed()) return {};
  quiet_ = 0;
  const auto all_agree_with = [&](int member) {
    return std::ranges::all_of(group, [&](int r) { return seats_[r].pending && agree(seats_[r], seats_[member]); });
  };
  // Two ranks may disagree on their counts, though each agrees with this one.
  if (!all_agree_with(rank) || (seat.pending->counts && !std::ranges::all_of(group, all_agree_with))) {
    judge_if_still();
    return {};
  }
  for (const int member : group) {
    seats_[member].last = std::move(seats_[member].pending->call);
    seats_[member].pending.reset();
    seats_[member].phase = Phase::running;
  }
  return group;
}

std::vector<Handover> Referee::post(int rank, std::vector<Collective> halves) {
  Seat& seat = seats_[rank];
  history_.posted(rank, halves);
  std::vector<Handover> met;
  met.reserve(halves.size());  // as in `arrive`
  seat.open = std::move(halves);
  seat.phase = Phase::blocked;
  if (failed()) return {};
  quiet_ = 0;
  for (std::size_t h = 0; h < seat.open.size();) {
    const auto half = seat.open.cbegin() + h;
    const int peer = *half->peer;
    const auto other = other_end(rank, *half, seats_[peer].open);
    if (other == seats_[peer].open.end() || !fit(*half, *other)) {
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
  Seat& seat = seats_[rank];
  seat.last = std::move(seat.open[half - seat.open.cbegin()]);
  seat.open.erase(half);
  if (seat.open.empty()) seat.phase = Phase::running;
}

void Referee::leave(int rank, const std::optional<std::string>& error) {
  Seat& seat = seats_[rank];
  const bool refused = std::exchange(seat.phase, Phase::left) == Phase::refused;
  if (refused) return;
  seat.finished = !error;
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
  if (quiet_ < timeout_ || running.empty() || running.size() == seats_.size()) return;
  const std::vector<int> blocked = ranks_in(Phase::blocked);
  const std::string wait =
      blocked.empty() ? "the others had finished"
                      : fmt::format("rank {} waited in {}", blocked[0], describe(*seats_[blocked[0]].waits_in()));
  failure_ = {Failure::Kind::timeout, running,
              fmt::format("{} made no call for {:g} s, while {}. If it is only slow, raise --timeout",
                          list_ranks(running), timeout_, wait)};
}

void Referee::judge_if_still() {
  const auto any = [&](Phase phase) { return std::ranges::find(seats_, phase, &Seat::phase) != seats_.end(); };
  if (!any(Phase::running) && any(Phase::blocked)) failure_ = history_.blame();
}

// Supposes the best of every running rank, and sees whether some blocked rank would still never be released.
bool Referee::deadlocked() const {
  std::vector<bool> free(seats_.size());
  for (const int rank : ranks_in(Phase::running)) free[rank] = true;
  std::vector<int> blocked = ranks_in(Phase::blocked);
  const auto release = [&](int rank) {
    const Seat& seat = seats_[rank];
    const auto may_join = [&](int member) {
      const Seat& other = seats_[member];
      return other.pending && other.pending->call.axes == seat.pending->call.axes ? agree(other, seat)
                                                                                  : bool{free[member]};
    };
    // A peer that had the other end open, and agreed, would have met this one already. So it must first get free.
    const auto may_meet = [&](const Collective& half) { return bool{free[*half.peer]}; };
    free[rank] = seat.pending ? std::ranges::all_of(seat.group, may_join) : std::ranges::all_of(seat.open, may_meet);
    return bool{free[rank]};
  };
  while (std::erase_if(blocked, release) != 0) {
  }
  return !blocked.empty();
}

std::vector<int> Referee::take_refused() {
  if (!failed()) return {};
  std::vector<int> ranks = ranks_in(Phase::blocked);
  for (const int rank : ranks) seats_[rank].phase = Phase::refused;
  return ranks;
}

std::vector<int> Referee::ranks_in(Phase phase) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < seats_.size(); ++rank) {
    if (seats_[rank].phase == phase) ranks.push_back(rank);
  }
  return ranks;
}

bool Referee::over() const { return std::ranges::count(seats_, Phase::left, &Seat::phase) == seats_.size(); }

bool Referee::stuck() const { return failed() && !over() && quiet_ > timeout_ + kGrace; }

std::vector<RankState> Referee::states() const {
  std::vector<RankState> states;
  for (const Seat& seat : seats_) states.push_back({seat.last, seat.waits_in(), seat.finished});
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
