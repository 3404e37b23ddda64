// Every process that a job starts, whatever session it moves to and whichever of its parents dies.
#pragma once

#include <set>

namespace gradparity::cli::launch {

// Make it before the job starts. The children that this process has by then are not the job's.
class Descendants {
 public:
  Descendants();

  // Kills them without notice, since a job may answer a signal by saving a checkpoint.
  void kill() const;

  // Call once the job's first process has been waited for.
  void kill_and_reap() const;

 private:
  std::set<int> strangers_;
};

}  // namespace gradparity::cli::launch
