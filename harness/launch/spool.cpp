#include "harness/launch/spool.h"

#include <fstream>

#include "harness/capture/capture.h"
#include "harness/core/json.h"
#include "harness/isolation/protection.h"
#include "harness/launch/job.h"

namespace gradparity::launch {
namespace {

namespace fs = std::filesystem;

// Of a model that some ranks train alone, no step ever becomes whole.
constexpr std::size_t kMostWaitingSteps = 64;

bool ends_a_sample(const Path& run, Index step) {
  return fs::exists(run / "sampled") && read_file(run / "sampled", 64) == std::to_string(step);
}

}  // namespace

Spool::Spool(Path folder, std::optional<Index> every, const std::map<std::string, std::string>& roles)
    : folder_(std::move(folder)) {
  for (const char* name : {"status", "steps"}) fs::create_directory(folder_ / name);
  write_file(folder_ / "watch.json", {dump({{"every", every ? Json(*every) : Json()}, {"roles", roles}})});
}

std::map<std::string, std::string> Spool::environment() const {
  return {{"GRADPARITY_WATCH", folder_},
          {isolation::kProgramVariable, isolation::own_program()},
          {"PYTHONPATH", python_path()}};
}

std::optional<Path> Spool::next_sample(bool job_has_ended) {
  // Each run has a folder whose name begins with its number of ranks.
  for (const auto& run : fs::directory_iterator(folder_ / "steps")) {
    const std::size_t ranks = std::stoul(run.path().filename());
    auto steps = capture::files_by_step(run.path());
    const auto is_whole = [&](const auto& step) { return step.second.size() == ranks; };
    // A rank writes its steps in order, so one that is followed by a whole one will not be completed.
    const auto first = std::ranges::find_if(steps, is_whole);
    const auto is_lost = [&] { return first != steps.end() || job_has_ended || steps.size() > kMostWaitingSteps; };
    while (steps.begin() != first && is_lost()) {
      if (steps.begin()->second.size() != capture::files_by_step(run.path())[steps.begin()->first].size())
        return next_sample(job_has_ended);  // the listing missed a file that came while it was read
      for (const Path& file : steps.begin()->second) fs::remove(file);
      steps.erase(steps.begin());
      ++partial_steps_;
    }
    if (first == steps.end()) continue;
    const auto second = std::find_if(std::next(first), steps.end(), is_whole);
    if (second == steps.end() && !job_has_ended && !ends_a_sample(run.path(), first->first)) continue;

    const Path sample = folder_ / "sample";
    fs::remove_all(sample);
    fs::create_directory(sample);
    const bool is_pair = second != steps.end() && second->first == first->first + 1;
    for (auto step = first; step != std::next(is_pair ? second : first); ++step) {
      for (const Path& file : step->second) fs::rename(file, sample / file.filename());
    }
    return sample;
  }
  return std::nullopt;
}

Index Spool::steps_taken() const {
  Index steps = 0;
  std::ifstream(folder_ / "taken") >> steps;
  return steps;
}

std::string Spool::failure() const {
  for (const auto& status : fs::directory_iterator(folder_ / "status")) {
    const std::string text = read_file(status.path(), 1 << 20);
    if (text != "watching") return text.empty() ? "a rank could not write to --out, as on a full disk" : text;
  }
  return "";
}

bool Spool::has_processes() const { return !fs::is_empty(folder_ / "status"); }

}  // namespace gradparity::launch
