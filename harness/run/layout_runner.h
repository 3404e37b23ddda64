// Runs a scenario's layouts, and judges each against unsharded runs that are made once.
#pragma once

#include "harness/capture/capture.h"
#include "harness/parallel/rank.h"
#include "harness/run/machine.h"

namespace gradparity::run {

struct CapturePolicy;
class Baselines;

// Every process of the job makes one, and calls the same methods in the same order. Only the leader's results count.
class LayoutRunner {
 public:
  // Throws InputError for whatever is wrong with the scenario, before any rank starts.
  LayoutRunner(scenario::Scenario scenario, const Machine& machine, cli::EvidenceOptions evidence = {});
  LayoutRunner(const LayoutRunner&) = delete;
  LayoutRunner& operator=(const LayoutRunner&) = delete;
  ~LayoutRunner();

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
  parallel::RunSetup job(const scenario::Layout& layout, const scenario::Precision& precision) const;
  void prepare_policy();
  bool routes() const { return model_->blueprint().experts > 0; }
  std::optional<int> ranks_to_repeat(const scenario::Layout& layout, const scenario::Precision& precision) const;
  std::string baseline_name(const char* which, const scenario::Layout& layout,
                            const scenario::Precision& precision) const;
  void prepare_baselines(const scenario::Layout& layout, const scenario::Precision& precision);
  void save_run(const scenario::Layout& layout, const scenario::Precision& precision, const capture::Capture& candidate,
                report::Run& result) const;
  Path folder_of(const std::string& name) const;

  scenario::Scenario scenario_;
  const Machine& machine_;
  cli::EvidenceOptions evidence_;
  std::unique_ptr<reference::Model> model_;
  Path captures_;
  std::unique_ptr<CapturePolicy> policy_;
  std::unique_ptr<Baselines> baselines_;
};

}  // namespace gradparity::run
