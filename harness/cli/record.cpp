#include "harness/cli/launch/flags.h"

namespace gradparity::cli {
namespace {

struct RecordOptions : launch::JobOptions {
  bool overwrite = false;
};

bool holds_a_capture(const Path& folder) {
  std::error_code error;
  return std::ranges::any_of(std::filesystem::directory_iterator(folder, error), [](const auto& item) {
    return item.path().extension() == ".safetensors" && item.path().filename().string().starts_with("step");
  });
}

int record(const RecordOptions& options, const Invocation& invocation) {
  launch::Job job = options.job(invocation, options.out);
  job.settings["overwrite"] = options.overwrite;
  if (!options.overwrite && holds_a_capture(options.out))
    throw InputError("--out {}: holds an earlier capture; name another folder, or give --overwrite", options.out);
  const launch::Outcome outcome = launch::Launcher(options.out).run(job);
  if (!outcome.problem.empty()) {
    launch::show_output(job, outcome);
    throw Unavailable("{}", outcome.problem);
  }
  for (const std::string& note : outcome.notes) launch::say(note);
  report::print(fmt::format("recorded into {0}; judge it with `gradparity inspect {0}`\n", printable(options.out)));
  return kParity;
}

}  // namespace

void add_record(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("record", "Record the first steps of the training command after --");
  const auto options = std::make_shared<RecordOptions>();
  add_path(command, "--out", options->out, "The capture's folder")->type_name("DIR")->required();
  command.add_flag("--overwrite", options->overwrite, "Replace an earlier capture there");
  launch::add_job_flags(command, *options);
  on_command(command, invocation, [options, &invocation] { return record(*options, invocation); });
}

}  // namespace gradparity::cli
