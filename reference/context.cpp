#include "reference/context.h"

#include <algorithm>
#include <span>

#include "reference/model.h"
#include "reference/random.h"

namespace gradparity::reference {

Context::Context(const Blueprint& blueprint, const scenario::Scenario& scenario, scenario::Precision precision,
                 at::Device device)
    : scenario_(scenario), blueprint_(blueprint), precision_(std::move(precision)), device_(device) {}

at::ScalarType Context::compute_type(const std::string& name) const {
  return scalar_type(precision_.policy(name).compute);
}

at::ScalarType Context::product_type(const std::string& module) const {
  const at::ScalarType compute = compute_type(module);
  return precision_.autocast && compute != at::kDouble ? scalar_type(*precision_.autocast) : compute;
}

Tensors Context::module(const std::string& name, const Tensors& inputs, const Body& body) {
  const bool watched = watcher_.enabled && blueprint_.watched.contains(name);
  Tensors entering = inputs;
  if (watched) entering.at(0) = watcher_.enter(name, microbatch_.index, inputs.at(0));
  // Autograd then adds up what the module gives an input before it adds that to the rest, as it does behind FSDP's node
  // or a recomputation. So the order of those sums, and their rounding, is the same in every layout.
  for (Tensor& input : entering) input = input.requires_grad() ? input.alias() : input;
  Tensors outputs = run_module(name, entering, body);
  const bool block = precision_.output && std::ranges::find(blueprint_.blocks, name) != blueprint_.blocks.end();
  if (const auto type = precision_.policy(name, block).output) {
    // A scalar is a loss, which stays wide, as a tally does.
    for (Tensor& output : std::span(outputs).first(blueprint_.experts > 0 ? 1 : outputs.size())) {
      if (output.dim() > 0) output = output.to(scalar_type(*type));
    }
  }
  if (watched) watcher_.leave(name, microbatch_.index, outputs.at(0));
  return outputs;
}

Tensor Context::module(const std::string& name, const Tensor& input, const std::function<Tensor(const Tensor&)>& body) {
  return module(name, Tensors{input}, [body](const Tensors& inputs) { return Tensors{body(inputs[0])}; })[0];
}

Tensors Context::run_module(const std::string& /*name*/, const Tensors& inputs, const Body& body) {
  return body(inputs);
}

Tensor Context::matmul(const std::string& module, const Tensor& x, const Tensor& weight) const {
  const at::ScalarType type = product_type(module);
  if (at::elementSize(type) == 2 && x.is_cpu()) return narrow_linear(x.to(type), weight.to(type));
  return at::linear(x.to(type), weight.to(type));
}

Tensor Context::linear(const std::string& name, const Tensor& x) {
  const Linear* linear = &blueprint_.linears().at(name);
  return module(name, x, [this, linear](const Tensor& input) {
    return add_bias(*linear, combine(*linear, product(*linear, input)));
  });
}

Tensor Context::product(const Linear& linear, const Tensor& x) {
  const std::string& name = linear.name;
  const Tensor stored = param(name + ".weight"), weight = linear.transposed ? stored.t() : stored;
  Tensor y;
  if (linear.float8) {
    // Ranks must ask for each amax in one order, which a function's arguments would not promise.
    const Tensor input = to_float8(linear, Operand::input, x);
    y = matmul(name, input, to_float8(linear, Operand::weight, weight));
    if (y.requires_grad())
      y.register_hook([this, &linear](const Tensor& grad) { return to_float8(linear, Operand::gradient, grad); });
    y = at::alias(y);  // so that hooks on the output see its gradient before this rounding
  } else {
    y = matmul(name, x, weight);
  }
  if (linear.lora_scale == 0) return y;
  const Tensor low = matmul(name, x, param(name + ".lora_a.weight"));
  return y + matmul(name, low, param(name + ".lora_b.weight")) * linear.lora_scale;
}

Tensor Context::combine(const Linear& /*linear*/, const Tensor& product) { return product; }

Tensor Context::add_bias(const Linear& linear, const Tensor& y) {
  return linear.bias ? y + param(linear.name + ".bias").to(y.scalar_type()) : y;
}

// Scales the largest magnitude to the format's, rounds, and scales back. Gradients pass straight through.
Tensor Context::to_float8(const Linear& linear, Operand operand, const Tensor& x) {
  const bool gradient = operand == Operand::gradient;
  const double largest = gradient ? 57344 : 448;
  const Tensor values = widen(x.detach());
  const Tensor local = values.numel() == 0 ? at::zeros({}, values.options()) : values.abs().max();
  const Tensor unit = amax(linear, operand, local).clamp_min(1e-30) / largest;
  const Tensor narrow = (values / unit).clamp(-largest, largest).to(gradient ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn);
  const Tensor rounded = (narrow.to(values.scalar_type()) * unit).to(x.scalar_type());
  return x.requires_grad() ? rounded + (x - x.detach()) : rounded;
}

Tensor Context::finish_norm(const std::string& name, const Tensor& y) const {
  return precision_.autocast ? y : y.to(compute_type(name));
}

namespace {

// Norms compute in fp32, or in fp64 where the module does.
Tensor widen_for(at::ScalarType compute, const Tensor& x) { return x.to(at::promote_types(compute, at::kFloat)); }

}  // namespace

Tensor Context::rms_norm(const std::string& name, const Tensor& x, double eps) {
  return module(name, x, [this, name, eps](const Tensor& input) {
    const Tensor wide = widen_for(compute_type(name), input);
    return finish_norm(name, wide * at::rsqrt((wide * wide).mean(-1, true) + eps) * param(name + ".weight"));
  });
}

Tensor Context::layer_norm(const std::string& name, const Tensor& x, double eps) {
  return module(name, x, [this, name, eps](const Tensor& input) {
    const at::ScalarType compute = compute_type(name);
    const auto affine = [&](const std::string& key) {
      return blueprint_.find(key) == nullptr ? Tensor() : widen_for(compute, param(key));
    };
    const Tensor weight = affine(name + ".weight"), bias = affine(name + ".bias");
    return finish_norm(name, at::layer_norm(widen_for(compute, input), {input.size(-1)}, weight, bias, eps));
  });
}

Tensor Context::embedding(const std::string& name, const Tensor& ids) {
  return module(name, ids, [this, name](const Tensor& input) { return look_up(name, input); });
}

Tensor Context::look_up(const std::string& name, const Tensor& ids) {
  return at::embedding(param(name + ".weight"), ids);
}

Tensor Context::lm_loss(const std::string& head, const std::string& weight, const Tensor& x, const Tensor& labels) {
  return module(head, x, [this, head, weight, labels](const Tensor& input) {
    return cross_entropy(head, weight, input, labels);
  });
}

Tensor Context::cross_entropy(const std::string& head, const std::string& weight, const Tensor& x,
                              const Tensor& labels) {
  const Tensor logits = widen(matmul(head, x, param(weight)));
  return at::cross_entropy_loss(logits.flatten(0, -2), labels.flatten(), {}, at::Reduction::Sum, kIgnoredLabel,
                                scenario_.train.label_smoothing);
}

Tensor Context::pipeline(const Chain& chain) {
  Tensors passed = chain.first();
  for (Index layer = 0; layer < std::ssize(blueprint_.blocks); ++layer) passed = chain.layer(layer, passed);
  return chain.last(passed);
}

Tensor Context::choose(const std::string& router, const Tensor& logits, Index top_k) {
  return routing_.choose(router, logits, top_k, {scenario_.data.batch, scenario_.data.sequence}, microbatch_.first_row,
                         places(logits.size(1)));
}

// An expert without tokens runs too, so that it has a gradient of zeros under every layout.
Tensor Context::run_experts(const std::string& /*mixture*/, const Tensor& tokens, const Tensor& counts,
                            const Expert& expert) {
  Tensors outputs = tokens.split_with_sizes(numbers_in(counts));
  for (Index number = 0; number < std::ssize(outputs); ++number) outputs[number] = expert(number, outputs[number]);
  return at::cat(outputs);
}

Window Context::window(const Tensor& x, const Cut& cut) {
  Window window{x.sizes().vec(), Shape(x.dim(), 0)};
  window.whole[0] = scenario_.data.batch;
  window.whole[cut.dim] = cut.total;
  window.offset[0] = microbatch_.first_row;
  return window;
}

Tensor Context::dropout(const std::string& site, const Tensor& x, double p, const Cut& cut) {
  if (p == 0) return x;
  const Window place = window(x, cut);
  const Random random = Random(scenario_.seed).fork("dropout").fork(microbatch_.step).fork(site);
  return x * random.mask(place.whole, {place.offset, x.sizes().vec()}, p).to(x.device()) / (1 - p);
}

}  // namespace gradparity::reference
