#include <algorithm>

#include "harness/compare/viewed_tensor.h"

namespace gradparity::compare {
namespace {

Field field_of(const Values& values, const Shape& shape);

using capture::Step;
using capture::TensorView;

Tensor::Layout layout_of(const TensorView& view) {
  Tensor::Layout layout = outline_of(view);
  layout.distinct = view.distinct_copies();
  return layout;
}

Fields pointers_to(const std::vector<Field>& fields) {
  Fields pointers;
  for (const Field& field : fields) pointers.push_back(&field);
  return pointers;
}

Slots measure_pairs(const Fields& fields, const std::vector<Pair>& pairs, bool masks) {
  const bool narrow = all_plain_bf16(fields);
  return fold_ranges<Slots>(fields.front()->size(), [&](Range range, Slots& sums) {
    if (narrow && add_bf16_moments(fields, range, pairs, sums)) return;
    read_windows(fields, range, [&](const Window& window) {
      for (const auto& [slot, a, b] : pairs) {
        sums.moments.at(slot) +=
            masks ? moments_in(window, a, b) : moments_of(window.values[a], window.values[b], window.count);
      }
    });
  });
}

class StoredTensor final : public Tensor {
 public:
  // Differing replicas promise many uses of the view, so then it is kept.
  StoredTensor(const Step& step, std::string key, const ViewPtr& view)
      : Tensor(layout_of(*view)), source_{&step, std::move(key), layout().distinct.size() > 1 ? view : nullptr} {}
  explicit StoredTensor(const ViewPtr& view) : Tensor(layout_of(*view)), source_{.kept = view} {}
  explicit StoredTensor(Field field)
      : Tensor({.shape = field.shape()}),
        source_{.kept = std::make_shared<const TensorView>()},
        field_(std::make_unique<const Field>(std::move(field))) {}

  ViewPtr view() const { return source_.view(); }
  Field field(std::size_t copy) const { return field_ ? *field_ : view()->copy(copy); }

  TensorPtr summed_over(const AxisNames& axes) const override { return stored_tensor(view()->summed_over(axes)); }

  Slots measure(const std::vector<Values>& operands, const std::vector<Pair>& pairs, bool masks) const override {
    return measure_pairs(pointers_to(fields_of(operands)), pairs, masks);
  }

  std::vector<Part<Slots>> measure_parts(std::size_t copy, const std::vector<Values>& operands,
                                         const std::vector<Pair>& pairs, bool masks) const override {
    return fold_parts<Slots>(copy, operands, [&](const Fields& fields) { return measure_pairs(fields, pairs, masks); });
  }

  double spread_along(const std::string& axis) const override {
    if (layout().distinct.size() == 1) return 0;
    double furthest = 0;
    for (std::size_t k = 1; k < layout().copies; ++k) {
      furthest = larger(furthest, compare::measure(field(k), view()->copy_from_leaders(k, axis)).distance());
    }
    return furthest;
  }

  std::vector<Part<capture::Folded>> sketch_parts(std::size_t copy) const override {
    const ViewPtr held = view();
    std::vector<Part<capture::Folded>> parts;
    for (const capture::Cell& cell : held->cells()) {
      auto& part = parts.emplace_back(Part<capture::Folded>{holders(cell, copy, layout()), cell.box.size()});
      for (const auto& replicas : cell.terms) {
        const capture::Block& block = replicas[copy % replicas.size()];
        capture::Folded own;
        capture::fold(block, shape(), own);
        add(part.sums, own, block.scale);
      }
    }
    return parts;
  }

  double norm(std::size_t copy, double type) const override { return compare::norm(field(copy), type); }

  std::map<int, double> stored_norms(double type) const override {
    std::map<int, double> norms;
    const ViewPtr held = view();
    for (capture::Block block : held->blocks()) {
      std::ranges::fill(block.box.offset, 0);
      const double own = compare::norm(Field(block.box.extent, {block}, true), type);
      norms[block.rank] = joint_norm(norms[block.rank], own, type);
    }
    return norms;
  }

