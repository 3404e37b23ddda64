// Runs the source of the recorder's CUDA kernel on the host. Its threads share nothing, so they can run in turn.

#include <bit>
#include <cmath>

namespace {

struct Dim {
  unsigned x = 0, y = 0;
};
Dim gridDim, blockIdx, threadIdx;  // NOLINT(readability-identifier-naming)

}  // namespace

using std::isfinite, std::isnan;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __uint_as_float std::bit_cast<float>
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

#include "python/gradparity/capture/fold.cu"

extern "C" void launch(unsigned across, unsigned down, unsigned threads, const long long* arguments) {
  gridDim = {across, down};
  for (blockIdx.y = 0; blockIdx.y < down; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < across; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        gradparity_fold(std::bit_cast<const void*>(arguments[0]), arguments[1], arguments[2], arguments[3],
                        std::bit_cast<const long long*>(arguments[4]), std::bit_cast<double*>(arguments[5]));
      }
    }
  }
}
