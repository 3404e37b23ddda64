// The sketches of a view's blocks, put together. A sketch cannot be cut, so a copy takes each entry whole or not at
// all.
#pragma once

#include "harness/compare/digest.h"
#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {

// One sketched entry in its place.
struct Patch {
  const capture::Entry* entry = nullptr;
  int rank = 0;
  double scale = 1;  // with the weight of a mean
  Index row = 0;     // in the whole tensor, if it was sketched row by row

  // Whether the two cover the same elements.
  bool lies_like(const Patch& other) const;
};

// The patches of one copy that hold the same elements, as terms of a sum.
struct PatchGroup {
  std::vector<Patch> terms;
  std::vector<int> ranks;
  Index elements = 0;

  std::vector<Index> sampled() const;  // the numbers of its samples, ascending
  capture::Folded sums() const;
  DigestPart digest() const;
};

class Patchwork {
 public:
  explicit Patchwork(ViewPtr view);

  std::optional<int> row_dim() const { return row_dim_; }
  double resolution() const { return resolution_; }

  // With `leaders_of`, each replica is replaced by its peer at index 0 of that axis.
  std::vector<PatchGroup> groups(std::size_t copy, const Tensor::Layout& layout,
                                 const std::string& leaders_of = "") const;

 private:
  const std::vector<capture::Cell>& cells() const { return reordered_.empty() ? view_->cells() : reordered_; }

  ViewPtr view_;
  std::vector<capture::Cell> reordered_;  // the view's cells, if their replicas need another order
  const capture::Step* step_;
  std::optional<int> row_dim_;
  double resolution_ = 0;
};

// Of the copy that these groups make up.
Digest digest_of(const std::vector<PatchGroup>& groups, const Tensor::Layout& layout, bool as_stored = false);

}  // namespace gradparity::compare
