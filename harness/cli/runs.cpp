#include "harness/cli/checks.h"
#include "harness/launch/out_folder.h"

namespace gradparity::cli {

Runs::Runs(Path out, launch::Runner& runner) : out_(std::move(out)), runner_(runner) {
  for (const std::string& name : kCaptures) launch::check_is_ours(out_ / name);
  for (const std::string& name : kCaptures) launch::remove_kept_run(out_ / name);
}

launch::RecordedRun Runs::record(const launch::Job& job) {
  runs_.erase(job.capture_name);
  const launch::RecordedRun& outcome = runs_[job.capture_name] = launch::record_job(runner_, job);
  if (outcome.problem) launch::show_output(job, outcome);
  return outcome;
}

const launch::RecordedRun* Runs::find(const std::string& name) const {
  const auto found = runs_.find(name);
  return found == runs_.end() ? nullptr : &found->second;
}

report::Run Runs::conclude(const std::function<report::Run()>& judge) {
  report::Run result;
  try {
    result = judge();
  } catch (const std::exception&) {
    keep();
    throw;
  }
  keep();
  for (const auto& [name, outcome] : runs_) {  // the weakest that any had
    if (result.protection.empty() || outcome.protection == "diverted") result.protection = outcome.protection;
  }
  if (!result.protection.empty()) result.judgement.notes.push_back(launch::describe_protection(result.protection));
  return result;
}

void Runs::keep() const {
  for (const auto& [name, outcome] : runs_) launch::keep_run(outcome.capture, outcome.log, out_ / name);
}

std::string describe_choices(const capture::Capture& capture) {
  const auto step = capture.first_step();
  const std::size_t modules = step->keys(capture::Kind::activation).size() -
                              (step->has(key_of(capture::Kind::activation, capture::kWholeModel)) ? 1 : 0);
  return fmt::format("it recorded {}, as {}{}", list_steps(capture.steps()),
                     step->has_sketches() ? "sketches" : "whole tensors",
                     modules > 0 ? ", with the outputs of " + counted(modules, "module") : "");
}

}  // namespace gradparity::cli
