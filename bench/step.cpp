// Prints the median seconds of a warm step of a scenario's first layout, with nothing captured. Run it under mpirun.
#include <ATen/Parallel.h>
#include <chrono>

#include "harness/comm/world.h"
#include "harness/parallel/rank.h"

int main(int argc, char** argv) {
  using namespace gradparity;
  if (argc != 2) return 2;
  at::set_num_threads(1);
  const scenario::Scenario scenario = scenario::read_scenario(argv[1]);
  const auto model = reference::make_model(scenario);
  const parallel::RunSetup job{*model, scenario, scenario.layouts[0], scenario.precisions[0]};
  auto world = comm::World::open({.backend = comm::Backend::mpi});
  const auto failure = world->run(job.layout.mesh(), [&](comm::Communicator& communicator) {
    const parallel::Seams none;
    parallel::Rank rank(job, communicator, none);
    parallel::Observer nobody;
    std::vector<double> seconds;
    for (int step = 0; step < scenario.train.steps; ++step) {
      const auto start = std::chrono::steady_clock::now();
      rank.step(step, nobody);
      if (step >= 2) seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::ranges::sort(seconds);
    if (communicator.rank() == 0) fmt::print("{}\n", seconds.at(seconds.size() / 2));
  });
  if (failure) fmt::print(stderr, "{}\n", failure->message);
  world.reset();
  return comm::finish_job(failure ? 3 : 0);
}
