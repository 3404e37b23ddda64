// The program `gradparity`. It hands the commands that need LibTorch to `gradparity-engine`.

#include "harness/cli/options.h"

int main(int argc, char** argv) { return gradparity::cli::main(argc, argv, nullptr); }
