#include "harness/parallel/collectives.h"

namespace gradparity::parallel {
namespace {

comm::Buffer buffer_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective needs a contiguous tensor");
  return {tensor.data_ptr(), static_cast<std::size_t>(tensor.numel()), reference::dtype_of(tensor)};
}

}  // namespace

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
  return communicator_.takes_device_memory() ? tensor : tensor.cpu();
}

void Collectives::all_reduce(const Tensor& values, const AxisNames& axes, Reduce how,
                             const std::vector<std::string>& keys) {
  if (size(axes) == 1) return;
  const Tensor wire = staged(values);
  communicator_.all_reduce(buffer_of(wire), how, call(axes, keys));
  if (!wire.is_same(values)) values.copy_(wire);
}

Tensor Collectives::all_gather(const Tensor& part, const AxisNames& axes, const std::vector<std::string>& keys) {
  if (size(axes) == 1) return part.unsqueeze(0);
  const Tensor wire = staged(part.contiguous());
  Shape shape = part.sizes().vec();
  shape.insert(shape.begin(), size(axes));
  const Tensor parts = at::empty(shape, wire.options());
  communicator_.all_gather(buffer_of(wire), buffer_of(parts), call(axes, keys));
  return parts.to(part.device());
}

Tensor Collectives::reduce_scatter(const Tensor& parts, const AxisNames& axes, const std::vector<std::string>& keys) {
  if (size(axes) == 1) return parts[0];
  const Tensor wire = staged(parts.contiguous());
  const Tensor part = at::empty(parts.sizes().slice(1), wire.options());
  communicator_.reduce_scatter(buffer_of(wire), buffer_of(part), Reduce::sum, call(axes, keys));
  return part.to(parts.device());
}

}  // namespace gradparity::parallel
