// The one way in which the judge's rules reach a tensor: moments of linear combinations, the same by rank, exact
// statistics, and sampled values. Nothing here needs all the values to have been stored.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "harness/capture/sketch.h"
#include "harness/compare/bits.h"
#include "harness/compare/measure.h"

namespace gradparity::compare {

using capture::Buckets;

class Tensor;
using TensorPtr = std::shared_ptr<const Tensor>;

// A linear combination of copies of tensors of one shape, such as "twice the reference". With no terms it is zero.
struct Values {
  struct Term {
    TensorPtr tensor;
    std::size_t copy = 0;
    double factor = 1;
  };
  std::vector<Term> terms;

  Values operator*(double factor) const;
  Values operator+(const Values& other) const;
};

// One pass measures several pairs of its operands, each into a slot of the result.
struct Pair {
  std::size_t slot, a, b;
};

struct Slots {
  std::array<Moments, 6> moments;

  const Moments& operator[](std::size_t slot) const { return moments.at(slot); }
  Slots& operator+=(const Slots& more);
};

// Sums and maxima of the caller's choice, over sampled values.
struct Tally {
  std::array<double, 16> sums{};
  std::array<double, 2> peaks{};

  Tally& operator+=(const Tally& more);
};
using Tallier = std::function<void(const Window&, Tally&)>;

// Sums over the elements that the same ranks hold.
template <class Sums>
struct Part {
  std::vector<int> ranks;
  Index elements = 0;
  Sums sums;
  bool estimated = false;  // the operands are sketches that were cut otherwise, so this share of them is a guess
};

// The first values of what one rank stores, in the order in which it stores them.
struct Shard {
  int rank = 0;
  Box box;
  std::optional<Range> flat;  // as in the capture's entry
  capture::Stored values;
  double scale = 1;
  std::optional<double> squares;  // of all its values, where `values` has only the first few
};

// One key across the ranks. Copy k takes the k-th replica of every element, so the copies together show every replica.
class Tensor : public std::enable_shared_from_this<Tensor> {
 public:
  struct Layout {
    Shape shape;
    bool complete = true;  // some rank holds each element
    bool pending = false;  // the ranks hold terms of a sum
    std::size_t copies = 1;
    std::vector<std::size_t> distinct{0};  // copy 0, and those that differ from it in any bit
    double resolution = 0;                 // of its sketch, relative to its norm; 0 if all values are stored
    std::optional<int> row_dim;            // along which it was sketched row by row
    bool scaled = false;                   // its sketches' stored values are multiplied by a scale
  };

  virtual ~Tensor() = default;

  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape; }
  Index size() const { return elements(layout_.shape); }
  bool sketched() const { return layout_.resolution > 0; }
  Values copy(std::size_t k = 0) const { return {{{shared_from_this(), k}}}; }

  // The same tensor, with the replicas along these axes added up.
  virtual TensorPtr summed_over(const AxisNames& axes) const = 0;

  // Moments. Operands have this tensor's shape. With `masks`, an infinity that both of a pair hold is left out.

  virtual Slots measure(const std::vector<Values>& operands, const std::vector<Pair>& pairs, bool masks) const = 0;

  // The same over each part of a distinct copy. A part's ranks are all those whose replica that copy stands for.
  virtual std::vector<Part<Slots>> measure_parts(std::size_t copy, const std::vector<Values>& operands,
                                                 const std::vector<Pair>& pairs, bool masks) const = 0;

  // The largest distance of a replica from its peer at index 0 of the axis.
  virtual double spread_along(const std::string& axis) const = 0;

  // The sketch of a copy, and of each of its parts, with its scale. Those add up to the copy's.
  virtual capture::Folded sketch(std::size_t copy) const;
  virtual std::vector<Part<capture::Folded>> sketch_parts(std::size_t copy) const = 0;

  // Exact statistics. `type` is that of a p-norm, or infinite for the largest magnitude.

  virtual double norm(std::size_t copy, double type) const = 0;
  virtual std::map<int, double> stored_norms(double type) const = 0;  // by rank, of what it stores
  virtual bool knows_norm(double /*type*/) const { return true; }     // if not, those two only estimate it

  // By how much an fp32 sum of the squares falls short, if it adds them one after another to `start`, as PyTorch does
  // on a CPU.
  virtual double lost_squares(double start) const = 0;

  // The first NaN or infinity of a copy. An infinity that `expected` has too does not count.
  virtual std::optional<NonFinite> first_non_finite(std::size_t copy, const Values* expected) const = 0;

  // Sampled values: the same elements of every tensor of one shape, however it was cut.

  virtual Sample sample(const Values& values, bool as_stored) const = 0;

  // A quick look at a copy's first few stored values: false if the type cannot hold one of them.
  virtual bool starts_exact(std::size_t copy, DType type) const = 0;

  // Tallies the operands' values side by side, over each part of a distinct copy. Whole captures give every element.
  virtual std::vector<Part<Tally>> tally_parts(std::size_t copy, const std::vector<Values>& operands,
                                               const Tallier& add) const = 0;

  // What the ranks store, and what `values` has in the place of a range of one shard's. Sketches have no
  // values to give there.
  virtual std::vector<Shard> shards() const = 0;
  virtual std::vector<double> values_at(const Values& values, const Shard& shard, Range range) const = 0;

 protected:
  explicit Tensor(Layout layout) : layout_(std::move(layout)) {}

 private:
  Layout layout_;
};

// Whether the two can be operands of one measurement.
bool comparable(const Tensor& a, const Tensor& b);

// The larger of two errors, where NaN is the largest of all.
inline double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }

// `a` has at least one term.
Moments moments(const Values& a, const Values& b);
Sample sample(const Values& values, bool as_stored);

// The largest distance of a copy from the first.
double spread(const Tensor& tensor);

// Adds each part's sums to those of its ranks.
template <class Sums>
void add_by_rank(const std::vector<Part<Sums>>& parts, std::map<int, Part<Sums>>& by_rank) {
  for (const Part<Sums>& part : parts) {
    for (int rank : part.ranks) {
      Part<Sums>& own = by_rank[rank];
      own.elements += part.elements;
      own.sums += part.sums;
      own.estimated = part.estimated;
    }
  }
}

// Over the elements that each rank holds: the moments of its own replica, or else of `a`, against `b`.
std::map<int, Moments> moments_by_rank(const Tensor& tensor, const Values& b, const Values* a = nullptr);

// The key as `step` has it, or null unless all of it is there in that shape. `step` may be null.
TensorPtr whole_tensor(const capture::Step* step, const std::string& key, const Shape& shape);

}  // namespace gradparity::compare
