#include "harness/launch/nodes.h"

#include <fmt/ranges.h>
#include <thread>

#include "harness/core/json.h"
#include "harness/core/launcher.h"

namespace gradparity::launch {

namespace fs = std::filesystem;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Nodes::Start, part, environment, view)

bool is_share_of_a_job(const Strings& command) {
  if (const auto launcher = find_launcher(); launcher && launcher->processes > 1) return true;
  const char* variable = std::getenv("PET_NNODES");  // which torchrun takes for its flag
  std::string count = variable != nullptr ? variable : "1";
  const Strings words = split(fmt::format("{}", fmt::join(command, " ")), ' ');  // also those inside `sh -c`
  for (auto word = words.begin(); word != words.end() && !word->ends_with(".py"); ++word) {
    if (matches_any({"srun", "mpirun", "mpiexec"}, Path(*word).filename().string())) return false;
    const Strings parts = split(*word, '=');
    if (matches_any({"--nnodes", "--num?machines"}, parts[0]))
      count = parts.size() > 1 ? parts[1] : word + 1 != words.end() ? word[1] : count;
  }
  return count != "1" && count != "1:1";
}

Nodes::Nodes(const isolation::ScratchFolder& scratch) : scratch_(scratch), folder_(Path(scratch.path()) / "nodes") {
  const auto launcher = find_launcher();
  const bool is_first = !launcher || launcher->index.value_or(0) == 0;
  leads_ = is_first && !fs::exists(folder_) && scratch.claim(false);
  if (leads_) fs::create_directory(folder_);
}

Path Nodes::file(std::string_view what) const { return folder_ / fmt::format("{}-{}", what, starts_); }

void Nodes::announce(const Start& start) {
  ++starts_;
  write_file(file("start"), {dump(start)});
}

void Nodes::stop() const { write_file(file("stop"), {}); }

void Nodes::conclude(int exit_code) const { write_file(folder_ / "exit", {std::to_string(exit_code)}); }

std::optional<Nodes::Start> Nodes::next(const std::function<bool()>& gives_up) {
  constexpr std::chrono::minutes kPatience{10};  // for a leader that may have ended before it could claim the folder
  const auto since = std::chrono::steady_clock::now();
  for (++starts_; !fs::exists(file("start")); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    if (gives_up() || is_leader_gone()) return std::nullopt;
    if (!fs::exists(folder_) && std::chrono::steady_clock::now() > since + kPatience) return std::nullopt;
  }
  return parse_json(read_file(file("start"), 1 << 20), file("start").string()).get<Start>();
}

bool Nodes::is_stopped() const {
  std::error_code error;
  return fs::exists(file("stop"), error);
}

bool Nodes::is_leader_gone() const { return fs::exists(folder_) && scratch_.claim(true); }

std::optional<int> Nodes::exit_code() const {
  return fs::exists(folder_ / "exit") ? std::optional(std::stoi(read_file(folder_ / "exit", 16))) : std::nullopt;
}

}  // namespace gradparity::launch
