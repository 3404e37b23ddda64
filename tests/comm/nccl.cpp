// What only the nccl back end does, against the double.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <thread>

#include "tests/comm/harness.h"
#include "tests/comm/vendor_double.h"

namespace gradparity::comm::test {
namespace {

using Catch::Matchers::ContainsSubstring;

// These cases come last, so the first also answers for the contract suite.
struct Double {
  Double() {
    CHECK_THAT(vendor().misuse, Catch::Matchers::IsEmpty());
    vendor() = {};
  }
  ~Double() {
    CHECK_THAT(vendor().misuse, Catch::Matchers::IsEmpty());
    CHECK(vendor().alive == 0);
    vendor() = {};
  }
};

TEST_CASE_METHOD(Double, "each process takes its node's GPU, and each group connects once", "[.nccl]") {
  const auto world = open_world();
  CHECK(vendor().device == world->local_process());
  for (int run = 0; run < 2; ++run) {
    check_passes(world->run(mesh_of(2, 3), [](Communicator& comm) {
      expect(comm.takes_device_memory());
      for (const char* axis : {"a", "b", "a"}) count_heads(comm, {axis});
    }));
  }
  CHECK(vendor().connected == 2);
}

TEST_CASE_METHOD(Double, "work is ordered after what is on the caller's stream", "[.nccl]") {
  check_passes(open_world()->run(mesh_of(2), [](Communicator& comm) {
    Stream stream;
    std::array<float, 2> computed{}, copied{}, swapped{};
    const auto buffer = [](std::array<float, 2>& values) { return Buffer{values.data(), 2, DType::fp32}; };
    stream.emplace_back([&] { return computed.fill(1.0F + comm.rank()), true; });
    comm.all_gather(buffer(computed), buffer(copied), {.axes = {"b"}, .stream = &stream});
    const std::array<std::size_t, 2> ones{1, 1};
    comm.all_to_all(buffer(copied), ones, buffer(swapped), ones, {.axes = {"a"}, .stream = &stream});
    expect(swapped == std::array{1.0F, 2.0F});
    stream.emplace_back([&] { return swapped[0] = 10, true; });
    comm.all_reduce(buffer(swapped), Reduce::sum, {.axes = {"a"}, .stream = &stream});
    expect(swapped == std::array{20.0F, 4.0F} && stream.empty());
  }));
}

TEST_CASE_METHOD(Double, "an error on one rank ends the run for all, and the next run connects afresh", "[.nccl]") {
  const auto [failing, text] = GENERATE(table<std::string, std::string>({
      {"cudaSetDevice", "cudaSetDevice: invalid device ordinal"},
      {"ncclGetUniqueId", "ncclGetUniqueId: unhandled system error"},
      {"ncclCommInitRankConfig", "ncclCommInitRankConfig: unhandled system error"},
      {"ncclAllReduce", "ncclAllReduce: internal error"},
      {"ncclSend", "ncclSend: invalid usage"},
      {"async", "NCCL: remote process exited or there was a network error; from the double"},
      {"stream", "cudaStreamQuery: an illegal memory access"},
  }));
  const auto world = open_world();
  const auto body = [](Communicator& comm) {
    count_heads(comm, {"a"});
    Values input(DType::u8, 3), output(DType::u8, 3);
    const std::array<std::size_t, 3> ones{1, 1, 1};
    comm.all_to_all(input.all(), ones, output.all(), ones, {{"a"}});
  };
  if (world->process() == 0) vendor().failing = failing;
  const auto failure = world->run(mesh_of(3), body);
  vendor().failing = "";
  CHECK_THAT(message_of(failure), ContainsSubstring("rank 0 failed: " + text));
  CHECK(failure.value().culprits == std::vector{0});
  CHECK(vendor().alive == 0);
  check_passes(world->run(mesh_of(3), body));
}

TEST_CASE_METHOD(Double, "a transfer connects its two ranks alone, once, and follows the caller's stream", "[.nccl]") {
  const auto world = open_world();
  check_passes(world->run(mesh_of(4), [](Communicator& comm) {
    Stream stream;
    const Call call{.axes = {"a"}, .stream = &stream};
    float value = 0;
    for (const int from : {1, 3}) {
      if (comm.rank() == from) stream.emplace_back([&] { return value += 1, true; });
      if (comm.rank() == from) comm.send({&value, 1}, 4 - from, call);
      if (comm.rank() == 4 - from) comm.receive({&value, 1}, from, call);
    }
    expect(value == (comm.rank() % 2 == 1 ? 2 : 0));
  }));
  CHECK(vendor().connected == (world->process() == 1 || world->process() == 3 ? 1 : 0));
}

TEST_CASE_METHOD(Double, "an error in one half of a send_receive strands no peer of the other half", "[.nccl]") {
  const std::string failing = GENERATE("cudaSetDevice", "ncclCommInitRankConfig", "ncclSend", "async");
  const int victim = GENERATE(0, 2);
  const bool swallowed = GENERATE(false, true);
  const auto world = open_world();
  const auto ring = [&](Communicator& comm) {
    Values out(DType::fp32, 4), in(DType::fp32, 4);
    // The victim posts last, so that both its halves are ruled on before one fails.
    if (comm.rank() == victim) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    try {
      comm.send_receive(out.all(), (comm.rank() + 1) % 3, in.all(), (comm.rank() + 2) % 3, {{"a"}});
    } catch (const std::runtime_error&) {
      if (!swallowed) throw;
    }
    comm.barrier({{"a"}});
  };
  if (world->process() == victim) vendor().failing = failing;
  const auto failure = world->run(mesh_of(3), ring);
  vendor().failing = "";
  CAPTURE(failing, victim, swallowed, message_of(failure));
  CHECK(failure.value().kind == Failure::Kind::error);
  CHECK(failure.value().culprits == std::vector{victim});
  CHECK(vendor().alive == 0);
  check_passes(world->run(mesh_of(3), ring));
}

TEST_CASE_METHOD(Double, "a kernel that never ends is aborted at the time-out", "[.nccl]") {
  const auto world = open_world(1);
  const auto failure = world->run(mesh_of(2, 2), [](Communicator& comm) {
    count_heads(comm, {"b"});
    vendor().failing = "stall";
    count_heads(comm, {"a"});
  });
  CHECK_THAT(message_of(failure), ContainsSubstring("NCCL did not finish all_reduce(sum) of 4 fp32 over a in 1 s"));
  CHECK(failure.value().kind != Failure::Kind::mismatch);
  CHECK(vendor().alive == 0);
}

TEST_CASE_METHOD(Double, "without a GPU for each rank, every process says what is missing", "[.nccl]") {
  vendor().devices = 2;
  CHECK_THROWS_WITH(open_world(), ContainsSubstring("6 ranks share a node with 2 visible GPUs"));
  vendor().devices = launcher_rank() == 4 ? 0 : 8;
  CHECK_THROWS_WITH(open_world(), ContainsSubstring("on rank 4: no GPU can be used: no CUDA-capable device"));
  vendor().driver = 0;
  CHECK_THROWS_WITH(open_world(), ContainsSubstring("cannot run: no NVIDIA driver"));
}

TEST_CASE_METHOD(Double, "releases whose non-blocking communicators are faulty are refused by name", "[.nccl]") {
  for (const auto& [release, name] : {std::pair(22300, "NCCL 2.23.0"), std::pair(22403, "NCCL 2.24.3"),
                                      std::pair(22501, "NCCL 2.25.1"), std::pair(22605, "NCCL 2.26.5")}) {
    vendor().release = release;
    CHECK_THROWS_WITH(open_world(), ContainsSubstring(name) && ContainsSubstring("Use NCCL 2.27 or later"));
  }
  vendor().release = launcher_rank() == 4 ? 22501 : 22809;
  CHECK_THROWS_WITH(open_world(), ContainsSubstring("on rank 4: NCCL 2.25.1 is loaded"));
  CHECK(vendor().connected == 0);
  for (const int release : {21403, 22203, 22700}) {
    vendor().release = release;
    CHECK_NOTHROW(open_world());
  }
}

}  // namespace
}  // namespace gradparity::comm::test
