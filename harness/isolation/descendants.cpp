#include "harness/isolation/descendants.h"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <unistd.h>
#include <vector>

namespace gradparity::isolation {

void signal_descendants(int signal) {
  std::multimap<int, int> children;
  std::error_code error;
  for (std::filesystem::directory_iterator item("/proc", error); item != end(item); item.increment(error)) {
    std::string line;
    int id = 0, parent = 0;
    char state = 0;
    // The name of a process, in brackets, may hold any character.
    if (std::istringstream(item->path().filename()) >> id &&
        std::getline(std::ifstream(item->path() / "stat"), line, '\0') &&
        std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent)
      children.emplace(parent, id);
  }
  std::vector<int> found{getpid()};
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (auto [child, end] = children.equal_range(found[i]); child != end; ++child) {
      kill(child->second, signal);
      found.push_back(child->second);
    }
  }
}

}  // namespace gradparity::isolation
