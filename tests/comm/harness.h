// What the suites share. One program tests every back end: GRADPARITY_TEST_BACKEND chooses, and CTest runs each.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <fmt/format.h>
#include <source_location>
#include <stdexcept>

#include "harness/comm/world.h"

namespace gradparity::comm::test {

inline Backend backend() {
  const char* name = std::getenv("GRADPARITY_TEST_BACKEND");
  if (name == nullptr) return Backend::threads;
  return std::string_view(name) == "nccl" ? Backend::nccl : Backend::mpi;
}

// Whether the back end promises to add in rank order. "mpi" uses MPI's own collectives, and "ordered_mpi" ours.
inline bool ordered_sums() {
  const char* name = std::getenv("GRADPARITY_TEST_BACKEND");
  return name == nullptr || std::string_view(name) == "ordered_mpi";
}

inline std::unique_ptr<World> open_world(double timeout = 60, std::size_t chunk_bytes = WorldOptions().chunk_bytes) {
  return World::open({.backend = backend(),
                      .timeout = std::chrono::duration<double>(timeout),
                      .chunk_bytes = chunk_bytes,
                      .ordered_sums = ordered_sums()});
}

inline Mesh mesh_of(int a, int b = 1, int c = 1) {
  return {{{"a", Role::data, a}, {"b", Role::data, b}, {"c", Role::tensor, c}}};
}

// Catch2's assertions are for one thread. This one fails the run, whose outcome every process then sees.
inline void expect(bool condition, std::source_location where = std::source_location::current()) {
  if (!condition) throw std::logic_error(fmt::format("expectation at {}:{}", where.file_name(), where.line()));
}

inline std::string message_of(const std::optional<Failure>& failure) { return failure ? failure->message : ""; }

inline void check_passes(const std::optional<Failure>& failure) {
  INFO(message_of(failure));
  CHECK_FALSE(failure.has_value());
}

// Elements of any dtype, read and written as doubles.
class Values {
 public:
  Values(DType dtype, std::size_t count) : dtype_(dtype), bytes_(count * size_of(dtype), std::byte{0x55}) {}
  template <class Fill>
  Values(DType dtype, std::size_t count, Fill fill) : Values(dtype, count) {
    for (std::size_t i = 0; i < count; ++i) store(&bytes_[i * size_of(dtype)], dtype, fill(i));
  }

  double operator[](std::size_t i) const { return load(&bytes_.at(i * size_of(dtype_)), dtype_); }
  Buffer all() { return {bytes_.data(), bytes_.size() / size_of(dtype_), dtype_}; }
  Buffer part(std::size_t first, std::size_t count) { return {bytes_.data() + first * size_of(dtype_), count, dtype_}; }
  bool operator==(const Values&) const = default;

 private:
  DType dtype_;
  std::vector<std::byte> bytes_;
};

// All-reduces ones, and checks that each of the group was counted.
inline void count_heads(Communicator& comm, const AxisNames& axes, std::size_t count = 4) {
  Values ones(DType::fp32, count, [](std::size_t) { return 1; });
  comm.all_reduce(ones.all(), Reduce::sum, {axes});
  expect(ones[0] == comm.mesh().size(axes));
}

// Runs a body that must fail, and checks that the world can then run again.
inline Failure failure_of(const Mesh& mesh, const std::function<void(Communicator&)>& body, double timeout = 60) {
  const auto world = open_world(timeout);
  const std::optional<Failure> failure = world->run(mesh, body);
  check_passes(world->run(mesh, [](Communicator& comm) { count_heads(comm, {"a", "b", "c"}); }));
  REQUIRE(failure);
  return *failure;
}

}  // namespace gradparity::comm::test
