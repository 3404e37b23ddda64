#include <cmath>

#include "harness/cli/commands.h"
#include "harness/diagnose/judge.h"
#include "harness/noise/rounding.h"
#include "harness/report/targets.h"

namespace gradparity::cli {
namespace {

using capture::Capture;

struct DiffOptions {
  std::string reference, candidate, truth, repeat;
  Strings bounds, ignored;
  report::Outputs outputs;
};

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

std::optional<Capture> open_if_given(const std::string& folder) {
  return folder.empty() ? std::nullopt : std::optional(Capture::open(folder));
}

int diff(const DiffOptions& options, const Invocation& invocation) {
  report::check(options.outputs);
  const report::Targets targets(options.outputs);
  targets.spare_capture(options.reference, "the reference");
  targets.spare_capture(options.candidate, "the candidate");
  targets.spare_capture(options.truth, "the truth");
  targets.spare_capture(options.repeat, "the repeat");
  diagnose::JudgeOptions how;
  for (const std::string& text : options.bounds) how.overrides.push_back(parse_bound(text));
  for (const std::string& pattern : options.ignored) how.overrides.push_back({pattern});
  const Capture reference = Capture::open(options.reference), candidate = Capture::open(options.candidate);
  const auto truth = open_if_given(options.truth), repeat = open_if_given(options.repeat);
  how.truth = truth ? &*truth : nullptr;
  how.repeat = repeat ? &*repeat : nullptr;

  const auto first = candidate.step(candidate.steps().front());
  report::Run run{.layout = first->mesh().describe(),
                  .precision = std::string(name_of(noise::compute_dtype(*first))),
                  .judgement = diagnose::judge(reference, candidate, how),
                  .captures = {{"reference", options.reference}, {"candidate", options.candidate}}};
  if (truth) run.captures["truth"] = options.truth;
  if (repeat) run.captures["repeat"] = options.repeat;
  if (std::error_code error; std::filesystem::equivalent(options.reference, options.candidate, error)) {
    run.judgement.notes.emplace_back("the reference and the candidate are the same folder");
  }
  const report::Report result{.name = options.candidate,
                              .verdict = run.judgement.verdict,
                              .runs = {std::move(run)},
                              .versions = report::base_versions(),
                              .command = repeatable_command(invocation)};
  report::publish(result, options.outputs);
  return report::exit_code(result.verdict);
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
  add_repeated(command, "--bound", options->bounds, "Allow these keys this relative error")->type_name("PATTERN=ERROR");
  add_repeated(command, "--ignore", options->ignored, "Leave these keys out")->type_name("PATTERN");
  add_git_bisect_flag(command, invocation);
  add_output_flags(command, options->outputs);
  on_command(command, invocation, [options, &invocation] { return diff(*options, invocation); });
}

}  // namespace gradparity::cli
