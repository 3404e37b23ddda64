// Decides, for one run, which collectives may go ahead and whether the run has failed. Every back end asks it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/comm/history.h"

namespace gradparity::comm {

// A send and a receive that have met.
struct Handover {
  int from = 0, to = 0;
};

// A plain state machine, with no clock, lock or message of its own.
//
// A mismatch is a wait that can never end, however long the running ranks take. The verdict waits briefly for those
// ranks to block as well, because that state is the same in every repeat of the run.
class Referee {
 public:
  Referee(const Mesh& mesh, double timeout_seconds);

  // `rank` blocks in a collective. Gives the group if it is now complete and agreed: those ranks go ahead.
  std::vector<int> arrive(int rank, Request request);

  // `rank` blocks in a send, a receive, or one of each. Gives the transfers that now go ahead. Their ranks run again
  // once they have no other half open.
  std::vector<Handover> post(int rank, std::vector<Collective> halves);

  // The rank's body has returned or thrown. The error of a rank that was refused only follows from the failure.
  void leave(int rank, const std::optional<std::string>& error);

  // Tells it that time has passed.
  void tick(double seconds);

  // The blocked ranks that must now throw. Ask after each of the calls above.
  std::vector<int> take_refused();

  bool failed() const { return failure_.has_value(); }
  bool over() const;   // every rank has left
  bool stuck() const;  // the run has failed, and some rank does not come back
  std::optional<Failure> outcome() const;
  std::vector<RankState> states() const;

 private:
  enum class Phase : std::uint8_t { running, blocked, refused, left };
  struct RankSlot {
    Phase phase = Phase::running;
    std::optional<Request> pending;
    std::vector<int> group;        // of the pending call
    int index = 0;                 // within that group
    std::vector<Collective> open;  // in place of a pending collective: sends and receives that have not met their peer
    std::optional<Collective> last;
    bool finished = false;

    std::optional<Collective> waits_in() const;
  };

  static bool agree(const RankSlot& a, const RankSlot& b);
  void close(int rank, std::vector<Collective>::const_iterator half);

  std::vector<int> ranks_in(Phase phase) const;
  bool deadlocked() const;
  void judge_if_still();

  Mesh mesh_;
  double timeout_;
  double quiet_ = 0;  // seconds since a rank last arrived or left
  std::vector<RankSlot> slots_;
  History history_;
  std::map<int, std::string> errors_;
  std::optional<Failure> failure_;
};

// Runs a rank's body, and gives what it threw, in words.
std::optional<std::string> error_of(const std::function<void()>& body);

}  // namespace gradparity::comm
