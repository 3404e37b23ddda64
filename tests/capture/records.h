// Records built in memory, for tests.
#pragma once

#include <random>

#include "harness/capture/record.h"

namespace gradparity::tests {

// The values start at an odd address, since a file's need not be aligned.
inline capture::Stored stored(const Shape& shape, const std::vector<double>& values, DType dtype = DType::fp32) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(values.size() * size_of(dtype) + 1);
  for (std::size_t i = 0; i < values.size(); ++i) store(bytes->data() + 1 + i * size_of(dtype), dtype, values[i]);
  return {dtype, shape, bytes->data() + 1, bytes};
}

inline std::vector<double> normal(Index count, unsigned seed, DType dtype = DType::fp32) {
  std::mt19937 random(seed);
  std::normal_distribution<double> draw;
  std::vector<double> values(count);
  for (double& value : values) value = round_to(dtype, draw(random));
  return values;
}

// A range of a whole tensor's flattened values.
inline capture::Entry flat_shard(const std::string& key, const Shape& shape, const std::vector<double>& whole,
                                 Range range) {
  const std::vector<double> part(whole.begin() + range.begin, whole.begin() + range.end);
  return {.key = key, .stored = stored({range.size()}, part), .shape = shape, .box = Box::whole(shape), .flat = range};
}

inline std::vector<capture::Record> records_on(const Mesh& mesh) {
  std::vector<capture::Record> records;
  records.reserve(mesh.size());
  for (int rank = 0; rank < mesh.size(); ++rank)
    records.push_back({.rank = rank, .mesh = mesh, .place = mesh.place_of(rank)});
  return records;
}

}  // namespace gradparity::tests
