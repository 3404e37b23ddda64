// A sketch's sums on a GPU, in one read of the values. See docs/capture-format.md. NVRTC compiles this in the job.
//
// Each segment of 512 values is a turned copy of the buckets. So a thread owns one bucket and takes one value from each
// of its block's segments: a block reads whole segments, no two threads add to one sum, and the order is fixed.

constexpr unsigned kBuckets = 512;
constexpr unsigned kSums = 6;   // the bucket, the squares, the magnitudes, the peak, the NaNs and the infinities
constexpr unsigned kAhead = 4;  // loads that a thread has in flight

enum Kind { kFp64, kFp32, kBf16 };

__device__ inline unsigned mix(unsigned x) {
  x = (x ^ x >> 16U) * 0x45d9f3bU;
  x = (x ^ x >> 16U) * 0x45d9f3bU;
  return x ^ x >> 16U;
}

template <Kind kKind>
__device__ inline double load(const void* data, long long at) {
  if (kKind == kFp64) return static_cast<const double*>(data)[at];
  if (kKind == kFp32) return static_cast<const float*>(data)[at];
  return __uint_as_float(static_cast<unsigned>(static_cast<const unsigned short*>(data)[at]) << 16U);
}

// `length` values that begin at `data + first`, and lie at `start` in the flattened tensor.
template <Kind kKind>
__device__ inline void fold_run(const void* data, long long first, long long start, long long length, double* sums) {
  const long long last = (start + length - 1) / kBuckets, stride = gridDim.x;
  for (long long base = start / kBuckets + blockIdx.x; base <= last; base += kAhead * stride) {
    double values[kAhead];
#pragma unroll
    for (unsigned ahead = 0; ahead < kAhead; ++ahead) {
      const long long segment = base + ahead * stride;
      const unsigned turn = mix(static_cast<unsigned>(2 * segment + 1)) % (2 * kBuckets);
      const unsigned offset = (threadIdx.x - turn) % kBuckets;
      const long long at = segment * kBuckets + offset - start;
      const double value = at >= 0 && at < length ? load<kKind>(data, first + at) : 0;
      values[ahead] = ((mix(2 * offset) + (offset + turn) / kBuckets) & 1U) != 0 ? -value : value;
    }
#pragma unroll
    for (const double value : values) {
      if (!isfinite(value)) {
        sums[4] += isnan(value) ? 1 : 0;
        sums[5] += isnan(value) ? 0 : 1;
        continue;
      }
      sums[0] += value;
      sums[1] += value * value;
      sums[2] += fabs(value);
      sums[3] = fmax(sums[3], fabs(value));
    }
  }
}

// `runs` stretches of `length` values follow each other in `data`. The grid's x shares out the segments of a stretch,
// and its y the stretches. `out` is [blocks, kSums, kBuckets]. `bytes` is 8 for fp64, 4 for fp32 and 2 for bf16.
extern "C" __global__ void __launch_bounds__(kBuckets)
    gradparity_fold(const void* data, long long bytes, long long runs, long long length, const long long* starts,
                    double* out) {
  double sums[kSums] = {};
  for (long long run = blockIdx.y; run < runs; run += gridDim.y) {
    if (bytes == 8) fold_run<kFp64>(data, run * length, starts[run], length, sums);
    if (bytes == 4) fold_run<kFp32>(data, run * length, starts[run], length, sums);
    if (bytes == 2) fold_run<kBf16>(data, run * length, starts[run], length, sums);
  }
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll
  for (unsigned sum = 0; sum < kSums; ++sum) out[(block * kSums + sum) * kBuckets + threadIdx.x] = sums[sum];
}
