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

  Values swapped(dtype, n * ranks);
  comm.all_to_all(whole.all(), swapped.all(), call);
  expect(swapped == Values(dtype, n * ranks, [&](std::size_t i) { return input(group[i / n], index * n + i % n); }));

  // In place, these two make an all-reduce.
  comm.reduce_scatter(whole.all(), whole.part(index * n, n), how, call);
  comm.all_gather(whole.part(index * n, n), whole.all(), call);
  expect(whole == Values(dtype, n * ranks, [&](std::size_t i) { return reduced(group, i, how, dtype); }));

  part = own(n);
  comm.all_gather(part.all(), whole.all(), call);
  expect(whole == Values(dtype, n * ranks, [&](std::size_t i) { return input(group[i / n], i % n); }));

  const int root = static_cast<int>(n % ranks);
  comm.broadcast(part.all(), root, call);
  expect(part == Values(dtype, n, [&](std::size_t i) { return input(group[root], i); }));
  comm.barrier(call);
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

TEST_CASE("on the host, sums go in rank order and round at every step", "[host]") {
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

TEST_CASE("the ledger has each call over more than one rank", "[contract]") {
  check_passes(open_world()->run(mesh_of(2, 1, 2), [](Communicator& comm) {
    Values whole(DType::bf16, 8), part(DType::bf16, 2);
    comm.reduce_scatter(whole.all(), part.all(), Reduce::avg, {{"c", "b", "a"}, "sync", 1, {"grad/w"}});
    comm.all_reduce(part.all(), Reduce::sum, {{"b"}});
    comm.barrier({{"c"}, "update"});
    expect(comm.take_ledger() ==
           std::vector<Collective>{{"reduce_scatter", "avg", DType::bf16, {"a", "c"}, 8, "sync", 1, {"grad/w"}},
                                   {.op = "barrier", .axes = {"c"}, .phase = "update"}});
    expect(comm.take_ledger().empty());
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
  CHECK(refusal([](Communicator& c, Values& v) { c.all_to_all(v.all(), v.all(), {{"a"}}); }).ends_with("overlap"));
  CHECK(refusal([](Communicator& c, Values& v) { c.broadcast(v.all(), 2, {{"a"}}); }).ends_with("among 2 ranks"));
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
