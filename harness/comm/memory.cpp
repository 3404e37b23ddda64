#include "harness/comm/memory.h"

#include <fstream>
#include <optional>
#include <sstream>
#include <sys/resource.h>

namespace gradparity::comm {
namespace {

using Bytes = std::uint64_t;

// The number after the word `label`, or the file's first word. Nothing for "max" or a missing file.
std::optional<Bytes> number_in(const Path& file, const std::string& label = "") {
  std::ifstream in(file);
  for (std::string word; word != label && in >> word;) {
  }
  Bytes number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

Bytes minus(Bytes a, Bytes b) { return a > b ? a - b : 0; }
bool listed(const std::string& list, const std::string& item) {
  return ("," + list + ",").find("," + item + ",") != std::string::npos;
}

struct Hierarchy {
  const char *filesystem, *controller, *limit, *usage, *stat_prefix;
};
constexpr Hierarchy kV1{"cgroup", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"};
constexpr Hierarchy kV2{"cgroup2", "", "memory.max", "memory.current", ""};

std::optional<Path> own_cgroup(const Path& root, const Hierarchy& hierarchy) {
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, path);) {
    if (listed(controllers, hierarchy.controller)) return path;
  }
  return std::nullopt;
}

// This process's cgroup and those above it, as far as they are mounted.
std::vector<Path> cgroup_folders(const Path& root, const Hierarchy& hierarchy) {
  std::vector<Path> folders;
  const std::optional<Path> own = own_cgroup(root, hierarchy);
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; own && std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string word, top, place, filesystem, options;
    fields >> word >> word >> word >> top >> place;
    while (fields >> word && word != "-") {
    }
    fields >> filesystem >> word >> options;
    if (filesystem != hierarchy.filesystem || (&hierarchy == &kV1 && !listed(options, hierarchy.controller))) continue;
    folders.push_back(root / Path(place).relative_path());
    for (const Path& part : own->lexically_relative(top)) {
      if (part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

MemoryRoom available_memory(int sharers, const Path& root) {
  MemoryRoom room;
  const auto limit_to = [&](Bytes bytes, const char* limit) {
    if (bytes < room.bytes) room = {bytes, limit};
  };
  if (const auto free = number_in(root / "proc/meminfo", "MemAvailable:")) {
    limit_to(*free * 1024 / sharers, "the machine's free memory");
  }
  for (const Hierarchy* hierarchy : {&kV1, &kV2}) {
    for (const Path& folder : cgroup_folders(root, *hierarchy)) {
      const auto limit = number_in(folder / hierarchy->limit);
      if (!limit) continue;
      Bytes used = number_in(folder / hierarchy->usage).value_or(0);
      for (const std::string cache : {"inactive_file", "active_file"}) {
        used = minus(used, number_in(folder / "memory.stat", hierarchy->stat_prefix + cache).value_or(0));
      }
      limit_to(minus(*limit, used) / sharers, "the container's memory limit");
    }
  }
  const auto limit_by = [&](auto resource, const char* in_use, const char* name) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
    limit_to(minus(limit.rlim_cur, number_in(root / "proc/self/status", in_use).value_or(0) * 1024), name);
  };
  limit_by(RLIMIT_AS, "VmSize:", "the limit on address space (ulimit -v)");
  limit_by(RLIMIT_DATA, "VmData:", "the limit on data (ulimit -d)");
  return room;
}

}  // namespace gradparity::comm
