#include "harness/parallel/collectives.h"

#include <numeric>

namespace gradparity::parallel {
namespace {

comm::Buffer buffer_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective needs a contiguous tensor");
  return {tensor.data_ptr(), static_cast<std::size_t>(tensor.numel()), reference::dtype_of(tensor)};
}

}  // namespace

AxisNames without(AxisNames axes, const AxisNames& removed) {
  for (const std::string& axis : removed) std::erase(axes, axis);
  return axes;
}

int Collectives::index(const AxisNames& axes) const {
  int position = 0;
  for (const std::string& axis : mesh().wide(axes)) position = position * size({axis}) + mesh().index_of(rank(), axis);
  return position;
}

// The engine never leaves LibTorch's default stream, which is CUDA's null stream.
comm::Call Collectives::call(const AxisNames& axes, const std::vector<std::string>& keys) const {
  return {.axes = mesh().wide(axes), .phase = phase, .microbatch = microbatch, .keys = keys, .stream = nullptr};
}

Tensor Collectives::staged(const Tensor& tensor) const {
  return communicator_->takes_device_memory() ? tensor : tensor.cpu();
}

void Collectives::all_reduce(const Tensor& values, const AxisNames& axes, Reduce how,
                             const std::vector<std::string>& keys) {
  if (size(axes) == 1) return;
  const Tensor wire = staged(values);
  communicator_->all_reduce(buffer_of(wire), how, call(axes, keys));
  if (!wire.is_same(values)) values.copy_(wire);
}

Tensor Collectives::all_gather(const Tensor& part, const AxisNames& axes, const std::vector<std::string>& keys) {
  if (size(axes) == 1) return part.unsqueeze(0);
  const Tensor wire = staged(part.contiguous());
  Shape shape = part.sizes().vec();
  shape.insert(shape.begin(), size(axes));
  const Tensor parts = at::empty(shape, wire.options());
  communicator_->all_gather(buffer_of(wire), buffer_of(parts), call(axes, keys));
  return parts.to(part.device());
}

Tensor Collectives::reduce_scatter(const Tensor& parts, const AxisNames& axes, const std::vector<std::string>& keys) {
  if (size(axes) == 1) return parts[0];
  const Tensor wire = staged(parts.contiguous());
  const Tensor part = at::empty(parts.sizes().slice(1), wire.options());
  communicator_->reduce_scatter(buffer_of(wire), buffer_of(part), Reduce::sum, call(axes, keys));
  return part.to(parts.device());
}

Tensor Collectives::all_to_all(const Tensor& rows, const Shape& sent, const Shape& received, const AxisNames& axes) {
  const Index width = elements(rows.sizes().slice(1).vec());
  const auto in_elements = [&](const Shape& counts) {
    std::vector<std::size_t> all;
    for (Index count : counts) all.push_back(count * width);
    return all;
  };
  const Tensor wire = staged(rows.contiguous());
  Shape shape = rows.sizes().vec();
  shape[0] = std::accumulate(received.begin(), received.end(), Index{0});
  const Tensor arrived = at::empty(shape, wire.options());
  communicator_->all_to_all(buffer_of(wire), in_elements(sent), buffer_of(arrived), in_elements(received),
                            call(axes, {}));
  return arrived.to(rows.device());
}

void Collectives::transfer(const Tensor& outgoing, int to, const Tensor& incoming, int from, const AxisNames& axes,
                           const std::vector<std::string>& keys) {
  const Tensor sent = outgoing.defined() ? staged(outgoing.detach().contiguous()) : outgoing;
  const Tensor wire = incoming.defined() ? staged(incoming) : incoming;
  if (sent.defined() && wire.defined()) {
    communicator_->send_receive(buffer_of(sent), to, buffer_of(wire), from, call(axes, keys));
  } else if (sent.defined()) {
    communicator_->send(buffer_of(sent), to, call(axes, keys));
  } else if (wire.defined()) {
    communicator_->receive(buffer_of(wire), from, call(axes, keys));
  }
  if (!wire.is_same(incoming)) incoming.copy_(wire);
}

}  // namespace gradparity::parallel
