// Runs a program of ours. A user's command goes through a Runner.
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

}  // namespace gradparity::launch
