#include "harness/diagnose/inspect.h"

#include "harness/cli/commands.h"
#include "harness/core/text.h"
#include "harness/diagnose/judge.h"
#include "harness/noise/model.h"
#include "harness/report/outputs.h"
#include "harness/report/terminal.h"

namespace gradparity::cli {
namespace {

std::string describe_precision(const capture::Step& step) {
  const capture::Precision& intended = step.first().precision;
  Strings parts{fmt::format("compute {}{}", name_of(noise::compute_dtype(step)),
                            intended.compute ? "" : " (the gradients' dtype)")};
  for (const auto& [label, type] : {std::pair("reduce", intended.reduce), std::pair("master", intended.master),
                                    std::pair("accumulate", intended.accumulate), std::pair("floor", intended.floor)}) {
    if (type) parts.push_back(fmt::format("{} {}", label, name_of(*type)));
  }
  if (intended.tf32) parts.emplace_back("tf32");
  if (intended.float8) parts.emplace_back("float8");
  if (!intended.overrides.empty()) parts.push_back(counted(intended.overrides.size(), "override"));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string describe_mesh(const Mesh& mesh) {
  Strings axes;
  for (const Axis& axis : mesh.axes) {
    axes.push_back(
        fmt::format("{}={} ({}{})", axis.name, axis.size, name_of(axis.role), axis.experts ? ", experts" : ""));
  }
  return axes.empty() ? "none: one device" : fmt::format("{}", fmt::join(axes, ", "));
}

std::string table_of(const diagnose::StepSummary& step) {
  std::size_t width = 0;
  for (const auto& tensor : step.tensors) width = std::max(width, printable(tensor.key).size());
  width = std::min<std::size_t>(width, 44);
  std::string text =
      fmt::format("  {:<{}}  {:<13} {:<5} {:>8}  {}\n", "key", width, "shape", "dtype", "norm", "placement");
  for (const auto& tensor : step.tensors) {
    const std::string key = printable(tensor.key);
    if (key.size() > width) text += report::wrap("  ", key, 4);
    const std::string lead = fmt::format("  {:<{}}  {:<13} {:<5} {:>8}  ", key.size() > width ? "" : key, width,
                                         to_string(tensor.shape), name_of(tensor.dtype), scientific(tensor.norm));
    text += report::wrap(lead, tensor.placement, width + 34);
  }
  return text;
}

std::string contents_of(const std::string& folder, const capture::Capture& capture) {
  const auto steps = capture.steps();
  const auto first = capture.first_step();
  if (first->first().unrecorded) return "";  // it holds only the reason, which the verdict gives
  const auto line = [](std::string_view label, const std::string& value) {
    return report::wrap(fmt::format("{:<11}", label), value, 11);
  };
  std::string text = "\n" + line("capture", folder) + line("ranks", std::to_string(first->ranks())) +
                     line("mesh", describe_mesh(first->mesh())) +
                     line("steps", list_steps(steps).substr(list_steps(steps).find(' ') + 1)) +
                     line("precision", describe_precision(*first));
  Index bytes = 0;
  for (Index number : steps) {
    const auto step = capture.step(number);
    const diagnose::StepSummary summary = diagnose::summarize(*step);
    bytes += summary.bytes;
    std::string state = step->has_sketches() ? ", sketched" : "";
    if (!step->skipped().empty()) state += ", skipped by " + list_ranks(step->skipped());
    if (const auto ranks = step->aborted(); !ranks.empty())
      state += fmt::format(", aborted on {}: {}", list_ranks(ranks), *step->records()[ranks[0]].aborted);
    text += "\n" + line(fmt::format("step {}", number),
                        fmt::format("{}, {}, {}{}", counted(summary.tensors.size(), "key"),
                                    counted(summary.collectives, "collective"), in_bytes(summary.bytes), state));
    text += table_of(summary);
  }
  return text + "\n" + line("size", in_bytes(bytes));
}

struct InspectOptions : JudgingOptions {
  std::string folder;
  bool brief = false;
};

int inspect(const InspectOptions& options, const Invocation& invocation) {
  report::Targets(options.outputs).spare_capture(options.folder, "the capture");
  const auto overrides = options.overrides();
  const auto capture = capture::Capture::open(options.folder);
  report::Run run = run_of(capture, diagnose::judge(capture, overrides));
  run.captures = {{"candidate", options.folder}};
  const bool lists = options.outputs.verbose && !options.brief && !options.outputs.take_standard_output();
  // Read before any report is written, as it may find the capture damaged.
  const std::string contents = lists ? contents_of(options.folder, capture) : "";
  const int code = publish_run(std::move(run), options, invocation);
  report::print(contents);
  return code;
}

}  // namespace

void add_inspect(CLI::App& app, Invocation& invocation) {
  CLI::App& command =
      *app.add_subcommand("inspect", "Judge a capture with no reference; --verbose shows what it holds");
  const auto options = std::make_shared<InspectOptions>();
  add_path(command, "CAPTURE", options->folder, "A capture's folder")->required();
  command.add_flag("--brief", options->brief, "Leave the list of keys out of --verbose");
  add_judging_flags(command, *options, invocation);
  on_command(command, invocation, [options, &invocation] { return inspect(*options, invocation); });
}

}  // namespace gradparity::cli
