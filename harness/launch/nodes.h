// A job whose nodes each start `check` or `watch` on their own share of it, with one --out.
#pragma once

#include <functional>
#include <map>

#include "harness/core/files.h"
#include "harness/core/text.h"
#include "harness/isolation/scratch_folder.h"

namespace gradparity::launch {

// Whether other nodes run the rest of the job: by torchrun's or accelerate's flags, or as further tasks of srun.
bool is_share_of_a_job(const Strings& command);

// One of them leads: it starts the runs and judges them. The others follow it through files in the scratch folder.
class Nodes {
 public:
  struct Start {
    std::string part;  // which of the user's commands
    std::map<std::string, std::string> environment;
    std::string view;
  };

  // The leader is a launcher's first task, or else whoever comes first.
  explicit Nodes(const isolation::ScratchFolder& scratch);

  bool leads() const { return leads_; }

  // Of the leader.
  void announce(const Start& start);
  void stop() const;  // the run that was announced last
  void conclude(int exit_code) const;

  // Of a follower. Waits for the next run, and returns nothing once the leader is gone or `gives_up` says so.
  std::optional<Start> next(const std::function<bool()>& gives_up);
  bool is_stopped() const;
  bool is_leader_gone() const;
  std::optional<int> exit_code() const;

 private:
  Path file(std::string_view what) const;

  const isolation::ScratchFolder& scratch_;
  Path folder_;
  bool leads_ = false;
  int starts_ = 0;
};

}  // namespace gradparity::launch
