#include "harness/parallel/autograd.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

namespace gradparity::parallel {
namespace {

using torch::autograd::AutogradContext;

struct Backward : torch::CustomClassHolder {
  explicit Backward(Body body) : run(std::move(body)) {}
  Body run;
};

// One autograd function serves all collectives, since each takes seconds to compile.
struct Custom : torch::autograd::Function<Custom> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs, const Body* forward, const Body* backward) {
    context->set_materialize_grads(false);
    context->saved_data["backward"] = c10::IValue::make_capsule(c10::make_intrusive<Backward>(*backward));
    return (*forward)(inputs.vec());
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const auto held = context->saved_data.at("backward").toCapsule();
    Tensors results = static_cast<Backward&>(*held).run(grads);
    context->saved_data.clear();
    results.resize(results.size() + 2);  // the two bodies have no gradient
    return results;
  }
};

}  // namespace

Tensors differentiable(const Tensors& inputs, const Body& forward, const Body& backward) {
  return Custom::apply(at::TensorList(inputs), &forward, &backward);
}

Tensor differentiable(const Tensor& input, const Map& forward, const Map& backward) {
  return differentiable(
      Tensors{input}, [&](const Tensors& inputs) { return Tensors{forward(inputs[0])}; },
      [backward](const Tensors& grads) { return Tensors{grads[0].defined() ? backward(grads[0]) : Tensor()}; })[0];
}

Tensors recomputed(const Tensors& inputs, const Body& body, bool trains) {
  Tensors kept;
  for (const Tensor& input : inputs) kept.push_back(input.detach().requires_grad_(input.requires_grad()));
  const auto backward = [kept, body](const Tensors& grads) {
    const at::AutoGradMode tracking(true);
    const Tensors outputs = body(kept);
    Tensors roots, seeds, results;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!grads[i].defined() || !outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(grads[i]);
    }
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
    for (const Tensor& input : kept) results.push_back(input.grad());
    results.emplace_back();
    return results;
  };
  Tensors anchored = inputs;
  anchored.push_back(at::empty({0}, at::device(inputs.at(0).device())).requires_grad_(trains));
  return differentiable(anchored, [&](const Tensors&) { return body(inputs); }, backward);
}

}  // namespace gradparity::parallel