  double lost_squares(double start) const override {
    constexpr std::size_t kLanes = 8;  // of PyTorch's kernel on x86
    const auto each = static_cast<float>(start / kLanes);
    std::array<float, kLanes> rounded{};
    std::array<double, kLanes> exact{};
    rounded.fill(each);
    exact.fill(each);
    const Field values = field(0);
    read_windows({&values}, {0, size()}, [&](const Window& window) {
      for (std::size_t i = 0; i + kLanes <= window.count; i += kLanes) {
        for (std::size_t lane = 0; lane < kLanes; ++lane) {
          const double square = window.values[0][i + lane] * window.values[0][i + lane];
          rounded[lane] += static_cast<float>(square);
          exact[lane] += square;
        }
      }
    });
    double lost = 0;
    for (std::size_t lane = 0; lane < kLanes; ++lane) lost += exact[lane] - rounded[lane];
    return lost;
  }

  std::optional<NonFinite> first_non_finite(std::size_t copy, const Values* expected) const override {
    if (expected == nullptr) return find_non_finite(field(copy));
    const Field masks = field_of(*expected, shape());
    return find_non_finite(field(copy), &masks);
  }

  Sample sample(const Values& values, bool as_stored) const override {
    return compare::sample(field_of(values, shape()), as_stored);
  }

  bool starts_exact(std::size_t copy, DType type) const override { return compare::starts_exact(field(copy), type); }

  std::vector<Part<Tally>> tally_parts(std::size_t copy, const std::vector<Values>& operands,
                                       const Tallier& add) const override {
    return fold_parts<Tally>(copy, operands, [&](const Fields& fields) { return fold<Tally>(fields, add); });
  }

  std::vector<Shard> shards() const override {
    std::vector<Shard> shards;
    const ViewPtr held = view();
    for (const auto& [rank, entry] : held->pieces()) {
      if (!entry->empty()) shards.push_back({rank, entry->box, entry->flat, entry->stored, entry->scale});
    }
    return shards;
  }

  std::vector<double> values_at(const Values& values, const Shard& shard, Range range) const override {
    const Index start = shard.flat ? shard.flat->begin : 0;
    return read(field_of(values, shape()).crop(shard.box), {start + range.begin, start + range.end});
  }

 private:
  // This tensor's own terms come from `own`, which saves making its view again.
  std::vector<Field> fields_of(const std::vector<Values>& operands, const TensorView* own = nullptr) const {
    std::vector<Field> fields;
    for (const Values& values : operands) {
      const bool plain = own != nullptr && values.terms.size() == 1 && values.terms[0].tensor.get() == this &&
                         values.terms[0].factor == 1;
      fields.push_back(plain ? own->copy(values.terms[0].copy) : field_of(values, shape()));
    }
    return fields;
  }

  // Crops the operands to each cell, and sums there.
  template <class Sums, class Sum>
  std::vector<Part<Sums>> fold_parts(std::size_t copy, const std::vector<Values>& operands, const Sum& sum) const {
    const ViewPtr held = view();
    const std::vector<Field> fields = fields_of(operands, held.get());
    std::vector<Part<Sums>> parts(held->cells().size());
    parallel_for(parts.size(), [&](std::size_t i) {
      const capture::Cell& cell = held->cells()[i];
      std::vector<Field> cropped;
      cropped.reserve(fields.size());
      for (const Field& field : fields) cropped.push_back(field.crop(cell.box));
      parts[i] = {holders(cell, copy, layout()), cell.box.size(), sum(pointers_to(cropped))};
    });
    return parts;
  }

  ViewSource source_;
  std::unique_ptr<const Field> field_;
};

const StoredTensor& as_stored(const Tensor& tensor) { return dynamic_cast<const StoredTensor&>(tensor); }

Field field_of(const Values& values, const Shape& shape) {
  std::optional<Field> sum;
  for (const auto& [tensor, copy, factor] : values.terms) {
    Field term = as_stored(*tensor).field(copy);
    if (factor != 1) term = term * factor;
    sum = sum ? *sum + term : std::move(term);
  }
  return sum ? std::move(*sum) : Field(shape, {});
}

}  // namespace

TensorPtr stored_tensor(const Step& step, const std::string& key) {
  return std::make_shared<const StoredTensor>(step, key, std::make_shared<const TensorView>(step, key));
}

TensorPtr stored_tensor(TensorView view) {
  return std::make_shared<const StoredTensor>(std::make_shared<const TensorView>(std::move(view)));
}

}  // namespace gradparity::compare
