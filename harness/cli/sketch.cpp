#include "harness/capture/sketch.h"

#include "harness/cli/commands.h"
#include "harness/report/terminal.h"

namespace gradparity::cli {
namespace {

namespace fs = std::filesystem;

struct SketchOptions {
  std::string capture, out;
};

double bytes_in(const Path& folder) {
  double bytes = 0;
  for (const auto& item : fs::directory_iterator(folder)) bytes += item.is_regular_file() ? item.file_size() : 0;
  return bytes;
}

int sketch(const SketchOptions& options) {
  const auto whole = capture::Capture::open(options.capture);
  // A sketch cannot give the values back, so it never takes the place of anything.
  if (std::error_code error;
      fs::exists(options.out, error) && !(fs::is_directory(options.out) && fs::is_empty(options.out))) {
    throw InputError("{}: is there already; name a new or empty folder for the sketches", options.out);
  }
  std::vector<capture::Record> records;
  for (Index number : whole.steps()) {
    const auto step = whole.step(number);
    for (const capture::Record& record : step->records()) records.push_back(capture::sketched(record));
  }
  capture::Capture::of(std::move(records)).write(options.out);
  for (const Path& file : capture::files_in(capture::pins_folder(options.capture))) {
    fs::create_directory(capture::pins_folder(options.out));
    fs::copy_file(file, capture::pins_folder(options.out) / file.filename());
  }
  report::print(report::wrap("",
                             fmt::format("wrote {}: {}, from {}", options.out, in_bytes(bytes_in(options.out)),
                                         in_bytes(bytes_in(options.capture))),
                             2));
  return kParity;
}

}  // namespace

void add_sketch(CLI::App& app, Invocation& invocation) {
  CLI::App& command = *app.add_subcommand("sketch", "Copy a capture with sketches in place of its large tensors");
  const auto options = std::make_shared<SketchOptions>();
  add_path(command, "CAPTURE", options->capture, "A capture's folder")->required();
  add_path(command, "OUT", options->out, "A new or empty folder")->required();
  on_command(command, invocation, [options] { return sketch(*options); });
}

}  // namespace gradparity::cli
