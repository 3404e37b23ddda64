#include "reference/random.h"

#include <cmath>

namespace gradparity::reference {
namespace {

template <class T, class F>
Tensor tabulate(const Shape& shape, F value_at) {
  Tensor tensor = at::empty(shape, c10::CppTypeToScalarType<T>::value);
  T* data = tensor.data_ptr<T>();
  for (Index i = 0, count = tensor.numel(); i < count; ++i) data[i] = static_cast<T>(value_at(i));
  return tensor;
}

}  // namespace

Random Random::fork(std::string_view name) const {
  Random stream = *this;
  for (const char letter : name) stream = stream.fork(Index{static_cast<unsigned char>(letter)});
  return stream;
}

Tensor Random::values(const Shape& shape, double mean, double deviation) const {
  const double width = deviation * std::sqrt(12.0);
  return tabulate<float>(shape, [&](Index i) { return mean + width * (uniform(i) - 0.5); });
}

Tensor Random::integers(const Shape& shape, Index limit) const {
  return tabulate<Index>(shape, [&](Index i) { return below(i, limit); });
}

Tensor Random::mask(const Shape& whole, const Box& box, double p) const {
  const Shape strides = strides_of(whole);
  Tensor positions = at::zeros({}, at::kLong);
  for (std::size_t d = 0; d < whole.size(); ++d) {
    positions = positions.unsqueeze(-1) + (at::arange(box.extent[d], at::kLong) + box.offset[d]) * strides[d];
  }
  positions = positions.contiguous();
  const Index* position = positions.data_ptr<Index>();
  return tabulate<bool>(box.extent, [&](Index i) { return uniform(position[i]) >= p; });
}

}  // namespace gradparity::reference
