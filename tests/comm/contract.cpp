// What every back end must compute. The job has six processes.
#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <random>

#include "harness/core/error.h"
#include "tests/comm/harness.h"

namespace gradparity::comm::test {
namespace {

constexpr std::array kTypes{DType::fp64, DType::fp32, DType::bf16, DType::fp16, DType::i64, DType::u8};

// Whole numbers up to 40, so that the sum over six ranks is exact in every dtype, whatever the order.
double input(int rank, std::size_t i) { return static_cast<double>((rank * 17 + i * 7 + i / 41 * (rank + 1)) % 41); }

double reduced(const std::vector<int>& group, std::size_t i, Reduce how, DType dtype) {
  double sum = 0, most = 0, least = 41;
  for (const int rank : group) {
    sum += input(rank, i);
    most = std::max(most, input(rank, i));
    least = std::min(least, input(rank, i));
  }
  const double mean = sum / static_cast<double>(group.size());
  return std::array{sum, is_float(dtype) ? round_to(dtype, mean) : std::trunc(mean), most,
                    least}[static_cast<int>(how)];
}

// Each pair has its own count, of 0, n or 2n, which differs by direction. In a group of three, one rank sends nothing.
void check_uneven_all_to_all(Communicator& comm, const Call& call, DType dtype, std::size_t n) {
  const std::vector<int> group = comm.mesh().group_of(comm.rank(), call.axes);
  const std::size_t index = std::ranges::find(group, comm.rank()) - group.begin();
  const auto count = [&](std::size_t from, std::size_t to) { return from == 2 ? 0 : (1 + from + 2 * to) % 3 * n; };
  std::vector<std::size_t> sent, received;
  std::vector<double> out, in;
  for (std::size_t m = 0; m < group.size(); ++m) {
    sent.push_back(count(index, m));
    received.push_back(count(m, index));
    for (std::size_t i = 0; i < sent[m]; ++i) out.push_back(input(comm.rank(), i + group[m]));
    for (std::size_t i = 0; i < received[m]; ++i) in.push_back(input(group[m], i + comm.rank()));
  }
  Values outgoing(dtype, out.size(), [&](std::size_t i) { return out[i]; }), incoming(dtype, in.size());
  comm.all_to_all(outgoing.all(), sent, incoming.all(), received, call);
  expect(incoming == Values(dtype, in.size(), [&](std::size_t i) { return in[i]; }));
}

// Round a ring, and then back down a chain.
void check_transfers(Communicator& comm, const Call& call, DType dtype, std::size_t n) {
  const std::vector<int> group = comm.mesh().group_of(comm.rank(), call.axes);
  const int ranks = static_cast<int>(group.size());
  const int index = static_cast<int>(std::ranges::find(group, comm.rank()) - group.begin());
  const int next = (index + 1) % ranks, previous = (index + ranks - 1) % ranks;
  const auto of = [&](int member) { return Values(dtype, n, [&](std::size_t i) { return input(group[member], i); }); };
  Values values = of(index), incoming(dtype, n);
  comm.send_receive(values.all(), next, incoming.all(), previous, call);
  expect(values == of(index) && incoming == of(previous));
  if (index + 1 < ranks) comm.receive(values.all(), next, call);
  if (index > 0) comm.send(values.all(), previous, call);
  expect(values == of(ranks - 1));
}

void check_all_collectives(Communicator& comm, const Call& call, DType dtype, std::size_t n, Reduce how) {
  const std::vector<int> group = comm.mesh().group_of(comm.rank(), call.axes);
  const std::size_t ranks = group.size(), index = std::ranges::find(group, comm.rank()) - group.begin();
  const auto own = [&](std::size_t count) {
    return Values(dtype, count, [&](std::size_t i) { return input(comm.rank(), i); });
  };

  Values values = own(n);
  comm.all_reduce(values.all(), how, call);
  expect(values == Values(dtype, n, [&](std::size_t i) { return reduced(group, i, how, dtype); }));

  Values whole = own(n * ranks), part(dtype, n);
  comm.reduce_scatter(whole.all(), part.all(), how, call);
  expect(part == Values(dtype, n, [&](std::size_t i) { return reduced(group, index * n + i, how, dtype); }));
  expect(whole == own(n * ranks));

  check_uneven_all_to_all(comm, call, dtype, n);

  // In place, these two make an all-reduce.
  comm.reduce_scatter(whole.all(), whole.part(index * n, n), how, call);
  comm.all_gather(whole.part(index * n, n), whole.all(), call);
  expect(whole == Values(dtype, n * ranks, [&](std::size_t i) { return reduced(group, i, how, dtype); }));

  part = own(n);
  comm.all_gather(part.all(), whole.all(), call);
  expect(whole == Values(dtype, n * ranks, [&](std::size_t i) { return input(group[i / n], i % n); }));

  comm.barrier(call);
  check_transfers(comm, call, dtype, n);
}

TEST_CASE("every collective is exact for every dtype, size and reduction", "[contract]") {
  const auto world = open_world();
  const int ranks = GENERATE(1, 2, 3);
  check_passes(world->run(mesh_of(ranks), [](Communicator& comm) {
    for (const DType dtype : kTypes) {
      check_all_collectives(comm, {{"a"}}, dtype, 0, Reduce::sum);
      check_all_collectives(comm, {{"a"}}, dtype, 4099, Reduce::sum);
      for (const Reduce how : {Reduce::sum, Reduce::avg, Reduce::max, Reduce::min}) {
        check_all_collectives(comm, {{"a"}}, dtype, how == Reduce::sum ? 1 : 5, how);
      }
    }
  }));
}

TEST_CASE("groups follow the axes, in any combination", "[contract]") {
  const auto world = open_world();
  const Mesh mesh = GENERATE(mesh_of(2, 3), mesh_of(3, 1, 2), mesh_of(1, 2, 2));
  check_passes(world->run(mesh, [](Communicator& comm) {
    for (const AxisNames& axes : std::vector<AxisNames>{{}, {"a"}, {"b"}, {"c"}, {"c", "a"}, {"a", "b", "c"}}) {
      check_all_collectives(comm, {axes}, DType::bf16, 7, Reduce::sum);
    }
  }));
}

TEST_CASE("buffers longer than a message arrive whole", "[contract]") {
  const auto world = open_world(60, GENERATE(13, 200));
  check_passes(world->run(mesh_of(3), [](Communicator& comm) {
    for (const DType dtype : {DType::fp64, DType::bf16}) check_all_collectives(comm, {{"a"}}, dtype, 53, Reduce::avg);
  }));

  const auto text_of = [](int process) { return std::string(process * 150, 'a') + std::string("\0\xff!", 3); };
  std::string shared = text_of(world->process() == 0 ? 2 : 4);
  world->share(shared);
  CHECK(shared == text_of(2));
  const std::vector<std::string> all = world->collect(text_of(world->process()));
  CHECK(all.size() == (world->process() == 0 ? world->processes() : 0));
  for (int p = 0; p < all.size(); ++p) CHECK(all[p] == text_of(p));
}

TEST_CASE("a 1F1B pipeline runs, in which a send_receive meets plain calls and its like", "[contract]") {
  const int stages = GENERATE(2, 3), microbatches = GENERATE(1, 5);
  check_passes(open_world()->run(mesh_of(stages, 2), [&](Communicator& comm) {
    const int stage = comm.rank() / 2, warm_up = std::min(stages - 1 - stage, microbatches);
    const bool first = stage == 0, last = stage == stages - 1;
    const Call call{{"a"}};
    // Activations and gradients differ in size and dtype. Each says which microbatch and rank it is from.
    Values x(DType::bf16, 3), y = x, dy(DType::fp32, 5), dx = dy;
    int forwards = 0, backwards = 0;
    const auto forward = [&] {
      expect(first || x[2] == 10 * forwards + comm.rank() - 2);
      y = Values(DType::bf16, 3, [&](std::size_t) { return 10 * forwards + comm.rank(); });
      count_heads(comm, {"b"}, 1 + stage);
      ++forwards;
    };
    const auto backward = [&] {
      expect(last || dy[4] == 10 * backwards + comm.rank() + 2);
      dx = Values(DType::fp32, 5, [&](std::size_t) { return 10 * backwards + comm.rank(); });
      ++backwards;
    };
    while (forwards < warm_up) {
      if (!first) comm.receive(x.all(), stage - 1, call);
      forward();
      comm.send(y.all(), stage + 1, call);
    }
    if (!first && forwards < microbatches) comm.receive(x.all(), stage - 1, call);
    while (backwards < microbatches) {
      if (forwards < microbatches) {
        forward();
        if (!last) comm.send_receive(y.all(), stage + 1, dy.all(), stage + 1, call);
      } else {
        comm.receive(dy.all(), stage + 1, call);
      }
      backward();
      if (!first && forwards < microbatches) comm.send_receive(dx.all(), stage - 1, x.all(), stage - 1, call);
      if (!first && forwards == microbatches) comm.send(dx.all(), stage - 1, call);
    }
  }));
}

TEST_CASE("each half of a send_receive frees its peer without the other half", "[contract]") {
  // One of rank 0's halves can meet its peer only after the other half is done. Rank 3 takes no part.
  const bool send_first = GENERATE(true, false);
  check_passes(open_world()->run(mesh_of(4), [&](Communicator& comm) {
    const Call call{{"a"}};
    Values own(DType::i64, 2, [&](std::size_t) { return comm.rank(); }), got(DType::i64, 2);
    if (comm.rank() == 3) return;
    if (comm.rank() == 0) {
      comm.send_receive(own.all(), 1, got.all(), 2, call);
    } else if (send_first == (comm.rank() == 1)) {
      send_first ? comm.receive(got.all(), 0, call) : comm.send(own.all(), 0, call);
      send_first ? comm.send(own.all(), 2, call) : comm.receive(got.all(), 1, call);
    } else {
      send_first ? comm.receive(got.all(), 1, call) : comm.send(own.all(), 2, call);
      send_first ? comm.send(own.all(), 0, call) : comm.receive(got.all(), 0, call);
    }
    expect(got[1] == (comm.rank() + 2) % 3);
  }));
}

TEST_CASE("ordered sums go in rank order and round at every step", "[ordered]") {
  const auto noise = [](DType dtype, int rank) {
    std::mt19937 random(rank);
    return Values(dtype, 3000, [&](std::size_t) { return std::normal_distribution<double>()(random); });
  };
  check_passes(open_world()->run(mesh_of(5), [&](Communicator& comm) {
    for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16, DType::fp16}) {
      Values sum = noise(dtype, 0), values = noise(dtype, comm.rank());
      for (int rank = 1; rank < 5; ++rank) {
        sum = Values(dtype, 3000, [&, next = noise(dtype, rank)](std::size_t i) { return sum[i] + next[i]; });
      }
      comm.all_reduce(values.all(), Reduce::sum, {{"a"}});
      expect(values == sum);
    }
  }));
}

