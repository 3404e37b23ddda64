// A scenario on the bench: its model, its unsharded runs, each made once, and sharded runs judged against them.
#pragma once

#include "harness/capture/capture.h"
#include "harness/parallel/rank.h"
#include "harness/run/machine.h"

namespace gradparity::run {

// Every process of the job makes one, and calls the same methods in the same order. Only the leader's results count.
class Bench {
 public:
  // Throws InputError for whatever is wrong with the scenario, before any rank starts.
  Bench(scenario::Scenario scenario, const Machine& machine, cli::EvidenceOptions evidence = {});
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  // With every default filled in.
  const scenario::Scenario& scenario() const { return scenario_; }
  const reference::Model& model() const { return *model_; }

  // Captures are written to folders inside this one from now on. Throws InputError if they cannot be, or
  // would replace anything but the engine's own earlier captures.
  void keep_captures_in(const Path& folder);
  std::vector<Path> capture_folders() const;

  // The report before anything has run: one run per layout and precision, each refused or without a verdict yet.
  // Throws InputError if all are refused.
  report::Report plan() const;

  // Why these faults cannot apply to a run.
  std::optional<std::string> obstacle(const scenario::Layout& layout, const scenario::Precision& precision,
                                      const std::vector<scenario::Fault>& faults) const;

  // Runs and judges one. Take the runs precision by precision, as only the latest reference is kept.
  report::Run run(const scenario::Layout& layout, const scenario::Precision& precision,
                  const std::vector<scenario::Fault>& faults);

  // Runs all of the plan. `before` gets each run's index as it starts, and `after` its result, which it may change.
  report::Report run_all(const std::function<void(std::size_t)>& before = {},
                         const std::function<void(std::size_t, report::Run&)>& after = {});

 private:
  struct Sharded {
    std::vector<capture::Record> records;
    std::optional<comm::Failure> failure;
    report::OptimizerBytes bytes;
    std::vector<reference::NamedTensors> routing;  // by step: the experts that the ranks chose
  };

  parallel::Job job(const scenario::Layout& layout, const scenario::Precision& precision) const;
  void check_room() const;
  capture::Record as_evidence(capture::Record record) const;
  capture::Capture run_unsharded(const scenario::Precision& precision, bool is_truth,
                                 const std::vector<reference::NamedTensors>& routing = {});
  void replay_routing(const scenario::Precision& precision, const Sharded& sharded);
  bool routes() const { return model_->blueprint().experts > 0; }
  std::string baseline_name(const char* which, const scenario::Layout& layout,
                            const scenario::Precision& precision) const;
  void prepare_baselines(const scenario::Precision& precision);
  Sharded run_sharded(const parallel::Job& job, const std::vector<scenario::Fault>& faults) const;
  void gather(Sharded& result) const;
  Path folder_of(const std::string& name) const;

  scenario::Scenario scenario_;
  const Machine& machine_;
  cli::EvidenceOptions evidence_;
  std::unique_ptr<reference::Model> model_;
  bool large_;
  Path captures_;
  bool prepared_ = false;
  std::vector<reference::NamedTensors> common_;  // by step: the weights that all runs start it from; none for the first
  std::optional<capture::Capture> truth_, reference_;
  std::optional<scenario::Precision> reference_precision_;
};

}  // namespace gradparity::run
