#include "harness/compare/viewed_tensor.h"

#include <algorithm>

namespace gradparity::compare {

using capture::Step;
using capture::TensorView;

TensorPtr tensor_of(const Step& step, const std::string& key) {
  return step.pieces(key).front().entry->sketch ? sketched_tensor({&step, key}) : stored_tensor(step, key);
}

TensorPtr tensor_of(TensorView view) {
  if (view.blocks().empty() || view.blocks()[0].sketched == nullptr) return stored_tensor(std::move(view));
  const auto kept = std::make_shared<const TensorView>(std::move(view));
  return sketched_tensor({&kept->step(), kept->key(), kept});
}

TensorPtr whole_tensor(const Step* step, const std::string& key, const Shape& shape) {
  if (step == nullptr || !step->has(key) || step->shape(key) != shape) return nullptr;
  TensorPtr tensor = tensor_of(*step, key);
  return tensor->layout().complete ? tensor : nullptr;
}

Tensor::Layout outline_of(const TensorView& view) {
  const bool pending = std::ranges::any_of(view.cells(), [](const auto& cell) { return cell.terms.size() > 1; });
  return {view.shape(), view.complete(), pending, view.copies()};
}

std::vector<int> holders(const capture::Cell& cell, std::size_t copy, const Tensor::Layout& layout) {
  std::vector<int> ranks;
  for (const auto& replicas : cell.terms) {
    if (copy > 0 && copy < replicas.size()) ranks.push_back(replicas[copy].rank);
    for (std::size_t k = 0; copy == 0 && k < replicas.size(); ++k) {
      if (k == 0 || !std::ranges::binary_search(layout.distinct, k)) ranks.push_back(replicas[k].rank);
    }
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

double joint_norm(double a, double b, double type) {
  return std::isinf(type) ? larger(a, b) : std::pow(std::pow(a, type) + std::pow(b, type), 1 / type);
}

}  // namespace gradparity::compare
