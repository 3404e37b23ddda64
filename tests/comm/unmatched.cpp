// Sends, receives and uneven counts that do not pair up: on every back end a proven mismatch that names the ranks.
#include <algorithm>
#include <atomic>
#include <catch2/generators/catch_generators.hpp>

#include "harness/comm/referee.h"
#include "tests/comm/harness.h"

namespace gradparity::comm::test {
namespace {

using Ranks = std::vector<int>;

Failure mismatch_of(const Mesh& mesh, const std::function<void(Communicator&)>& body) {
  const Failure failure = failure_of(mesh, body);
  INFO(failure.message);
  CHECK(failure.kind == Failure::Kind::mismatch);
  return failure;
}

TEST_CASE("a send that nobody receives, or a receive that nobody sends to, is a mismatch", "[contract]") {
  const bool sends = GENERATE(true, false);
  const Failure failure = mismatch_of(mesh_of(2, 2), [&](Communicator& comm) {
    Values values(DType::fp32, 4);
    const Call call{{"a"}, "forward", 3};
    comm.rank() < 2 ? comm.send(values.all(), 1, call) : comm.receive(values.all(), 0, call);
    if (comm.rank() == 1) sends ? comm.send(values.all(), 1, call) : comm.receive(values.all(), 1, call);
  });
  CHECK(failure.culprits == Ranks{3});
  CHECK(failure.message ==
        fmt::format("rank 3 had finished, while rank 1 called {} rank 3 over a, in forward of microbatch 3",
                    sends ? "send of 4 fp32 to" : "receive of 4 fp32 from"));
  CHECK(failure.ranks.at(1).pending.value().peer == 3);
  CHECK(failure.ranks.at(3).last.value().op == "receive");
}

TEST_CASE("a send whose peer has gone on to a collective is a mismatch", "[contract]") {
  const Failure failure = mismatch_of(mesh_of(3), [](Communicator& comm) {
    if (comm.rank() == 1) comm.send({}, 2, {{"a"}});
    comm.barrier({{"a"}});
  });
  CHECK(failure.culprits == Ranks{1});
  CHECK(failure.message ==
        "at collective 1, rank 1 called send of 0 fp32 to rank 2 over a, while ranks 0, 2 called barrier over a");
}

TEST_CASE("ends that disagree are a mismatch, and no data moves", "[contract]") {
  const std::string way = GENERATE("size", "dtype", "group");
  std::atomic<bool> touched = false;
  const Failure failure = mismatch_of(mesh_of(2, 2), [&](Communicator& comm) {
    Values out(DType::fp32, 4, [](std::size_t) { return 1; });
    Values in(way == "dtype" ? DType::i32 : DType::fp32, way == "size" ? 5 : 4, [](std::size_t) { return 0; });
    try {
      if (comm.rank() == 2) comm.send(out.all(), 0, {{"a"}});
      if (comm.rank() == 0)
        comm.receive(in.all(), way == "group" ? 2 : 1, {way == "group" ? AxisNames{"a", "b"} : AxisNames{"a"}});
      comm.barrier({{"a", "b"}});
    } catch (...) {
      if (in[0] != 0) touched = true;
      throw;
    }
  });
  CHECK(failure.culprits == Ranks{0, 2});
  CHECK(failure.message.starts_with("the ends of a transfer disagree: rank 0 called receive of "));
  CHECK(failure.message.ends_with("while rank 2 called send of 4 fp32 to rank 0 over a"));
  CHECK_FALSE(touched);
}

TEST_CASE("a cycle of blocking sends or receives is a mismatch, and ranks that only wait for it are not named",
          "[contract]") {
  const int length = GENERATE(2, 5);
  const bool sends = GENERATE(true, false);
  const Failure failure = mismatch_of(mesh_of(length + 1), [&](Communicator& comm) {
    const int next = comm.rank() % length + 1;
    sends ? comm.send({}, next, {{"a"}}) : comm.receive({}, next, {{"a"}});
  });
  CHECK(failure.culprits == (length == 2 ? Ranks{1, 2} : Ranks{1, 2, 3, 4, 5}));
  CHECK(failure.message.starts_with(fmt::format("ranks 1-{} wait for each other in a cycle: rank 1 called ", length)));
}

TEST_CASE("a send_receive with one half unmatched is a mismatch on that half", "[contract]") {
  const bool send_met = GENERATE(true, false);
  const Failure failure = mismatch_of(mesh_of(3), [&](Communicator& comm) {
    Values out(DType::fp32, 1 << 16), in(DType::fp32, 1 << 16);
    if (comm.rank() == 0) comm.send_receive(out.all(), 1, in.all(), 2, {{"a"}});
    if (comm.rank() == 1 && send_met) comm.receive(in.all(), 0, {{"a"}});
    if (comm.rank() == 2 && !send_met) comm.send(out.all(), 0, {{"a"}});
  });
  CHECK(failure.culprits == Ranks{send_met ? 2 : 1});
  CHECK(failure.ranks.at(0).pending.value().op == (send_met ? "receive" : "send"));
  CHECK(failure.ranks.at(send_met ? 1 : 2).finished);
}

TEST_CASE("all_to_all counts that two ranks disagree on are a mismatch, though every total is right", "[contract]") {
  const int odd = GENERATE(0, 1, 2, 3), source = (odd + 1) % 4, other = (odd + 2) % 4;
  const Failure failure = mismatch_of(mesh_of(4), [&](Communicator& comm) {
    Values out(DType::bf16, 8), in(DType::bf16, 8);
    std::vector<std::size_t> sent(4, 2), received(4, 2);
    comm.all_to_all(out.all(), sent, in.all(), received, {{"a"}});
    if (comm.rank() == odd) received[std::min(source, other)] = 3, received[std::max(source, other)] = 1;
    comm.all_to_all(out.all(), sent, in.all(), received, {{"a"}});
  });
  const int named = std::min(source, other);
  CHECK(failure.culprits == Ranks{std::min(odd, named), std::max(odd, named)});
  CHECK(
      failure.message ==
      fmt::format("at collective 2, an uneven all_to_all over a, rank {} sends 2 elements to rank {}, which expects 3",
                  named, odd));
}

TEST_CASE("in a pipeline, the rank that skips a collective is named, and not the stages that wait for it",
          "[contract]") {
  const int odd = GENERATE(0, 3, 4), skipped = GENERATE(0, 1, 2, 3);
  const Failure failure = mismatch_of(mesh_of(3, 2), [&](Communicator& comm) {
    const int stage = comm.rank() / 2;
    for (int pass = 0; pass < 4; ++pass) {
      const int way = pass % 2 == 0 ? 1 : -1, from = stage - way, to = stage + way;
      const auto call = [&](const char* axis) { return Call{{axis}, way > 0 ? "forward" : "backward", pass / 2}; };
      if (from >= 0 && from < 3) comm.receive({}, from, call("a"));
      if (comm.rank() != odd || pass != skipped) comm.barrier(call("b"));
      if (to >= 0 && to < 3) comm.send({}, to, call("a"));
    }
  });
  CAPTURE(odd, skipped, failure.message);
  // A group of two may be an even split. To skip the run's very last call is the same as the other making one more.
  CHECK((std::ranges::count(failure.culprits, odd) == 1 || (odd == 0 && skipped == 3)));
  CHECK(std::ranges::all_of(failure.culprits, [&](int rank) { return rank / 2 == odd / 2; }));
}

Collective half(const char* op, int peer, Index elements = 1) {
  return {.op = op, .dtype = DType::fp32, .axes = {"a"}, .elements = elements, .peer = peer};
}

TEST_CASE("the referee proves a transfer's mismatch while an unrelated rank still runs", "[threads]") {
  Referee referee(mesh_of(4), 60);
  referee.post(0, {half("send", 3), half("receive", 1)});
  referee.post(1, {GENERATE(half("receive", 2), half("send", 0, 2))});
  referee.post(2, {half("receive", 0)});
  referee.tick(3);
  CHECK(referee.outcome().value().kind == Failure::Kind::mismatch);
  CHECK(referee.take_refused() == Ranks{0, 1, 2});
  CHECK(std::ranges::count(referee.outcome().value().culprits, 3) == 0);
}

TEST_CASE("the referee takes transfers that wait for a running rank for no mismatch", "[threads]") {
  Referee referee(mesh_of(3), 60);
  referee.post(0, {half("send", 1)});
  referee.post(1, {half("receive", 2)});
  referee.tick(59);
  CHECK_FALSE(referee.failed());
  referee.tick(2);
  CHECK(referee.outcome().value().kind == Failure::Kind::timeout);
  CHECK(referee.outcome().value().culprits == Ranks{2});
}

}  // namespace
}  // namespace gradparity::comm::test
