#include "harness/cli/commands.h"
#include "harness/diagnose/judge.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {
namespace {

using capture::Capture;

struct DiffOptions : JudgingOptions {
  std::string reference, candidate, truth, repeat;
  Index offset = 0;
};

std::optional<Capture> open_if_given(const std::string& folder) {
  return folder.empty() ? std::nullopt : std::optional(Capture::open(folder));
}

int diff(const DiffOptions& options, const Invocation& invocation) {
  const report::Targets targets(options.outputs);
  targets.spare_capture(options.reference, "the reference");
  targets.spare_capture(options.candidate, "the candidate");
  targets.spare_capture(options.truth, "the truth");
  targets.spare_capture(options.repeat, "the repeat");
  diagnose::JudgeOptions how{.overrides = options.overrides()};
  const Capture reference = Capture::open(options.reference), stored = Capture::open(options.candidate);
  const Capture candidate = options.offset == 0 ? stored : capture::shifted(stored, options.offset);
  if (candidate.steps().empty())
    throw InputError("--offset {}: the candidate has only {}", options.offset, list_steps(stored.steps()));
  const auto truth = open_if_given(options.truth), repeat = open_if_given(options.repeat);
  how.truth = truth ? &*truth : nullptr;
  how.repeat = repeat ? &*repeat : nullptr;

  report::Run run = run_of(candidate, diagnose::judge(reference, candidate, how));
  run.captures = {{"reference", options.reference}, {"candidate", options.candidate}};
  if (truth) run.captures["truth"] = options.truth;
  if (repeat) run.captures["repeat"] = options.repeat;
  if (std::error_code error; std::filesystem::equivalent(options.reference, options.candidate, error)) {
    run.judgement.notes.emplace_back("the reference and the candidate are the same folder");
  }
  return publish_run(std::move(run), options, invocation);
}

}  // namespace

void add_diff(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("diff", "Judge one capture against another, and name the cause");
  const auto options = std::make_shared<DiffOptions>();
  add_path(command, "REFERENCE", options->reference, "The capture that is taken to be right")->required();
  add_path(command, "CANDIDATE", options->candidate, "The capture to judge")->required();
  add_path(command, "--truth", options->truth, "The reference in fp64 or fp32: it makes the bounds measured")
      ->type_name("DIR");
  add_path(command, "--repeat", options->repeat, "The reference once more, where kernels are not deterministic")
      ->type_name("DIR");
  add_offset(command, options->offset);
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return diff(*options, invocation); });
}

}  // namespace gradparity::cli
