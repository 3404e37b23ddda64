#include "reference/step.h"

#include <algorithm>
#include <torch/csrc/autograd/autograd.h>

#include "reference/context.h"

namespace gradparity::reference {
namespace {

class PlainContext final : public Context {
 public:
  using Context::Context;
  Tensor param(const std::string& name) override { return parameters.at(name); }
  Tensor buffer(const std::string& name) override { return buffers.at(name); }

  NamedTensors parameters, buffers;
};

}  // namespace

PlainStep::PlainStep(const Model& model, const scenario::Scenario& scenario, scenario::Precision precision,
                     at::Device device, bool activations)
    : model_(model),
      scenario_(scenario),
      precision_(std::move(precision)),
      device_(device),
      activations_(activations),
      loss_scale_(precision_.loss_scale > 0 ? precision_.loss_scale : 1),
      optimizer_(scenario) {
  for (const Parameter& parameter : model.blueprint().parameters()) {
    load_weights({{parameter.name, model.initial(parameter.name)}});
  }
  for (const Buffer& buffer : model.blueprint().buffers) buffers_[buffer.name] = model.initial(buffer.name).to(device);
}

void PlainStep::load_weights(const NamedTensors& weights) {
  for (const auto& [name, weight] : weights) {
    TORCH_CHECK(weight.sizes() == model_.blueprint().parameter(name).shape, name, " has the wrong shape");
    weights_[name] = weight.detach().to(device_, scalar_type(precision_.master));
  }
}

void PlainStep::record(const std::string& prefix, const NamedTensors& tensors, std::vector<Record>& records) const {
  for (const Parameter& parameter : model_.blueprint().parameters()) {
    const auto found = tensors.find(parameter.name);
    if (found != tensors.end()) records.push_back({prefix + parameter.name, found->second});
  }
}

// The gradient of the mean loss over all of the step's terms, unscaled and in the master dtype.
NamedTensors PlainStep::backward(int number, StepResult& result) {
  std::vector<Record>& records = result.records;
  const at::AutoGradMode tracking(true);
  const Batch batch = model_.batch(number);
  for (const auto& [name, input] : batch) records.push_back({"input/" + name, input});
  record("param/", weights_, records);
  for (const auto& [name, buffer] : buffers_) records.push_back({"buffer/" + name, buffer});

  PlainContext context(model_.blueprint(), scenario_, precision_, device_);
  context.watcher().enabled = activations_;
  context.buffers = buffers_;
  context.routing().pinned = std::exchange(pinned_, {});
  Strings names;
  Tensors leaves;
  for (const Parameter& parameter : model_.blueprint().parameters()) {
    const Tensor copy = weights_.at(parameter.name).to(context.compute_type(parameter.name)).detach();
    context.parameters[parameter.name] = copy;
    if (!parameter.trainable) continue;
    names.push_back(parameter.name);
    leaves.push_back(copy.requires_grad_());
  }

  const Index terms = model_.terms(batch);
  NamedTensors grads;
  Tensors sums;
  Shape counts;
  for (int index = 0; index < scenario_.train.accumulation; ++index) {
    const Range rows = balanced(scenario_.data.batch, scenario_.train.accumulation, index);
    const Batch part = select_rows(batch, rows, device_);
    context.begin({.step = number, .index = index, .first_row = rows.begin});
    const Tensor sum = model_.forward(context, part) * scenario_.train.loss_weight;
    sums.push_back(sum.detach());
    counts.push_back(model_.terms(part));
    Tensors parts = torch::autograd::grad({sum / terms * loss_scale_}, leaves, {}, false, false, /*allow_unused=*/true);
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (!parts[i].defined()) continue;
      // There is no wire here, but the bounds must allow for one that the scenario makes narrow on purpose.
      const Tensor sent = std::exchange(parts[i], {}).to(scalar_type(precision_.policy(names[i]).reduce));
      const Tensor term = sent.to(scalar_type(precision_.accumulate));
      Tensor& total = grads[names[i]];
      total = total.defined() ? total + term : term;
    }
  }

  std::ranges::move(context.watcher().take_activations(), std::back_inserter(records));
  result.flips = context.routing().flips();
  const Tensor losses = at::stack(sums), tokens = at::tensor(counts, at::kLong);
  records.push_back({"tokens", tokens.sum()});
  records.push_back({"loss", losses.sum() / terms});
  records.push_back({"microbatch_tokens", tokens});
  records.push_back({"microbatch_loss", losses / tokens.to(device_)});
  for (const Record& gradient : context.watcher().take_gradients()) {
    records.push_back({gradient.key, gradient.tensor, 1 / loss_scale_});
  }
  for (auto& [name, grad] : grads) {
    grad = grad.to(scalar_type(precision_.master)).contiguous();
    if (loss_scale_ != 1) grad = grad / loss_scale_;
  }
  record("grad/", grads, records);
  return grads;
}

void PlainStep::clip(NamedTensors& grads, std::vector<Record>& records) const {
  // In fp64, since an fp32 norm of millions of elements is far from exact on a CPU.
  Tensor squares = at::zeros({}, at::device(device_).dtype(at::kDouble));
  for (const auto& [name, grad] : grads) squares += at::linalg_vector_norm(grad, 2, {}, false, at::kDouble).square();
  const Tensor norm = squares.sqrt().to(scalar_type(precision_.master));
  records.push_back({"grad_norm", norm});
  if (scenario_.train.max_norm > 0) {
    const Tensor coefficient = (scenario_.train.max_norm / (norm + 1e-6)).clamp_max(1);
    for (auto& [name, grad] : grads) grad = grad * coefficient;
  }
  record("clipped/", grads, records);
}

StepResult PlainStep::step(int number) {
  StepResult result;
  NamedTensors grads = backward(number, result);
  const auto overflowed = [](const auto& entry) { return !entry.second.isfinite().all().template item<bool>(); };
  result.skipped = precision_.loss_scale > 0 && std::ranges::any_of(grads, overflowed);
  if (result.skipped) {
    loss_scale_ /= 2;
  } else {
    clip(grads, result.records);
    for (const auto& [name, grad] : grads) {
      weights_[name] = optimizer_.update(model_.blueprint().parameter(name), weights_[name], grad);
    }
  }
  record("updated/", weights_, result.records);
  return result;
}

}  // namespace gradparity::reference
