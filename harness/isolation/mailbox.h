// What the launcher and the supervisors of one run tell each other.
#pragma once

#include <optional>
#include <string>

#include "harness/core/text.h"

namespace gradparity::isolation {

enum class Message {
  // From the launcher.
  launcher,      // its process id
  scratch,       // its scratch folder
  view,          // the folder, in that, for the job's private files
  own_folders,   // a list of ours that the job really writes to
  copy_at_once,  // a list of large files that the job is known to change; "/" stands for all
  finished,      // the job has done what it was started for
  // From a supervisor.
  cannot_start,  // why the command could not be run
  refused,       // what the job tried, and the remedy
  lent,          // the first large file that the job has read-only, though it asked to write
  needs_copy,    // a large file that the job began to change
  over,          // the launcher's own supervisor has ended the job
  diverted,      // the job could not be traced
};

// A folder with a file for each message, since under srun the supervisors are on other machines. Paths pass through it
// byte for byte.
class Mailbox {
 public:
  explicit Mailbox(std::string folder) : folder_(std::move(folder)) {}

  const std::string& folder() const { return folder_; }

  void send(Message message, std::string_view text = "") const;
  void send_list(Message message, const Strings& texts) const;
  std::optional<std::string> read(Message message) const;
  Strings read_list(Message message) const;

 private:
  std::string path_of(Message message) const;

  std::string folder_;
};

}  // namespace gradparity::isolation
