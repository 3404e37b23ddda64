#include "harness/cli/commands.h"
#include "harness/core/files.h"
#include "harness/report/formats.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {

void add_report(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("report", "Show a saved JSON report, or convert it; exits as its verdict");
  const auto path = std::make_shared<std::string>();
  const auto outputs = std::make_shared<report::Outputs>();
  add_path(command, "REPORT", *path, "The file that --json wrote, or - for standard input")->required();
  add_output_flags(command, *outputs);
  on_command(command, invocation, [path, outputs] {
    constexpr std::size_t kLargestReport = std::size_t{512} << 20U;
    const std::string source = *path == "-" ? "/dev/stdin" : *path;
    report::Targets(*outputs).spare(source, "the report that is read");
    const report::Report saved = report::from_json(read_file(source, kLargestReport), source);
    report::publish(saved, *outputs);
    return report::exit_code(report::outcome_of(saved));
  });
}

}  // namespace gradparity::cli
