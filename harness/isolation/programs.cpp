#include <array>
#include <fmt/format.h>
#include <fstream>
#include <sstream>

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {
namespace {

const Strings kContainers{"docker", "nerdctl", "kubectl", "systemd-run"}, kQueues{"sbatch", "qsub", "bsub"},
    kRemoteShells{"ssh", "rsh", "pdsh"};

// A task of srun finds its view through the environment, and through files that a container would hide.
std::optional<std::string> why_srun_is_out_of_reach(const Strings& arguments) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    const std::string flag = *word == "--export" && word + 1 != arguments.end() ? "--export=" + word[1] : *word;
    if (flag.starts_with("--container-image") || flag.starts_with("--container="))
      return "it runs srun with a container, where its files cannot be protected; run gradparity inside the container";
    if (flag.starts_with("--export=") && !squeeze(flag).starts_with("--export=all"))
      return "it runs srun without its environment, so the tasks' files cannot be protected; give srun --export=ALL";
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_out_of_reach(std::string_view name, const std::function<Strings()>& arguments) {
  if (name == "srun") return why_srun_is_out_of_reach(arguments());
  const char* remedy = matches_any(kContainers, name)     ? "run gradparity inside the container"
                       : matches_any(kQueues, name)       ? "run gradparity inside the batch script"
                       : matches_any(kRemoteShells, name) ? "run `gradparity record` on each machine, or use srun"
                                                          : nullptr;
  if (remedy == nullptr) return std::nullopt;
  return fmt::format("it runs {}, which starts a process whose files cannot be protected; {}", name, remedy);
}

Strings interpreter_of(const std::string& file) {
  std::array<char, 256> start{};  // as much as the kernel reads
  std::ifstream(file).get(start.data(), start.size());
  if (start[0] != '#' || start[1] != '!') return {};
  std::istringstream line(start.data() + 2);
  std::string program, argument;
  std::getline(line >> program >> std::ws, argument);
  argument.erase(argument.find_last_not_of(" \t") + 1);
  return argument.empty() ? Strings{program} : Strings{program, argument};
}

}  // namespace gradparity::isolation
