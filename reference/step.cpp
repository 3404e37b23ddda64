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
  Index loss_chunks = 1;

 protected:
  Tensor cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                       const Tensor& labels) override {
    const Tensors inputs = x.chunk(loss_chunks, 1), targets = labels.chunk(loss_chunks, 1);
    Tensor sum = Context::cross_entropy(head, weight, inputs[0], targets[0]);
    for (std::size_t i = 1; i < inputs.size(); ++i)
      sum = sum + Context::cross_entropy(head, weight, inputs[i], targets[i]);
    return sum;
  }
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

void PlainStep::record(const std::string& prefix, const NamedTensors& tensors, const Keep& keep) const {
  for (const Parameter& parameter : model_.blueprint().parameters()) {
    const auto found = tensors.find(parameter.name);
    if (found != tensors.end()) keep({prefix + parameter.name, found->second});
  }
}

// The gradient of the mean loss over all of the step's terms, unscaled and in the master dtype.
NamedTensors PlainStep::backward(int number, StepResult& result, const Keep& keep) {
  const at::AutoGradMode tracking(true);
  const Batch batch = model_.batch(number);
  for (const auto& [name, input] : batch) keep({"input/" + name, input});
  record("param/", weights_, keep);
  for (const auto& [name, buffer] : buffers_) keep({"buffer/" + name, buffer});

  PlainContext context(model_.blueprint(), scenario_, precision_, device_);
  context.watcher().enabled = activations_;
  context.buffers = buffers_;
  context.loss_chunks = loss_chunks_;
  context.routing().pinned = std::exchange(pinned_, {});
  NamedTensors grads;
  Tensors leaves;
  for (const Parameter& parameter : model_.blueprint().parameters()) {
    const Tensor copy = weights_.at(parameter.name).to(context.compute_type(parameter.name)).detach();
    context.parameters[parameter.name] = copy;
    if (!parameter.trainable) continue;
    leaves.push_back(copy.requires_grad_());
    // Each gradient is added up as it comes, and autograd is left a view of one zero, so that it holds no second set.
    copy.register_hook([this, &grads, &name = parameter.name](const Tensor& grad) {
      if (!grad.defined()) return grad;
      // There is no wire here, but the bounds must allow for one that the scenario makes narrow on purpose.
      const Tensor sent = grad.to(scalar_type(precision_.policy(name).reduce));
      const at::ScalarType sum = scalar_type(precision_.accumulate);
      Tensor& total = grads[name];
      total = total.defined() ? total.add_(sent.to(sum)) : sent.to(sum, false, /*copy=*/true);
      return grad.new_zeros({}).expand_as(grad);
    });
  }

  const Index terms = model_.terms(batch);
  Tensors sums;
  Shape counts;
  for (int index = 0; index < scenario_.train.accumulation * parts_; ++index) {
    const Range all = balanced(scenario_.data.batch, scenario_.train.accumulation, index / parts_);
    const Range own = balanced(all.size(), parts_, index % parts_);
    const Range rows{all.begin + own.begin, all.begin + own.end};
    const Batch part = select_rows(batch, rows, device_);
    context.begin({.step = number, .index = index, .first_row = rows.begin});
    const Tensor sum = model_.forward(context, part) * scenario_.train.loss_weight;
    sums.push_back(sum.detach());
    counts.push_back(model_.terms(part));
    torch::autograd::grad({sum * (1 / static_cast<double>(terms) * loss_scale_)}, leaves, {}, false, false,
                          /*allow_unused=*/true);
  }

  std::ranges::for_each(context.watcher().take_activations(), keep);
  result.flips = context.routing().flips();
  const Tensor losses = at::stack(sums), tokens = at::tensor(counts, at::kLong);
  keep({"tokens", tokens.sum()});
  keep({"loss", losses.sum() / terms});
  keep({"microbatch_tokens", tokens});
  keep({"microbatch_loss", losses / tokens.to(device_)});
  for (const Record& gradient : context.watcher().take_gradients()) {
    keep({gradient.key, gradient.tensor, 1 / loss_scale_});
  }
  for (auto& [name, grad] : grads) {
    grad = grad.to(scalar_type(precision_.master)).contiguous();
    if (loss_scale_ != 1) grad = grad / loss_scale_;
  }
  record("grad/", grads, keep);
  return grads;
}

void PlainStep::clip(NamedTensors& grads, const Keep& keep) const {
  // In fp64, since an fp32 norm of millions of elements is far from exact on a CPU.
  Tensor squares = at::zeros({}, at::device(device_).dtype(at::kDouble));
  for (const auto& [name, grad] : grads) squares += at::linalg_vector_norm(grad, 2, {}, false, at::kDouble).square();
  const Tensor norm = squares.sqrt().to(scalar_type(precision_.master));
  keep({"grad_norm", norm});
  if (scenario_.train.max_norm > 0) {
    const Tensor coefficient = (scenario_.train.max_norm / (norm + 1e-6)).clamp_max(1);
    for (auto& [name, grad] : grads) grad = grad * coefficient;
  }
  record("clipped/", grads, keep);
}

StepResult PlainStep::step(int number, const Keep& keep) {
  StepResult result;
  NamedTensors grads = backward(number, result, keep);
  const auto overflowed = [](const auto& entry) { return !entry.second.isfinite().all().template item<bool>(); };
  result.skipped = precision_.loss_scale > 0 && std::ranges::any_of(grads, overflowed);
  if (result.skipped) {
    loss_scale_ /= 2;
  } else {
    clip(grads, keep);
    for (auto& [name, grad] : grads) {
      weights_[name] = optimizer_.update(model_.blueprint().parameter(name), weights_[name], std::exchange(grad, {}));
    }
  }
  record("updated/", weights_, keep);
  return result;
}

}  // namespace gradparity::reference
