#include <algorithm>

#include "harness/compare/patches.h"
#include "harness/compare/viewed_tensor.h"
#include "harness/core/error.h"
#include "harness/noise/model.h"

namespace gradparity::compare {
namespace {

using Groups = std::vector<PatchGroup>;
using GroupsPtr = std::shared_ptr<const Groups>;

bool cut_alike(const Groups& a, const Groups& b) {
  return std::ranges::equal(a, b, [](const PatchGroup& x, const PatchGroup& y) {
    const auto like_first = [&](const Patch& patch) { return patch.lies_like(x.terms[0]); };
    return std::ranges::all_of(x.terms, like_first) && std::ranges::all_of(y.terms, like_first);
  });
}

// The p-norm of `elements` values with these samples, where no statistic gives it.
double norm_of(const Digest& digest, Index elements, double type) {
  if (digest.sums.nans > 0) return std::nan("");
  if (digest.sums.infinities > 0) return HUGE_VAL;
  if (type == 2) return digest.exact ? std::sqrt(digest.sums.squares) : digest.length();
  if (digest.exact && (type == 1 || std::isinf(type))) return type == 1 ? digest.sums.absolutes : digest.sums.peak;
  double norm = 0;
  for (double value : digest.samples) norm = joint_norm(norm, std::abs(value), type);
  return norm * std::pow(static_cast<double>(elements) / std::max<double>(std::ssize(digest.samples), 1), 1 / type);
}

class SketchedTensor final : public Tensor {
 public:
  SketchedTensor(Layout layout, ViewSource source, Patchwork work, Groups first_groups, Digest first)
      : Tensor(std::move(layout)), source_(std::move(source)), first_(std::move(first)) {
    if (this->layout().distinct.size() > 1) {
      first_groups = work.groups(0, this->layout());  // the first copy stands for fewer ranks
      patchwork_ = std::move(work);
    }
    first_groups_ = std::make_shared<const Groups>(std::move(first_groups));
  }

  TensorPtr summed_over(const AxisNames& axes) const override { return tensor_of(source_.view()->summed_over(axes)); }

  Slots measure(const std::vector<Values>& operands, const std::vector<Pair>& pairs, bool masks) const override {
    return measure(digests_of(operands), pairs, resolution_of(operands), masks);
  }

  std::vector<Part<Slots>> measure_parts(std::size_t copy, const std::vector<Values>& operands,
                                         const std::vector<Pair>& pairs, bool masks) const override {
    const GroupsPtr own = groups(copy);
    if (own->size() == 1) return {{own->front().ranks, own->front().elements, measure(operands, pairs, masks)}};
    const double resolution = resolution_of(operands);
    std::vector<std::tuple<std::size_t, GroupsPtr, double>> terms;  // each with its operand and its factor
    for (std::size_t o = 0; o < operands.size(); ++o) {
      for (const auto& [tensor, k, factor] : operands[o].terms) {
        const GroupsPtr theirs = tensor.get() == this && k == copy ? own : as_sketched(*tensor).groups(k);
        if (!cut_alike(*own, *theirs))
          return estimate_parts(parts_of(*own), digests_of(operands), pairs, resolution, masks);
        terms.emplace_back(o, theirs, factor);
      }
    }
    std::vector<Part<Slots>> parts;
    parts.reserve(own->size());
    for (const PatchGroup& group : *own) {
      std::vector<Digest> cut(operands.size());
      for (const auto& [o, theirs, factor] : terms) cut[o].add_term((*theirs)[parts.size()].digest().digest, factor);
      const std::size_t sampled = capture::samples_in(*group.terms[0].entry).size();
      for (Digest& digest : cut) digest.samples.resize(sampled);
      parts.push_back({group.ranks, group.elements, measure(cut, pairs, resolution, masks)});
    }
    return parts;
  }

