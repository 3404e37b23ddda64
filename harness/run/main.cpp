#include <cstdio>
#include <cstdlib>

#include "harness/run/engine.h"

int main(int argc, char** argv) {
  // Large tensors on huge pages: without them, page faults take as long as the arithmetic.
  setenv("THP_MEM_ALLOC_ENABLE", "1", 0);
  const int code = gradparity::run::main(argc, argv);
#ifdef GRADPARITY_SANITIZED
  return code;  // leaks are reported at exit
#else
  // LibTorch's destructors would unregister each of its operators, which takes longer than a small run.
  std::fflush(nullptr);
  std::_Exit(code);
#endif
}
