#include "reference/watcher.h"

namespace gradparity::reference {

void Watcher::Store::keep(const std::string& key, int microbatch, const Tensor& tensor) {
  std::map<int, Tensor>& parts = parts_[key];
  if (parts.empty()) order_.push_back(key);
  // A copy, since an engine may reduce in place.
  if (!parts.contains(microbatch)) parts[microbatch] = tensor.detach().clone(at::MemoryFormat::Contiguous);
}

std::vector<Record> Watcher::Store::take() {
  std::vector<Record> records;
  for (const std::string& key : std::exchange(order_, {})) {
    Tensors parts;
    for (const auto& [microbatch, part] : parts_[key]) parts.push_back(part);
    records.push_back({key, parts.size() == 1 ? parts[0] : at::cat(parts)});
    parts_.erase(key);
  }
  return records;
}

void Watcher::watch_gradient(std::string key, int microbatch, const Tensor& tensor) {
  tensor.register_hook([this, key = std::move(key), microbatch](const Tensor& grad) {
    if (grad.defined()) gradients_.keep(key, microbatch, grad);
  });
}

Tensor Watcher::enter(const std::string& module, int microbatch, const Tensor& input) {
  if (!at::GradMode::is_enabled() || !input.requires_grad()) return input;
  Tensor own = at::alias(input);
  watch_gradient("input_grad/" + module, microbatch, own);
  return own;
}

void Watcher::leave(const std::string& module, int microbatch, const Tensor& output) {
  activations_.keep("activation/" + module, microbatch, output);
  if (at::GradMode::is_enabled() && output.requires_grad()) {
    watch_gradient("activation_grad/" + module, microbatch, output);
  }
}

}  // namespace gradparity::reference
