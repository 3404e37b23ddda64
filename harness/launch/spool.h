// The folder through which a watched job hands over its steps. python/gradparity/watching/spool.py is the other side.
#pragma once

#include <map>
#include <optional>

#include "harness/core/box.h"
#include "harness/core/files.h"
#include "harness/core/text.h"

namespace gradparity::launch {

class Spool {
 public:
  // Fills the empty `folder`. Without `every`, the job chooses the steps by their cost.
  Spool(Path folder, std::optional<Index> every, const std::map<std::string, std::string>& roles);

  // What the job's processes need in order to find it.
  std::map<std::string, std::string> environment() const;

  // Moves the next sample that all ranks have written into a folder of its own, in place of the one before. A sample is
  // two steps in a row, or one that no second can follow any more. Throws std::filesystem::filesystem_error.
  std::optional<Path> next_sample(bool job_has_ended);

  // How many steps only some ranks have sampled. Their files are dropped.
  Index partial_steps() const { return partial_steps_; }

  // How many steps the job took in all; 0 until one of its processes has ended and said so.
  Index steps_taken() const;

  // Why some process could not sample all that was due; empty if none says so.
  std::string failure() const;

  // Whether some process of the job has made an optimizer.
  bool has_processes() const;

 private:
  Path folder_;
  Index partial_steps_ = 0;
};

}  // namespace gradparity::launch