TEST_CASE("an all-reduce gives every replica the same bits, where the order of its terms matters", "[contract]") {
  const int ranks = GENERATE(2, 5, 6), count = GENERATE(7, 40000);
  check_passes(open_world()->run(mesh_of(ranks), [&](Communicator& comm) {
    std::mt19937 random(comm.rank());
    // The first elements are zeros of either sign, between which max and min must choose alike.
    const auto draw = [&](std::size_t i) { return std::normal_distribution<double>()(random) * (i < 4 ? 0.0 : 1.0); };
    for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16, DType::fp16}) {
      for (const Reduce how : {Reduce::sum, Reduce::avg, Reduce::max, Reduce::min}) {
        Values values(dtype, count, draw), first(dtype, count);
        comm.all_reduce(values.all(), how, {{"a"}});
        for (int peer = 1; peer < ranks && comm.rank() == 0; ++peer) comm.send(values.all(), peer, {{"a"}});
        if (comm.rank() != 0) comm.receive(first.all(), 0, {{"a"}});
        expect(comm.rank() == 0 || values == first);
      }
    }
  }));
}

TEST_CASE("on the host, narrow sums round in their own dtype at every step, in whatever order", "[host]") {
  check_passes(open_world()->run(mesh_of(3), [](Communicator& comm) {
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      // Each rank in turn holds a term that absorbs a 1, but not a 2. Only one pair is added first, so at least one
      // turn loses both ones; a sum that was rounded once, at the end, would lose none.
      const double large = dtype == DType::bf16 ? 256 : 2048;
      Values values(dtype, 3, [&](std::size_t i) { return i == comm.rank() ? large : 1; });
      Values whole(dtype, 9, [&](std::size_t i) { return values[i % 3]; }), part(dtype, 3);
      comm.all_reduce(values.all(), Reduce::sum, {{"a"}});
      comm.reduce_scatter(whole.all(), part.all(), Reduce::sum, {{"a"}});
      for (const Values& sums : {values, part}) {
        const auto [least, most] = std::minmax({sums[0], sums[1], sums[2]});
        expect(least == large && most <= large + 2);
      }
    }
    Values bytes(DType::u8, 256, [](std::size_t) { return 100; });
    comm.all_reduce(bytes.all(), Reduce::sum, {{"a"}});
    expect(bytes == Values(DType::u8, 256, [](std::size_t) { return 300 - 256; }));
  }));
}

