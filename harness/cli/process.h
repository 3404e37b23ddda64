// This process's place under a launcher, and processes of our own.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "harness/core/text.h"

namespace gradparity::cli {

// As the launcher's environment variables tell, so without starting MPI. Alone, this is process 0 of 1.
int process_index();
int process_count();

struct Child {
  Strings arguments;                               // the first is looked up on the PATH; no shell reads them
  std::map<std::string, std::string> environment;  // added to ours
  std::function<bool()> give_up;                   // asked while it runs; true ends it and all that it started
};

struct Ending {
  std::string problem;  // "exit 1", "killed by signal 11" or "stopped"; empty after exit 0
  std::string output;   // the end of its standard output and error
};

// Runs the child to its end. Throws InputError if it cannot be started.
Ending run_child(const Child& child);

// A null-terminated array of pointers into `texts`, as exec takes it.
std::vector<char*> pointers_to(Strings& texts);

}  // namespace gradparity::cli
