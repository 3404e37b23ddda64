// Sketches: what a capture keeps of a block in place of its values. docs/capture-format.md specifies them.
#pragma once

#include <memory>
#include <vector>

#include "harness/capture/capture.h"
#include "harness/capture/field.h"
#include "harness/capture/fold.h"

namespace gradparity::capture {

constexpr int kSamples = 256;  // of the whole tensor
constexpr Index kHead = 16;    // of each block

using Buckets = std::array<double, kBuckets>;

// Adds `factor` times the buckets that begin `values`.
void add_buckets(const Stored& values, double factor, Buckets& sum);

// Whether a sketched capture keeps this entry as sketches. That depends on its kind and its whole shape alone, so that
// all layouts agree.
bool is_for_sketching(const Entry& entry);

// The numbers of the samples that lie in an entry's block, ascending.
std::vector<int> samples_in(const Entry& entry);

// Adds the block's stored values, without their scale, as part of a tensor of this shape.
void fold(const Block& block, const Shape& shape, Folded& sums);

// The relative error that storing and summing leave in the sketch of a tensor.
double resolution(DType stored, Index elements);

// The record with sketches in place of all that is for sketching.
Record sketched(Record record);

// The step itself if nothing is left to sketch.
std::shared_ptr<const Step> sketched(const std::shared_ptr<const Step>& step);

// Records a gradient that autograd produced. `blocks` are its entries, and `added` says that autograd adds it to an
// earlier one in its own dtype. Past a limit, later microbatches share a contribution.
class ContributionLog {
 public:
  void add(const std::vector<Entry>& blocks, int microbatch, bool added);
  std::vector<Contribution> take();

 private:
  struct Open {
    Contribution contribution;
    Folded sums;
  };
  std::map<std::tuple<std::string, int, std::size_t>, Open> open_;  // by key, microbatch and block
};

}  // namespace gradparity::capture