TEST_CASE("on the host, no reduction hides a NaN or an overflow, and integers keep all their bits", "[host]") {
  check_passes(open_world()->run(mesh_of(3), [](Communicator& comm) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      for (const Reduce how : {Reduce::sum, Reduce::avg, Reduce::max, Reduce::min}) {
        Values values(dtype, 3, [&](std::size_t i) { return i == comm.rank() ? NAN : 1.0; });
        comm.all_reduce(values.all(), how, {{"a"}});
        expect(std::isnan(values[0]) && std::isnan(values[1]) && std::isnan(values[2]));
      }
      Values large(dtype, 1, [&](std::size_t) { return dtype == DType::fp16 ? 6e4 : 3e38; });
      comm.all_reduce(large.all(), Reduce::sum, {{"a"}});
      expect(std::isinf(large[0]));
    }
    std::int64_t wide = -(std::int64_t{1} << 60) - comm.rank();
    comm.all_reduce({&wide, 1, DType::i64}, Reduce::avg, {{"a"}});
    expect(wide == -(std::int64_t{1} << 60) - 1);
  }));
}

TEST_CASE("the trace has each call over more than one rank", "[contract]") {
  check_passes(open_world()->run(mesh_of(2, 1, 2), [](Communicator& comm) {
    Values whole(DType::bf16, 8), part(DType::bf16, 2);
    comm.reduce_scatter(whole.all(), part.all(), Reduce::avg, {{"c", "b", "a"}, "sync", 1, {"grad/w"}});
    comm.all_reduce(part.all(), Reduce::sum, {{"b"}});
    comm.barrier({{"c"}, "update"});
    expect(comm.take_trace() ==
           std::vector<Collective>{{"reduce_scatter", "avg", DType::bf16, {"a", "c"}, 8, "sync", 1, {"grad/w"}},
                                   {.op = "barrier", .axes = {"c"}, .phase = "update"}});
    expect(comm.take_trace().empty());
  }));
}

