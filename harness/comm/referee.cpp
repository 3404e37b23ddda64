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

bool agree(const Request& a, const Request& b) {
  const auto terms = [](const Request& r) {
    return std::tie(r.call.axes, r.call.op, r.call.reduce, r.call.dtype, r.call.elements, r.root);
  };
  return terms(a) == terms(b);
}

}  // namespace

Referee::Referee(const Mesh& mesh, double timeout_seconds)
    : mesh_(mesh), timeout_(timeout_seconds), seats_(mesh.size()), history_(mesh) {}

std::vector<int> Referee::arrive(int rank, Request request) {
  Seat& seat = seats_[rank];
  seat.group = mesh_.group_of(rank, request.call.axes);
  history_.called(rank, request);
  std::vector<int> group = seat.group;  // allocated first, so that running out of memory leaves no rank half released
  seat.pending = std::move(request);
  seat.phase = Phase::blocked;
  if (failed()) return {};
  quiet_ = 0;
  const auto ready = [&](int r) { return seats_[r].pending && agree(*seats_[r].pending, *seat.pending); };
  if (!std::ranges::all_of(group, ready)) {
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
                      : fmt::format("rank {} waited in {}", blocked[0], describe(seats_[blocked[0]].pending->call));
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
    free[rank] = std::ranges::all_of(seat.group, [&](int member) {
      const std::optional<Request>& other = seats_[member].pending;
      return other && other->call.axes == seat.pending->call.axes ? agree(*other, *seat.pending) : bool{free[member]};
    });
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
  for (const Seat& seat : seats_) {
    states.push_back({seat.last, seat.pending ? std::optional(seat.pending->call) : std::nullopt, seat.finished});
  }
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
