// How near correct runs come to the noise model's limits: bench_noise FIRST_SEED COUNT
//
// Each random scenario is judged with its truth and without, and gives each statistic its largest share of a limit.
// A statistic past its limit need not be an alarm, so the runs that do not pass are listed too.

#include <cstdlib>
#include <unistd.h>

#include "harness/diagnose/decision/coverage.h"
#include "harness/diagnose/judge.h"
#include "harness/run/commands.h"
#include "harness/run/layout_runner.h"

namespace {

using namespace gradparity;
using namespace diagnose::decision;
using capture::Capture;
using diagnose::Stage;

using Shares = std::map<std::string, double>;  // by statistic

void add_step(const Evidence& evidence, const Coverage& coverage, Shares& shares) {
  const std::string kind = fmt::format("{}, {}", evidence.noise.rounding().narrow() ? "16-bit" : "wide",
                                       evidence.measured() ? "measured" : "dtype");
  const auto add = [&](const char* statistic, double error, double limit) {
    double& share = shares[fmt::format("{:<20}{}", statistic, kind)];
    if (error > 0 && limit > 0) share = std::max(share, error / limit);
  };
  for (const auto& [stage, name, part_name] :
       {std::tuple(Stage::forward, "activation", "activation's part"),
        std::tuple(Stage::backward, "activation", "activation's part"), std::tuple(Stage::loss, "loss", ""),
        std::tuple(Stage::gradients, "gradient", "gradient's part"),
        std::tuple(Stage::update, "update", "update's part")}) {
    for (const Comparison* tensor : coverage.admitted(evidence, stage)) {
      add(name, tensor->distance, tensor->allowed);
      for (const RankPart& part : tensor->parts) {
        if (part.allowed < tensor->allowed) add(part_name, part.distance, part.allowed);
      }
    }
  }
  if (evidence.overflowed()) return;
  add("common factor", std::abs(evidence.scale.common.factor - 1), evidence.scale.common.bound);
  for (const auto& [rank, scale] : evidence.scale.by_rank)
    add("rank's factor", std::abs(scale.factor - 1), scale.bound);
}

Shares shares_of(const Capture& reference, const Capture& candidate, const Capture& truth) {
  Shares shares;
  for (bool measured : {true, false}) {
    History history;
    const diagnose::Overrides none;
    for (Index step : candidate.steps()) {
      const RunSteps runs{reference.step(step), candidate.step(step), measured ? truth.step(step) : nullptr};
      const Evidence evidence = gather(runs, {}, history, none);
      const Coverage coverage = coverage_of(evidence);
      add_step(evidence, coverage, shares);
      remember(evidence, coverage, history);
    }
  }
  return shares;
}

void print_unless_passed(const diagnose::Judgement& judgement, Index seed, std::string_view bounds) {
  if (judgement.verdict == diagnose::Verdict::pass) return;
  fmt::print("seed {}, {}: {}\n", seed, bounds,
             judgement.verdict == diagnose::Verdict::fail ? "false alarm" : "no verdict");
}

void print(std::map<std::string, std::vector<std::pair<double, Index>>>& all) {
  fmt::print("{:<38}{:>6}{:>8}{:>8}{:>8}{:>6}  seed of the largest\n", "statistic", "runs", "median", "99%", "largest",
             "past");
  for (auto& [statistic, runs] : all) {
    std::ranges::sort(runs);
    const auto past = std::ranges::count_if(runs, [](const auto& run) { return run.first > 1; });
    fmt::print("{:<38}{:>6}{:>8.2f}{:>8.2f}{:>8.2f}{:>6}  {}\n", statistic, runs.size(), runs[runs.size() / 2].first,
               runs[runs.size() * 99 / 100].first, runs.back().first, past, runs.back().second);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    fmt::print(stderr, "usage: bench_noise FIRST_SEED COUNT\n");
    return kBadInput;
  }
  const Index first = std::strtol(argv[1], nullptr, 10), count = std::strtol(argv[2], nullptr, 10);
  const run::Machine machine({}, [](const comm::Failure&) { return kNoVerdict; });
  const Path scratch = std::filesystem::temp_directory_path() / fmt::format("gradparity-noise-{}", getpid());
  std::map<std::string, std::vector<std::pair<double, Index>>> all;
  for (Index seed = first; seed < first + count; ++seed) {
    run::LayoutRunner runner(scenario::parse_scenario(run::random_scenario(seed)), machine);
    runner.keep_captures_in(scratch);
    auto folders = runner.run_all().runs[0].captures;
    const Capture reference = Capture::open(folders["reference"]), candidate = Capture::open(folders["candidate"]),
                  truth = Capture::open(folders["truth"]);
    for (const auto& [statistic, share] : shares_of(reference, candidate, truth))
      all[statistic].emplace_back(share, seed);
    print_unless_passed(diagnose::judge(reference, candidate, {.truth = &truth}), seed, "with a truth");
    print_unless_passed(diagnose::judge(reference, candidate), seed, "without a truth");
    std::filesystem::remove_all(scratch);
  }
  print(all);
}
