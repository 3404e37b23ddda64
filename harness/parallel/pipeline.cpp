#include "harness/parallel/pipeline.h"

#include <algorithm>

namespace gradparity::parallel {
namespace {

Tensors tracked_among(Tensors tensors) {
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor.requires_grad(); });
  return tensors;
}

Tensors take(std::map<int, Tensors>& kept, int index) {
  const auto node = kept.extract(index);
  return node ? std::move(node.mapped()) : Tensors{};
}

}  // namespace

Pipeline::Pipeline(const Workspace& workspace, const reference::Blueprint& blueprint)
    : workspace_(workspace),
      stages_(workspace.collectives.size(kPp)),
      stage_(workspace.collectives.index(kPp)),
      layers_(layers_of(blueprint, stages_, stage_)) {}

// Under 1F1B a stage runs ahead by one forward pass for each later stage, and then alternates. Under GPipe it makes all
// its forward passes first.
void Pipeline::schedule(const Passes& passes) {
  const auto count = static_cast<int>(passes.rows.size());
  const bool gpipe = stages_ > 1 && workspace_.scenario.sharding.schedule == scenario::Sharding::Schedule::gpipe;
  const int ahead = gpipe ? count : std::min(count, stages_ - 1 - stage_);
  for (int index = 0; index < ahead; ++index) {
    with_previous(-1, index, passes);
    forward(index, passes);
    with_next(index, -1);
  }
  if (ahead < count) with_previous(-1, ahead, passes);
  for (int index = ahead; index < count; ++index) {
    forward(index, passes);
    with_next(index, index - ahead);
    backward(index - ahead, passes);
    with_previous(index - ahead, index + 1 < count ? index + 1 : -1, passes);
  }
  for (int index = count - ahead; index < count; ++index) {
    with_next(-1, index);
    backward(index, passes);
    with_previous(index, -1, passes);
  }
}

void Pipeline::forward(int index, const Passes& passes) {
  workspace_.collectives.phase = "forward";
  workspace_.collectives.microbatch = index;
  passes.forward(index);
}

void Pipeline::backward(int index, const Passes& passes) {
  workspace_.collectives.phase = "backward";
  workspace_.collectives.microbatch = index;
  Tensors seeds = take(seeds_, index);
  if (!is_last()) workspace_.seams.stage_gradients(index, seeds);
  passes.backward(index, tracked_among(take(outputs_, index)), seeds);
}

Tensor Pipeline::run(const reference::Chain& chain) {
  const int index = workspace_.collectives.microbatch;
  Tensors passed = stage_ == 0 ? chain.first() : inputs_.at(index);
  for (Index layer = layers_.begin; layer < layers_.end; ++layer) passed = chain.layer(layer, passed);
  if (is_last()) return chain.last(passed);
  outputs_[index] = std::move(passed);
  return at::zeros({}, at::device(workspace_.device));
}

void Pipeline::with_next(int sent, int received) {
  if (is_last()) return;
  workspace_.collectives.phase = sent >= 0 ? "forward" : "backward";
  workspace_.collectives.microbatch = sent >= 0 ? sent : received;
  if (sent == 0) send_forms(outputs_.at(0));
  Tensors seeds;
  for (const Tensor& output : received >= 0 ? tracked_among(outputs_.at(received)) : Tensors{})
    seeds.push_back(at::empty(output.sizes(), output.options()));
  swap(stage_ + 1, sent >= 0 ? outputs_.at(sent) : Tensors{}, seeds);
  if (received >= 0) seeds_[received] = std::move(seeds);
}

void Pipeline::with_previous(int sent, int received, const Passes& passes) {
  if (stage_ == 0) return;
  workspace_.collectives.phase = sent >= 0 ? "backward" : "forward";
  workspace_.collectives.microbatch = sent >= 0 ? sent : received;
  if (received == 0) receive_forms();
  Tensors grads, inputs;
  for (const Tensor& input : tracked_among(take(inputs_, sent)))
    grads.push_back(input.grad().defined() ? input.grad() : at::zeros_like(input));
  for (Form form : received >= 0 ? forms_ : std::vector<Form>{}) {
    form.shape[0] = passes.rows[received];
    inputs.push_back(at::empty(form.shape, at::device(workspace_.device).dtype(form.type)));
  }
  swap(stage_ - 1, grads, inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].requires_grad_(forms_[i].tracked);
  if (received >= 0) inputs_[received] = std::move(inputs);
}

void Pipeline::swap(int peer, const Tensors& outgoing, const Tensors& incoming) {
  for (std::size_t i = 0; i < std::max(outgoing.size(), incoming.size()); ++i) {
    workspace_.collectives.transfer(i < outgoing.size() ? outgoing[i] : Tensor(), peer,
                                    i < incoming.size() ? incoming[i] : Tensor(), peer, kPp);
  }
}

// First how many numbers follow, and then for each tensor its type, whether it is tracked, its dimensions and its
// shape.
void Pipeline::send_forms(const Tensors& outputs) {
  Shape numbers;
  for (const Tensor& output : outputs) {
    numbers.insert(numbers.end(),
                   {static_cast<Index>(output.scalar_type()), output.requires_grad() ? 1 : 0, output.dim()});
    numbers.insert(numbers.end(), output.sizes().begin(), output.sizes().end());
  }
  const auto options = workspace_.options(DType::i64);
  swap(stage_ + 1, {at::tensor(Shape{std::ssize(numbers)}, options), at::tensor(numbers, options)}, {});
}

void Pipeline::receive_forms() {
  const Tensor length = at::empty({1}, workspace_.options(DType::i64));
  swap(stage_ - 1, {}, {length});
  const Tensor all = at::empty({length.item<Index>()}, length.options());
  swap(stage_ - 1, {}, {all});
  const Shape numbers = reference::numbers_in(all);
  forms_.clear();
  for (auto next = numbers.begin(); next != numbers.end(); next += 3 + next[2])
    forms_.push_back({{next + 3, next + 3 + next[2]}, static_cast<at::ScalarType>(next[0]), next[1] != 0});
}

}  // namespace gradparity::parallel
