#include <sstream>

#include "harness/capture/capture.h"
#include "harness/core/error.h"
#include "harness/run/commands.h"
#include "harness/scenario/layout.h"
#include "reference/checkpoint.h"

namespace gradparity::run {
namespace {

// The engine has always written "LAYOUT PRECISION seed N" as the run, where the recorder writes a random id.
bool names_own_run(const capture::Record& record) {
  std::istringstream words(record.run.value_or(""));
  std::string layout, precision, label;
  Index seed = 0;
  if (!(words >> layout >> precision >> label >> seed) || !words.eof() || label != "seed") return false;
  return scenario::Layout::parse(layout).mesh().describe() == record.mesh.describe();
}

bool is_own(const Path& file) {
  try {
    return names_own_run(capture::read_record(capture::read_safetensors(file), file.string()));
  } catch (const InputError&) {
    return false;  // what cannot be read cannot be shown to be ours
  }
}

}  // namespace

void spare_inputs(const report::Targets& targets, const scenario::Scenario& scenario) {
  targets.spare(scenario.source, "the scenario");
  targets.spare(scenario.data.file, "the token ids");
  if (!scenario.model.contains("checkpoint")) return;
  for (const Path& file : reference::Checkpoint({scenario.model, scenario.where()}, {}).files()) {
    targets.spare(file, "a file of the checkpoint");
  }
}

void check_own_capture(const Path& folder) {
  capture::check_replaceable(folder);
  std::error_code error;
  for (const auto& item : std::filesystem::directory_iterator(folder, error)) {
    if (is_own(item.path())) continue;
    throw InputError(
        "--capture: {} is damaged or was not written by `gradparity run`, so its capture is not replaced; choose "
        "another folder, or move {} away",
        item.path().string(), folder.string());
  }
}

}  // namespace gradparity::run
