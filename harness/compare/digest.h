// What sketches tell of a tensor, of a part of one, or of a linear combination of them.
#pragma once

#include "harness/compare/tensor.h"

namespace gradparity::compare {

struct Digest {
  capture::Folded sums;
  std::vector<double> samples;
  bool exact = true;  // its statistics are those of the values, as they are not where terms were added

  // Adds `factor` times another tensor, or the same part of another.
  void add_term(const Digest& other, double factor);

  // The norm of what the buckets stand for.
  double length() const;
};

// Differences within `resolution`, where all samples agree, read as none. With `masks`, infinities are left out if both
// have as many.
Moments moments_of(const Digest& a, const Digest& b, double resolution, bool masks);

// One part of a tensor's copy. Its digest has only the samples that lie in it.
struct DigestPart {
  std::vector<int> ranks;
  Index elements = 0;
  Digest digest;
  std::vector<Index> sampled;  // their numbers in the whole tensor
};

// Shares whole operands out over the parts of a tensor that is cut otherwise, and measures each pair there. What a few
// parts, times factors of their own, explain of `operands[1]` goes to them. The rest is shared as the samples suggest.
std::vector<Part<Slots>> estimate_parts(const std::vector<DigestPart>& parts, const std::vector<Digest>& operands,
                                        const std::vector<Pair>& pairs, double resolution, bool masks);

}  // namespace gradparity::compare
