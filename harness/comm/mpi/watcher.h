// The thread in each process that exchanges heartbeats with the leader. The leader's also hosts the referee.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "harness/comm/mpi/link.h"
#include "harness/comm/referee.h"

namespace gradparity::comm::mpi {

// A rank appeals with {"arrive": request}, and the ruling is whether to go ahead. After {"post": halves} it gets a
// ruling {"from": rank, "to": rank} for each half, or false in place of those that are left. It ends with {"leave":
// error or null}. Once all have left, every process gets the outcome as a last ruling.
//
// A busy process still beats, so silence means that it is frozen, and then the job is ended from here.
class Watcher {
 public:
  Watcher(Link& link, WorldOptions options);
  ~Watcher();

  // Once this returns, the earlier on_fatal is not in use.
  void configure(WorldOptions options);

  // Every process calls it as a run starts.
  void begin(const Mesh& mesh);

  // Whether the current run is known to have failed. It is for waits that no ruling will end.
  bool run_failed() const { return failed_run_ == run_; }

  [[noreturn]] void end_job(const Failure& failure);

 private:
  void watch();
  bool hear_appeals(double seconds);
  void check_liveness(double seconds);
  [[noreturn]] void end_job_locked(const Failure& failure);

  Link& link_;
  std::mutex mutex_;
  WorldOptions options_;
  std::optional<Referee> referee_;
  std::vector<double> silence_;  // seconds, by process
  double since_beat_ = 0;
  std::atomic<int> run_ = 0, failed_run_ = -1;
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

}  // namespace gradparity::comm::mpi
