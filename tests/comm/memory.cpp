#include "harness/comm/memory.h"

#include <fstream>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/comm/harness.h"

namespace gradparity::comm::test {
namespace {

// A made-up /proc and /sys, on a machine with 1,024,000 bytes free.
struct Machine {
  Path root = std::filesystem::temp_directory_path() / fmt::format("gradparity-memory-{}", getpid());
  Machine() { put("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 1000 kB\n"); }
  ~Machine() { std::filesystem::remove_all(root); }
  void put(const Path& file, const std::string& text) const {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }
};

TEST_CASE_METHOD(Machine, "without limits, the free memory is shared among a node's processes", "[threads]") {
  CHECK(available_memory(1, root).bytes == 1024000);
  CHECK(available_memory(4, root).bytes == 256000);
  CHECK(available_memory(1, root / "nothing").bytes == UINT64_MAX);
}

TEST_CASE_METHOD(Machine, "a v2 limit above the process's own cgroup counts, and page cache is free", "[threads]") {
  put("proc/self/cgroup", "1:name=systemd:/other\n0::/pod/job\n");
  put("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  put("sys/fs/cgroup/pod/job/memory.max", "max\n");
  put("sys/fs/cgroup/pod/memory.max", "5000\n");
  put("sys/fs/cgroup/pod/memory.current", "3000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 2500\ninactive_file 400\nactive_file 100\n");
  CHECK(available_memory(1, root).bytes == 2500);
  CHECK(available_memory(2, root).limit == "the container's memory limit");
}

TEST_CASE_METHOD(Machine, "a v1 limit counts where the container sees only its own cgroup", "[threads]") {
  put("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n");
  put("proc/self/mountinfo", "40 36 0:36 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 400\n");
  CHECK(available_memory(1, root).bytes == 2400);
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  CHECK(available_memory(1, root).bytes == 0);
}

TEST_CASE_METHOD(Machine, "the limit on address space counts, less what is mapped", "[threads]") {
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_AS, &before) == 0);
  const rlimit limit{std::min<rlim_t>(before.rlim_max, rlim_t{1} << 50U) / 1024 * 1024, before.rlim_max};
  put("proc/self/status", fmt::format("Name: x\nVmSize: {} kB\n", limit.rlim_cur / 1024 - 3));
  REQUIRE(setrlimit(RLIMIT_AS, &limit) == 0);
  const MemoryRoom room = available_memory(2, root);
  setrlimit(RLIMIT_AS, &before);
  CHECK(room.bytes == 3072);
  CHECK(room.limit == "the limit on address space (ulimit -v)");
}

}  // namespace
}  // namespace gradparity::comm::test
