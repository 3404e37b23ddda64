// How every back end must fail: promptly, everywhere alike, naming the right rank, and fit to run again.
#include <catch2/generators/catch_generators.hpp>
#include <random>
#include <thread>

#include "harness/comm/referee.h"
#include "tests/comm/harness.h"

namespace gradparity::comm::test {
namespace {

using Kind = Failure::Kind;
using Ranks = std::vector<int>;

void pause(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

TEST_CASE("a call that differs in any way is a mismatch, and no data moves", "[contract]") {
  const std::string way = GENERATE("kind", "size", "dtype", "reduction", "group", "none");
  CAPTURE(way);
  std::atomic<bool> touched = false;
  const Failure failure = failure_of(mesh_of(2, 2), [&](Communicator& comm) {
    comm.barrier({{"b"}});
    const auto odd = [&](const char* how) { return comm.rank() == 2 && way == how; };
    Values values(odd("dtype") ? DType::bf16 : DType::fp32, odd("size") ? 5 : 4, [](std::size_t) { return 1; });
    try {
      if (odd("none")) return;
      if (odd("kind")) comm.barrier({{"a", "b"}});
      comm.all_reduce(values.all(), odd("reduction") ? Reduce::avg : Reduce::sum,
                      {odd("group") ? AxisNames{"a"} : AxisNames{"a", "b"}});
    } catch (...) {
      if (values[0] != 1 || comm.take_trace().size() != 2) touched = true;
      throw;
    }
  });
  CHECK(failure.kind == Kind::mismatch);
  CHECK(failure.culprits == Ranks{2});
  CHECK(failure.message.starts_with("at collective 2, rank 2 "));
  CHECK(failure.message.ends_with("while ranks 0-1, 3 called all_reduce(sum) of 4 fp32 over a,b"));
  CHECK_FALSE(touched);
  REQUIRE(failure.ranks.size() == 4);
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(describe(failure.ranks[rank].last.value()) == "barrier over b");
    CHECK(failure.ranks[rank].finished == (rank == 2 && way == "none"));
    CHECK(failure.ranks[rank].pending.has_value() != failure.ranks[rank].finished);
  }
}

TEST_CASE("with two sides of one size, the rest of the mesh decides, or both are named", "[contract]") {
  const auto body = [](Communicator& comm) { count_heads(comm, {"b"}, comm.rank() == 0 ? 5 : 4); };
  CHECK(failure_of(mesh_of(2, 2), body).culprits == Ranks{0});
  CHECK(failure_of(mesh_of(1, 2), body).culprits == Ranks{0, 1});
  CHECK(failure_of(mesh_of(2), [](Communicator& comm) {
          if (comm.rank() == 0) comm.barrier({{"a"}});
        }).culprits == Ranks{1});
}

TEST_CASE("a ring of waits across groups is a mismatch", "[contract]") {
  const Failure failure = failure_of(
      mesh_of(2, 2), [](Communicator& comm) { comm.barrier({{comm.rank() == 0 || comm.rank() == 3 ? "a" : "b"}}); });
  CHECK(failure.kind == Kind::mismatch);
  CHECK(failure.culprits == Ranks{0, 1, 2, 3});
}

TEST_CASE("the rank that skips or repeats a call is named, wherever the others come to wait", "[contract]") {
  const auto world = open_world();
  std::mt19937 random(7);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<std::string> axes(8);
    for (std::string& axis : axes) axis = random() % 2 == 0 ? "a" : "b";
    const int odd = static_cast<int>(random() % 6), where = static_cast<int>(random() % 8), times = trial % 2 * 2;
    const auto failure = world->run(mesh_of(2, 3), [&](Communicator& comm) {
      for (int i = 0; i < 8; ++i) {
        for (int t = 0; t < (comm.rank() == odd && i == where ? times : 1); ++t) count_heads(comm, {axes[i]});
      }
    });
    CAPTURE(axes, odd, where, times, message_of(failure));
    REQUIRE(failure);
    CHECK(failure->kind == Kind::mismatch);
    CHECK(failure->culprits == Ranks{odd});
  }
}

TEST_CASE("calls that only some groups make do not shift the blame", "[contract]") {
  const int odd = GENERATE(1, 4), skipped = GENERATE(0, 1, 2);
  CAPTURE(odd, skipped);
  const Failure failure = failure_of(mesh_of(2, 3), [&](Communicator& comm) {
    const auto call = [&](int number, const AxisNames& axes) {
      if (comm.rank() != odd || number != skipped) count_heads(comm, axes, number + 1);
    };
    // The odd rank's row of the mesh makes a call that the other row does not.
    if (comm.rank() / 3 == odd / 3) call(0, {"b"});
    call(1, {"a", "b"});
    if (comm.rank() < 3) call(3, {"b"});
    call(2, {"a"});
    comm.barrier({{"a", "b"}});
  });
  CHECK(failure.culprits == Ranks{odd});
}

TEST_CASE("a rank that throws unwinds the others, whatever they make of it", "[contract]") {
  const bool memory = GENERATE(false, true);
  const Failure failure = failure_of(mesh_of(2, 2), [&](Communicator& comm) {
    count_heads(comm, {"b"});
    if (comm.rank() == 3) memory ? throw std::bad_alloc() : throw std::runtime_error("bad \xff news");
    try {
      for (;;) comm.barrier({{"a"}});
    } catch (const std::exception& error) {
      if (comm.rank() == 0) throw std::runtime_error(fmt::format("in backward: {}", error.what()));
      if (comm.rank() == 1) comm.barrier({{"b"}});
    }
  });
  CHECK(failure.kind == Kind::error);
  CHECK(failure.culprits == Ranks{3});
  CHECK(failure.message == (memory ? "rank 3 failed: out of memory" : "rank 3 failed: bad \xff news"));
}

TEST_CASE("a slow rank passes within the time-out, and beyond it is a time-out", "[host]") {
  const auto body = [](Communicator& comm) {
    if (comm.rank() == 1) pause(1.5);
    count_heads(comm, {"a"});
  };
  check_passes(open_world()->run(mesh_of(3), body));
  const Failure failure = failure_of(mesh_of(3), body, 0.5);
  CHECK(failure.kind == Kind::timeout);
  CHECK(failure.culprits == Ranks{1});
}

Request barrier_over(const char* axis) { return {{.op = "barrier", .axes = {axis}}}; }

TEST_CASE("the referee proves a mismatch while an unrelated rank still runs", "[threads]") {
  Referee referee(mesh_of(3), 60);
  referee.arrive(0, barrier_over("a"));
  referee.arrive(1, {{.op = "all_gather", .axes = {"a"}}});
  referee.tick(3);
  CHECK(referee.outcome().value().kind == Kind::mismatch);
  CHECK(referee.take_refused() == Ranks{0, 1});
  CHECK_FALSE(referee.stuck());
  referee.tick(60);
  CHECK(referee.stuck());
}

TEST_CASE("the referee takes a chain of waits that ends at a running rank for no mismatch", "[threads]") {
  Referee referee(mesh_of(2, 2), 60);
  referee.tick(1000);
  CHECK_FALSE(referee.failed());
  referee.arrive(0, barrier_over("a"));  // for 2
  referee.arrive(2, barrier_over("b"));  // for 3
  referee.arrive(1, barrier_over("b"));  // for 0
  referee.tick(59);
  CHECK_FALSE(referee.failed());
  referee.tick(2);
  CHECK(referee.outcome().value().kind == Kind::timeout);
  CHECK(referee.outcome().value().culprits == Ranks{3});
}

}  // namespace
}  // namespace gradparity::comm::test
