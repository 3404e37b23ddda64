#include "harness/cli/commands.h"
#include "harness/launch/out_folder.h"

namespace gradparity::cli {
namespace {

struct RecordOptions : JobOptions {
  bool overwrite = false;
};

int record(const RecordOptions& options, const Invocation& invocation) {
  launch::Job job = options.job(invocation);
  job.recording.keeps_pins = job.recording.other_command = true;
  launch::Runner runner(options.out, "--out", launch::Sharing::with_other_nodes);
  launch::check_room_for_capture(options.out, options.overwrite);
  const launch::RecordedRun outcome = launch::record_job(runner, job);
  if (outcome.problem) {
    launch::show_output(job, outcome);
    throw Unavailable("{}", outcome.problem->text);
  }
  runner.scratch().in_turn([&] { launch::add_capture(outcome.capture, options.out, options.overwrite); });
  launch::say(launch::describe_protection(outcome.protection));
  report::print(
      fmt::format("recorded into {0}; compare a later job with it by `gradparity check --baseline {0} -- COMMAND`\n",
                  printable(options.out)));
  return kParity;
}

}  // namespace

void add_record(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("record", "Record the first steps of the training command after --");
  const auto options = std::make_shared<RecordOptions>();
  add_path(command, "--out", options->out, "The capture's folder")->type_name("DIR")->required();
  command.add_flag("--overwrite", options->overwrite, "Replace an earlier capture there");
  add_job_flags(command, *options);
  on_command(command, invocation, [options, &invocation] { return record(*options, invocation); });
}

}  // namespace gradparity::cli
