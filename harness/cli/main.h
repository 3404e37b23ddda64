// The command line of both programs.
#pragma once

#include "harness/cli/options.h"

namespace gradparity::cli {

// Runs the command and returns its exit code; errors are printed, never thrown. Without an `engine`, a command that
// needs one replaces this process with the `gradparity-engine` beside it.
//
// Under mpirun, a process other than 0 that meets an error keeps quiet and waits for mpirun to end it, so that
// process 0 can say it first, and once. If it is still alive after some seconds, the error was its own, and it speaks.
int main(int argc, char** argv, const Engine* engine);

}  // namespace gradparity::cli
