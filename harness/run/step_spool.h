// Where steps wait until they are needed.
#pragma once

#include <cstdio>

#include "harness/capture/capture.h"

namespace gradparity::run {

// A run of up to this many steps keeps them in memory. A longer one keeps them in a temporary file, and maps one at a
// time, so that its memory does not grow with the steps.
constexpr int kStepsInMemory = 2;

// Where that file goes. Throws InputError if TMPDIR names no folder.
Path spool_folder();

// The file has no name, so it goes with its last item, or with the process however that ends.
class StepSpool {
 public:
  using Item = std::function<capture::Safetensors()>;

  explicit StepSpool(int steps) : on_disk_(steps > kStepsInMemory) {}

  // Both throw Unavailable if the disk is full.
  Item put(capture::Safetensors file);
  void put(const std::shared_ptr<const capture::Step>& step, capture::Capture& into);

 private:
  bool on_disk_;
  std::shared_ptr<std::FILE> file_;
  std::size_t length_ = 0;
};

}  // namespace gradparity::run
