// This process's part in the MPI job. MPI starts once in a process, so the job outlives any World.
#pragma once

#include "harness/comm/mpi/watcher.h"

namespace gradparity::comm::mpi {

class Membership {
 public:
  // Joins on the first call. The job is finished at exit, unless finish_job has done so.
  static Membership& join(const WorldOptions& options);

  Link& link() { return link_; }
  Watcher& watcher() { return *watcher_; }

  // For a World that closes: what its on_fatal refers to may go with it. The watch goes on.
  void forget_on_fatal(const WorldOptions& options) {
    if (watcher_) watcher_->configure({.timeout = options.timeout});
  }

  // Waits until every process has come to a step, and gives each one's short note, by process. Throws Unavailable if
  // they came to different steps, so that none waits for a process that has given up.
  nlohmann::json meet(const std::string& step, const nlohmann::json& note = nullptr);

  int finish(int code, const std::string& why);

 private:
  explicit Membership(const WorldOptions& options);

  // Every process's [step, note].
  nlohmann::json gather(const std::string& step, const nlohmann::json& note);

  Link link_;
  std::optional<Watcher> watcher_;  // until finished
};

}  // namespace gradparity::comm::mpi