  double spread_along(const std::string& axis) const override {
    double furthest = 0;
    for (std::size_t k = 1; patchwork_ && k < layout().copies; ++k) {
      const Digest leaders = digest_of(patchwork_->groups(k, layout(), axis), layout());
      furthest = larger(furthest, moments_of(digest(k), leaders, layout().resolution, true).distance());
    }
    return furthest;
  }

  capture::Folded sketch(std::size_t copy) const override { return digest(copy).sums; }

  std::vector<Part<capture::Folded>> sketch_parts(std::size_t copy) const override {
    const GroupsPtr own = groups(copy);
    std::vector<Part<capture::Folded>> parts;
    parts.reserve(own->size());
    for (const PatchGroup& group : *own) parts.push_back({group.ranks, group.elements, group.sums()});
    return parts;
  }

  double norm(std::size_t copy, double type) const override { return norm_of(digest(copy), size(), type); }

  std::map<int, double> stored_norms(double type) const override {
    std::map<int, double> norms;
    for (const auto& [rank, entry] : pieces()) {
      if (!entry->sketch) continue;
      const Digest own = PatchGroup{.terms = {{entry, rank, entry->scale}}}.digest().digest;
      norms[rank] = joint_norm(norms[rank], norm_of(own, entry->stored.size(), type), type);
    }
    return norms;
  }

  bool knows_norm(double type) const override { return first_.exact && (type == 1 || type == 2 || std::isinf(type)); }

  double lost_squares(double start) const override {
    return noise::NoiseModel::most_lost_squares(first_.samples, size(), start + std::pow(norm(0, 2), 2));
  }

  std::optional<NonFinite> first_non_finite(std::size_t copy, const Values* expected) const override {
    const capture::Folded sums = digest(copy).sums;
    const bool masked = expected != nullptr && digests_of({*expected})[0].sums.infinities == sums.infinities;
    if (sums.nans == 0 && (masked || sums.infinities == 0)) return std::nullopt;
    const GroupsPtr own = groups(copy);
    for (const PatchGroup& group : *own) {
      for (const Patch& patch : group.terms) {
        const capture::Sketch& sketch = *patch.entry->sketch;
        if ((sums.nans > 0 ? sketch.nans : sketch.infinities) > 0)
          return {{-1, sums.nans > 0 ? std::nan("") : HUGE_VAL, patch.rank}};
      }
    }
    return std::nullopt;
  }

  Sample sample(const Values& values, bool as_stored) const override {
    Sample found{digests_of({values}, as_stored)[0].samples};
    found.read = std::ssize(found.values);
    std::erase(found.values, 0);
    return found;
  }

  bool starts_exact(std::size_t copy, DType type) const override {
    const std::vector<double> values = sample(this->copy(copy), true).values;
    return count_exact(values, type) == std::ssize(values);
  }

  std::vector<Part<Tally>> tally_parts(std::size_t copy, const std::vector<Values>& operands,
                                       const Tallier& add) const override {
    const std::vector<Digest> digests = digests_of(operands);
    const GroupsPtr own = groups(copy);
    std::vector<Part<Tally>> parts;
    std::vector<std::vector<double>> values(digests.size());
    std::vector<double*> pointers(digests.size());
    for (const PatchGroup& group : *own) {
      const std::vector<Index> sampled = group.sampled();
      for (std::size_t o = 0; o < digests.size(); ++o) {
        values[o].clear();
        for (Index sample : sampled) values[o].push_back(digests[o].samples[sample]);
        pointers[o] = values[o].data();
      }
      add({0, sampled.size(), pointers}, parts.emplace_back(Part<Tally>{group.ranks, group.elements}).sums);
    }
    return parts;
  }

