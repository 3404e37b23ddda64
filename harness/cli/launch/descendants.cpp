#include "harness/cli/launch/descendants.h"

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

namespace gradparity::cli::launch {
namespace {

struct Process {
  int id = 0;
  bool alive = false;
};

// Parents come first.
std::vector<Process> descendants_but(const std::set<int>& strangers) {
  std::multimap<int, Process> by_parent;
  std::error_code error;
  for (const auto& item : std::filesystem::directory_iterator("/proc", error)) {
    std::string line;
    int id = 0, parent = 0;
    char state = 0;
    if (!std::getline(std::ifstream(item.path() / "stat"), line) || !(std::istringstream(line) >> id)) continue;
    const bool is_own_folder = item.path().filename() == std::to_string(id);
    if (is_own_folder && std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent &&
        !strangers.contains(id))
      by_parent.emplace(parent, Process{id, state != 'Z'});
  }
  std::vector<Process> found{{getpid()}};
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (auto [child, end] = by_parent.equal_range(found[i].id); child != end; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

}  // namespace

Descendants::Descendants() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // orphans then stay below us
  for (const Process& process : descendants_but({})) strangers_.insert(process.id);
}

void Descendants::kill() const {
  // One that is stuck in a driver may take a while, or for ever.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  for (bool any = true; any && std::chrono::steady_clock::now() < deadline;) {
    any = false;
    for (const Process& process : descendants_but(strangers_)) {
      const bool signalled = ::kill(process.id, SIGKILL) == 0;
      any = any || (signalled && process.alive);
    }
    if (any) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void Descendants::kill_and_reap() const {
  kill();
  // A process counts as dead before its other threads are, and only then can it be reaped and its children be ours.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  for (bool any = true; any && std::chrono::steady_clock::now() < deadline;) {
    any = false;
    for (const Process& process : descendants_but(strangers_)) any |= waitpid(process.id, nullptr, WNOHANG) <= 0;
    if (any) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace gradparity::cli::launch
