// One rank that goes its own way.

#include <thread>

#include "harness/faults/needs.h"

namespace gradparity::faults {
namespace {

using parallel::kWorld;

// The ranks sum some numbers for a log, and one sends `odd_count` of them, or with 0 does not take part.
auto log_with_odd_rank(Index odd_count) {
  return [odd_count](Seams& seams, const Scope& scope) {
    seams.after_backward += [odd_count, scope](Rank& rank) {
      const Index count = scope.strikes() ? odd_count : 3;
      if (scope.in_this_step() && count > 0)
        rank.collectives().all_reduce(at::zeros({count}, at::device(scope.job().device)), kWorld);
    };
  };
}

auto spoil_gradient(double value) {
  return on(&Seams::after_backward, [value](const Scope& scope, Rank& rank) {
    const auto shard = std::ranges::find_if(
        rank.shards(), [&](const Shard& s) { return s.grad.defined() && s.grad.numel() > 0 && scope.hits(s.name()); });
    if (scope.strikes() && shard != rank.shards().end()) shard->grad[shard->grad.numel() / 2].fill_(value);
  });
}

auto before_step(void (*act)(const Scope&)) {
  return on(&Seams::before_step, [act](const Scope& scope, Rank&) {
    if (scope.strikes()) act(scope);
  });
}

}  // namespace

Faults rank_faults() {
  const Need some_rank_right{"another rank that is right", [](const Facts& f) {
                               return std::max<int>(f.limits.ranks.size(), 1) < f.job.layout.ranks();
                             }};
  return {
      {"nan_gradient",
       Cause::non_finite,
       "One element of one rank's gradient is NaN.",
       kParameters | kRanks | kStep,
       {needs::trained, needs::no_scaler},
       spoil_gradient(std::nan(""))},
      {"overflow_not_shared",
       Cause::collective_mismatch,
       "One rank overflows and skips the step alone, while the others wait for the norm.",
       kRanks | kStep,
       {needs::scaler, needs::several("fsdp > 1 or tp > 1", {parallel::kFsdp[0], parallel::kTp[0]})},
       [](Seams& seams, const Scope& scope) {
         spoil_gradient(HUGE_VAL)(seams, scope);
         seams.overflow_axes += [](AxisNames& axes) { axes.clear(); };
       }},
      {"skipped_collective",
       Cause::collective_mismatch,
       "One rank leaves out an all-reduce.",
       kRanks | kStep,
       {some_rank_right},
       log_with_odd_rank(0)},
      {"wrong_collective_size",
       Cause::collective_mismatch,
       "One rank all-reduces a tensor of another size.",
       kRanks | kStep,
       {some_rank_right},
       log_with_odd_rank(5)},
      {"rank_throws", {}, "One rank throws.", kRanks | kStep, {}, before_step([](const Scope&) {
         throw std::runtime_error("thrown by the fault rank_throws");
       })},
      {"rank_out_of_memory",
       {},
       "One rank asks for more memory than any machine has.",
       kRanks | kStep,
       {},
       before_step([](const Scope& scope) { at::empty({Index{1} << 56}, at::device(scope.job().device)); })},
      {"slow_rank",
       {},
       "One rank sleeps for `factor` seconds, 1 by default, before each step.",
       kRanks | kStep | kFactor,
       {},
       before_step(
           [](const Scope& scope) { std::this_thread::sleep_for(std::chrono::duration<double>(scope.factor(1))); })},
  };
}

}  // namespace gradparity::faults
