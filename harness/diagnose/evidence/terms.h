// The terms of one gradient's sum: the ranks' contributions, each with the weight that the layout gives it.
#pragma once

#include "harness/capture/sketch.h"
#include "harness/capture/step.h"

namespace gradparity::diagnose::evidence {

using capture::Buckets;

struct Term {
  int rank = 0;
  const capture::Contribution* source = nullptr;
  double share = 1;  // below 1 where replicas count once together, or a mean is pending

  int microbatch() const { return source->microbatch; }
  double weight() const { return share * source->entry.scale; }
  void add_to(Buckets& sum) const { capture::add_buckets(source->entry.sketch->values, weight(), sum); }
};

struct Terms {
  std::vector<Term> all;
  std::string unclear;  // why the gradient need not be their sum
  int parts = 1;        // the most ranks of the tensor axes whose terms add up in one element

  // Replicas that are nearly equal may as well be parts. Then their sum is `or_times` as large.
  double spread = 0;
  int or_times = 1;
};

// Ranks of a tensor axis whose contributions are within `alike` of each other, relatively, are replicas.
Terms terms_of(const capture::Step& step, const std::string& key, double alike);

// The terms, summed by a label such as the rank.
template <class Label>
auto sums_by(const Terms& terms, const Label& label) {
  std::map<std::decay_t<std::invoke_result_t<Label, const Term&>>, Buckets> sums;
  for (const Term& term : terms.all) term.add_to(sums[std::invoke(label, term)]);
  return sums;
}

// Whether some rank stores other blocks of the key than the first rank along this axis does, where both list it.
bool is_cut(const capture::Step& step, const std::string& key, const std::string& axis);

// Whether the ranks of the mesh's axis with this index compute different elements of the key's gradient.
bool is_split_by_expert(const capture::Step& step, const std::string& key, std::size_t axis);

}  // namespace gradparity::diagnose::evidence
