// A job that ends badly, for test_comm_jobs.py: `comm_job threads|mpi EVENT RANK`.
// `comm_job threads|mpi huge 0` instead checks buffers of over 2^31 elements, which needs 9 GiB.
#include <algorithm>
#include <csignal>
#include <fmt/ranges.h>
#include <thread>

#include "harness/comm/world.h"
#include "harness/core/error.h"

using namespace gradparity;
using namespace gradparity::comm;

namespace {

void check_huge(World& world) {
  const std::size_t half = (std::size_t{1} << 31U) + 77;
  const auto pattern = [](std::size_t i) { return static_cast<std::uint8_t>(i ^ (i >> 29U)); };
  const auto failure = world.run({{{"a", Role::data, 2}}}, [&](Communicator& comm) {
    std::vector<std::uint8_t> values(2 * half);
    const Buffer whole{values.data(), 2 * half, DType::u8}, own{&values[comm.rank() * half], half, DType::u8};
    const auto check = [&](int factor) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (values[i] != static_cast<std::uint8_t>(pattern(i) * factor)) throw Unavailable("element {} is wrong", i);
      }
    };
    for (std::size_t i = 0; i < values.size() && comm.rank() == 1; ++i) values[i] = pattern(i);
    comm.rank() == 1 ? comm.send(whole, 0, {{"a"}}) : comm.receive(whole, 1, {{"a"}});
    check(1);
    comm.all_reduce(whole, Reduce::sum, {{"a"}});
    check(2);
    comm.reduce_scatter(whole, own, Reduce::sum, {{"a"}});
    comm.all_gather(own, whole, {{"a"}});
    check(4);
  });
  if (failure) throw Unavailable("{}", failure->message);
  std::string bytes(world.process() == 0 ? half : 0, 'x');
  world.share(bytes);
  if (std::ranges::count(world.collect(std::move(bytes)), std::string(half, 'x')) !=
      (world.process() == 0 ? world.processes() : 0)) {
    throw Unavailable("the shared bytes are wrong");
  }
}

// Three ranks run; a fourth process is spare.
void work(Backend backend, const std::string& event, int victim) {
  const auto stage = [&](const std::string& name, int self) {
    if (self != victim && victim >= 0) return;
    if (event == "freeze-" + name) std::raise(SIGSTOP);
    if (event == "kill-" + name) std::raise(SIGKILL);
    if (event == "busy-" + name) std::this_thread::sleep_for(std::chrono::seconds(4));
    if (event == "hang-" + name) std::this_thread::sleep_for(std::chrono::hours(1));
    if (event == "throw-" + name) throw InputError("bad input");
  };
  const auto on_fatal = [](const Failure& failure) {
    fmt::print("fatal {}: {}\n", failure.culprits, failure.message);
    return 3;
  };
  stage("start", launcher_rank().value_or(0));
  const auto world = World::open({backend, std::chrono::seconds(event == "huge" ? 600 : 1), on_fatal});
  if (event == "huge") return check_huge(*world);
  std::string bytes(1 << 20, 'x');
  stage("share", world->process());
  world->share(bytes);
  const auto failure = world->run({{{"a", Role::data, 3}}}, [&](Communicator& comm) {
    comm.barrier({{"a"}});
    stage("run", comm.rank());
    comm.barrier({{"a"}});
  });
  if (failure) throw Unavailable("{}", failure->message);
  stage("collect", world->process());
  world->collect(bytes);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return kBadInput;
  int code = kParity;
  std::string why;
  try {
    work(std::string_view(argv[1]) == "mpi" ? Backend::mpi : Backend::threads, argv[2], std::stoi(argv[3]));
  } catch (const std::exception& error) {
    code = dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kNoVerdict;
    why = error.what();
  }
  if (launcher_rank().value_or(0) == 0) {
    // A slow printer: the others must not get the job killed meanwhile.
    if (code == kBadInput) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
    fmt::print("leader: {}\n", code == kParity ? "done" : why);
  }
  return finish_job(code, why);
}
