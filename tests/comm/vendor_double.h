// A stand-in for the CUDA and NCCL calls that the plug-in makes. The test program exports them, so they take the place
// of the real libraries' in the real plug-in.
//
// Device memory is host memory, and data travels over MPI. As on a GPU, work is only queued by a call, and runs in
// order when its stream is queried. As on a non-blocking communicator, a call reaches its stream only some polls later.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace gradparity::comm::test {

// What a cudaStream_t points to. Each piece of work says whether it has finished.
using Stream = std::deque<std::function<bool()>>;

struct Vendor {
  int driver = 13000, devices = 8, release = 22809;
  std::string
      failing;  // a function that returns an error; or "async", "stream", or "stall" for a kernel that never ends

  int device = -1, connected = 0, alive = 0;  // the last two count communicators
  std::vector<std::string> misuse;            // what NCCL's rules forbid
};

Vendor& vendor();

}  // namespace gradparity::comm::test