  std::vector<Shard> shards() const override {
    std::vector<Shard> shards;
    shards.reserve(pieces().size());
    for (const auto& [rank, entry] : pieces()) {
      if (!entry->sketch) continue;
      capture::Stored head = entry->sketch->values;
      const Index count = std::min(capture::kHead, entry->stored.size());
      head.data += (head.size() - count) * size_of(head.dtype);
      head.shape = {count};
      shards.push_back({rank, entry->box, entry->flat, std::move(head), entry->scale, entry->sketch->squares});
    }
    return shards;
  }

  std::vector<double> values_at(const Values& /*values*/, const Shard& /*shard*/, Range /*range*/) const override {
    return {};
  }

 private:
  const SketchedTensor& as_sketched(const Tensor& tensor) const {
    if (comparable(*this, tensor)) return dynamic_cast<const SketchedTensor&>(tensor);
    throw InputError(
        "{}: sketch: the captures lay {} out so differently that they cannot be compared; record whole tensors",
        source_.step->first().source, source_.key);
  }

  const std::vector<capture::Piece>& pieces() const { return source_.step->pieces(source_.key); }

  GroupsPtr groups(std::size_t copy) const {
    if (copy == 0 || !patchwork_) return first_groups_;
    return std::make_shared<const Groups>(patchwork_->groups(copy, layout()));
  }

  Digest digest(std::size_t copy, bool as_stored = false) const {
    const bool is_first = copy == 0 || !patchwork_;
    return is_first && (!as_stored || !layout().scaled) ? first_ : digest_of(*groups(copy), layout(), as_stored);
  }

  std::vector<Digest> digests_of(const std::vector<Values>& operands, bool as_stored = false) const {
    std::vector<Digest> digests(operands.size(), {.samples = std::vector<double>(first_.samples.size())});
    for (std::size_t o = 0; o < operands.size(); ++o) {
      for (const auto& [tensor, copy, factor] : operands[o].terms)
        digests[o].add_term(as_sketched(*tensor).digest(copy, as_stored), as_stored ? 1 : factor);
    }
    return digests;
  }

  double resolution_of(const std::vector<Values>& operands) const {
    double coarsest = layout().resolution;
    for (const Values& values : operands) {
      for (const Values::Term& term : values.terms) coarsest = std::max(coarsest, term.tensor->layout().resolution);
    }
    return coarsest;
  }

  static Slots measure(const std::vector<Digest>& digests, const std::vector<Pair>& pairs, double resolution,
                       bool masks) {
    Slots sums;
    for (const auto& [slot, a, b] : pairs)
      sums.moments.at(slot) = moments_of(digests[a], digests[b], resolution, masks);
    return sums;
  }

  static std::vector<DigestPart> parts_of(const Groups& groups) {
    std::vector<DigestPart> parts;
    parts.reserve(groups.size());
    for (const PatchGroup& group : groups) parts.push_back(group.digest());
    return parts;
  }

  ViewSource source_;
  Digest first_;
  GroupsPtr first_groups_;
  std::optional<Patchwork> patchwork_;  // only if the replicas differ
};

}  // namespace

TensorPtr sketched_tensor(ViewSource source) {
  const ViewPtr view = source.view();
  Patchwork work(view);
  Tensor::Layout layout = outline_of(*view);
  layout.resolution = work.resolution();
  layout.row_dim = work.row_dim();
  layout.scaled =
      std::ranges::any_of(view->cells(), [](const capture::Cell& cell) { return cell.terms[0][0].scale != 1; });
  Groups groups = work.groups(0, layout);
  Digest first = digest_of(groups, layout);
  for (std::size_t k = 1; k < layout.copies; ++k) {
    const Digest other = digest_of(work.groups(k, layout), layout);
    const bool as_finite = other.sums.nans == first.sums.nans && other.sums.infinities == first.sums.infinities;
    if (!as_finite || moments_of(other, first, layout.resolution, true).dd > 0) layout.distinct.push_back(k);
  }
  return std::make_shared<const SketchedTensor>(std::move(layout), std::move(source), std::move(work),
                                                std::move(groups), std::move(first));
}

}  // namespace gradparity::compare
