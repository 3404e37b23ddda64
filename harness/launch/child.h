// Runs a program. A user's command goes through a Runner, unless it is to leave its real files, as under `watch`.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "harness/core/text.h"

namespace gradparity::launch {

struct Child {
  Strings arguments;                               // the first is looked up on the PATH; no shell reads them
  std::map<std::string, std::string> environment;  // added to ours
  std::function<bool()> must_stop;                 // asked while it runs; true sends it SIGTERM
};

struct Ending {
  std::string problem;  // "exit 1", "killed by signal 11" or "stopped"; empty after exit 0
  std::string output;   // the end of its standard output and error
};

// Runs the child to its end, in a session of its own. Throws InputError if it cannot be started.
Ending run_child(const Child& child);

struct Exit {
  int code = 0;  // as a shell gives it
  bool was_stopped = false;
};

// Runs the child as a shell would, on our streams and with the signals that we get. It outlives this process if that is
// killed. `must_stop` may not throw, and ends all of the child's processes. Throws InputError if it cannot be started.
Exit run_in_the_open(const Child& child, bool prints_to_errors);

}  // namespace gradparity::launch
