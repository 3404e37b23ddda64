#include <cmath>

#include "harness/cli/commands.h"
#include "harness/noise/model.h"

namespace gradparity::cli {
namespace {

diagnose::Override parse_bound(const std::string& text) {
  const std::size_t equals = text.rfind('=');
  const std::string number = equals == std::string::npos ? "" : text.substr(equals + 1);
  char* end = nullptr;
  const double bound = std::strtod(number.c_str(), &end);
  if (number.empty() || *end != '\0' || !std::isfinite(bound) || bound < 0) {
    throw InputError("--bound \"{}\": give a pattern and a relative error, as in --bound 'grad/embed.*=0.05'", text);
  }
  return {text.substr(0, equals), bound};
}

}  // namespace

std::vector<diagnose::Override> JudgingOptions::overrides() const {
  std::vector<diagnose::Override> all;
  for (const std::string& text : bounds) all.push_back(parse_bound(text));
  for (const std::string& pattern : ignored) all.push_back({pattern});
  return all;
}

void add_judging_flags(CLI::App& command, JudgingOptions& options, Invocation& invocation) {
  add_repeated(command, "--bound", options.bounds, "Allow these keys this relative error")->type_name("PATTERN=ERROR");
  add_repeated(command, "--ignore", options.ignored, "Leave these keys out")->type_name("PATTERN");
  add_git_bisect_flag(command, invocation);
  add_output_flags(command, options.outputs);
}

launch::Job job_to_judge(const JobOptions& job, const JudgingOptions& judging, const Invocation& invocation,
                         const report::Targets& targets, const Strings& captures) {
  for (const std::string& word : invocation.user_command) targets.spare(word, "a file of your command");
  for (const std::string& name : captures) targets.keep_out_of(Path(job.out) / name);
  launch::Job checked = job.job(invocation);
  judging.overrides();
  return checked;
}

report::Run run_of(const capture::Capture& capture, diagnose::Judgement judgement) {
  const auto first = capture.first_step();
  if (first->first().unrecorded) return {.layout = "job", .judgement = std::move(judgement)};
  return {.layout = first->mesh().describe(),
          .precision = std::string(name_of(noise::compute_dtype(*first))),
          .judgement = std::move(judgement)};
}

report::Report report_of(report::Run run, const Invocation& invocation, const std::string& name) {
  return {.name = name.empty() ? run.captures["candidate"] : name,
          .verdict = run.judgement.verdict,
          .runs = {std::move(run)},
          .versions = report::base_versions(),
          .command = repeatable_command(invocation)};
}

int publish_run(report::Run run, const JudgingOptions& options, const Invocation& invocation, const std::string& name) {
  const report::Report result = report_of(std::move(run), invocation, name);
  report::publish(result, options.outputs);
  return report::exit_code(result.verdict);
}

}  // namespace gradparity::cli
