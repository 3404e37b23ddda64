// The one way to run a user's command: isolated, so that it changes none of their files, and ended with this process.
#pragma once

#include "harness/core/files.h"
#include "harness/isolation/stores.h"
#include "harness/launch/child.h"
#include "harness/launch/nodes.h"

namespace gradparity::launch {

enum class Progress { running, finished, given_up };

// Whether a command's private files outlast it.
enum class Files { thrown_away, kept, of_the_last };

struct Command {
  Strings arguments;
  std::map<std::string, std::string> environment;
  std::vector<Path> own_folders;       // ours, beside the work folder, in which its writes are real
  std::function<void()> prepare;       // before each start: it starts again if it changes a large file in place
  std::function<Progress()> progress;  // asked while it runs
  Files files = Files::thrown_away;
  std::string part;  // by which other nodes know which command of their own to run beside it; empty for none
  Path view;         // the leader's, in a follower
};

struct Result : Ending {
  std::string refusal;     // if it was stopped to protect a file: why, and the remedy
  std::string protection;  // "private_view" or "diverted"; empty if there was a refusal
};

// Who else may use a folder meanwhile. The nodes of one job each run `record` on the same, or follow a leader.
enum class Sharing { alone, with_other_nodes, with_a_leader };

class Runner {
 public:
  // Keeps its scratch folder inside `folder`. Throws InputError, naming `flag`, if that is in use or cannot be written.
  // From here on, Ctrl-C and the like end the command and not this process.
  Runner(const Path& folder, std::string_view flag, Sharing sharing);

  // For the launcher's own files, until the runner goes. The command's writes in it are real.
  const Path& work() const { return work_; }
  const isolation::ScratchFolder& scratch() const { return *scratch_; }

  // Null unless the folder is shared with a leader, which this may be.
  Nodes* nodes() { return nodes_ ? &*nodes_ : nullptr; }
  bool follows() const { return nodes_ && !nodes_->leads(); }

  // Runs this node's command for each part that the leader starts. Returns the leader's exit code.
  int follow(const std::map<std::string, Strings>& commands);

  // Waits for the leader to end, and returns its exit code. Throws Unavailable if it has left none.
  int exit_code_of_leader();

  // When it returns, no process of the command is left. Throws InputError if it cannot be started.
  Result run(const Command& command);

 private:
  struct Start;
  Start start(const Command& command, const Strings& copied);

  std::optional<isolation::ScratchFolder> scratch_;
  std::optional<Nodes> nodes_;
  Path work_, views_, kept_view_;
  std::optional<isolation::Stores> kept_;  // which a supervisor removes only if it is the last to hold them
  int starts_ = 0;
};

// Whether a signal has asked this process to end, since it made a Runner.
bool is_interrupted();

// What a report says of a Result's `protection`.
std::string describe_protection(std::string_view protection);

// A line of progress, on standard error.
void say(const std::string& text);

}  // namespace gradparity::launch