TEST_CASE("the trace has each half with its peer's rank, and each rank's own size of an all_to_all", "[contract]") {
  check_passes(open_world()->run(mesh_of(2, 2), [](Communicator& comm) {
    const int other = 1 - comm.rank() / 2, peer = (comm.rank() + 2) % 4;
    Values out(DType::bf16, 3 + other), in(DType::bf16, 4 - other);
    comm.send_receive(out.all(), other, in.all(), other, {{"c", "a"}, "forward", 1, {"x"}});
    comm.send_receive(out.part(0, 3), 0, in.part(0, 3), 0, {{"c"}});
    std::array<std::size_t, 2> sent{}, received{};
    sent.at(other) = out.all().count;
    received.at(other) = in.all().count;
    comm.all_to_all(out.all(), sent, in.all(), received, {{"a"}});
    expect(comm.take_trace() ==
           std::vector<Collective>{{"send", "", DType::bf16, {"a"}, 3 + other, "forward", 1, {"x"}, peer},
                                   {"receive", "", DType::bf16, {"a"}, 4 - other, "forward", 1, {"x"}, peer},
                                   {"all_to_all", "", DType::bf16, {"a"}, 3 + other}});
  }));
}

TEST_CASE("arguments that do not fit are refused", "[contract]") {
  const auto world = open_world();
  const auto refusal = [&](const std::function<void(Communicator&, Values&)>& call) {
    return message_of(world->run(mesh_of(2), [&](Communicator& comm) {
      Values values(DType::fp32, 8);
      if (comm.rank() == 1) call(comm, values);
    }));
  };
  CHECK(refusal([](Communicator& c, Values& v) { c.all_gather(v.part(0, 2), v.part(2, 5), {{"a"}}); }) ==
        "rank 1 failed: all_gather of 2 fp32 over a: 2 elements in and 5 out do not fit 2 ranks");
  CHECK(refusal([](Communicator& c, Values& v) { c.all_gather(v.part(0, 4), v.all(), {{"a"}}); }).ends_with("overlap"));
  CHECK(refusal([](Communicator& c, Values& v) { c.send(v.all(), 2, {{"a"}}); }).ends_with("among 2 ranks"));
  CHECK(refusal([](Communicator& c, Values& v) { c.receive(v.all(), -1, {{"a"}}); }).ends_with("among 2 ranks"));
  CHECK(refusal([](Communicator& c, Values& v) { c.send(v.all(), 1, {{"a"}}); }).ends_with("of a send_receive"));
  CHECK(refusal([](Communicator& c, Values&) { c.send({nullptr, 1}, 0, {{"a"}}); }).ends_with("null"));
  const auto both = [&](std::size_t start, int peer) {
    return refusal(
        [&](Communicator& c, Values& v) { c.send_receive(v.part(0, 3), peer, v.part(start, 2), peer, {{"a"}}); });
  };
  CHECK(both(2, 0).ends_with("overlap"));
  CHECK(both(3, 1).ends_with("does not fit its own receive of 2 fp32 from rank 1 over a"));
  using Sizes = std::vector<std::size_t>;
  const auto uneven = [&](const Sizes& sent, const Sizes& received, std::size_t start = 4) {
    return refusal(
        [&](Communicator& c, Values& v) { c.all_to_all(v.part(0, 4), sent, v.part(start, 4), received, {{"a"}}); });
  };
  CHECK(uneven({4}, {1, 3}).ends_with("1 counts do not fit 2 ranks"));
  CHECK(uneven({1, 3}, {0, 3}).ends_with("the counts 0, 3 do not add up to 4 elements"));
  CHECK(uneven({SIZE_MAX, 5}, {1, 3}).ends_with("do not add up to 4 elements"));
  CHECK(uneven({1, 3}, {2, 2}).ends_with("it sends itself 3 elements, and expects 2"));
  CHECK(uneven({1, 3}, {1, 3}, 3).ends_with("overlap"));
  if (backend() != Backend::threads) CHECK_THROWS_AS(world->run(mesh_of(7), [](Communicator&) {}), InputError);
}

TEST_CASE("256 ranks run as threads", "[threads]") {
  check_passes(open_world()->run(mesh_of(4, 16, 4), [](Communicator& comm) {
    for (const AxisNames& axes : std::vector<AxisNames>{{"c"}, {"b"}, {"a", "b"}, {"a", "b", "c"}}) {
      count_heads(comm, axes);
    }
  }));
}

}  // namespace
}  // namespace gradparity::comm::test
