#include <fcntl.h>
#include <filesystem>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include "harness/isolation/call_table.h"
#include "harness/isolation/job_start.h"
#include "harness/isolation/posix.h"

namespace gradparity::isolation {
namespace {

// Landlock's interface, which the headers that a wheel is built with are too old to have.
constexpr long kCreateRuleset = 444, kAddRule = 445, kRestrictSelf = 446;
constexpr std::uint64_t kWriteFile = 1 << 1, kRemoveOrMake = 0x1ff0, kRefer = 1 << 13, kTruncate = 1 << 14;
struct __attribute__((packed)) PathRule {
  std::uint64_t allowed;
  std::int32_t descriptor;
};

long landlock_version() { return syscall(kCreateRuleset, nullptr, 0, 1); }

void forbid_writes(const Strings& writable) {
  const long version = landlock_version();
  if (version < 2) return;  // the first forbids every rename between folders
  const std::uint64_t all = kWriteFile | kRemoveOrMake | kRefer | (version >= 3 ? kTruncate : 0);
  const Descriptor rules(checked(syscall(kCreateRuleset, &all, sizeof all, 0)));
  const auto allow = [&](const std::string& path, std::uint64_t access) {
    const Descriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
    const PathRule rule{access & all, place};
    if (place >= 0) checked(syscall(kAddRule, static_cast<int>(rules), 1, &rule, 0));
  };
  for (const std::string& folder : writable) allow(folder, all);
  for (const char* folder : {"/proc", "/sys"}) allow(folder, kWriteFile | kTruncate);
  // A rule on /dev itself would cover /dev/shm.
  for (const auto& item : std::filesystem::directory_iterator("/dev")) {
    const mode_t type = type_of(item.path());
    if (type == S_IFCHR || (type == S_IFDIR && item.path() != "/dev/shm")) allow(item.path(), kWriteFile);
  }
  checked(syscall(kRestrictSelf, static_cast<int>(rules), 0));
}

class Filter {
 public:
  Filter() {
#if defined(__x86_64__)
    constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#elif defined(__aarch64__)
    constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif
    load(offsetof(seccomp_data, arch));
    jump(BPF_JEQ, kArchitecture, 1, 0);
    give(SECCOMP_RET_ERRNO | ENOSYS);
    load(offsetof(seccomp_data, nr));
    jump(BPF_JGT, kLastKnownCall, 0, 1);
    give(SECCOMP_RET_ERRNO | ENOSYS);
  }

  void add(long number, const Condition& condition, std::uint32_t verdict) {
    const bool always = condition.mask == 0;
    jump(BPF_JEQ, number, 0, always ? 1 : 5);
    if (always) return give(verdict);
    load(offsetof(seccomp_data, args) + condition.argument * sizeof(std::uint64_t));
    code_.push_back({BPF_ALU | BPF_AND | BPF_K, 0, 0, condition.mask});
    jump(BPF_JEQ, condition.value, condition.equal ? 0 : 1, condition.equal ? 1 : 0);
    give(verdict);
    load(offsetof(seccomp_data, nr));
  }

  void install() {
    give(SECCOMP_RET_ALLOW);
    const sock_fprog program{static_cast<unsigned short>(code_.size()), code_.data()};
    // Some kernels otherwise slow a filtered process down, against attacks from within it.
    constexpr unsigned kKeepSpeculation = 4;
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, kKeepSpeculation, &program) != 0)
      checked(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
  }

 private:
  void load(std::uint32_t offset) { code_.push_back({BPF_LD | BPF_W | BPF_ABS, 0, 0, offset}); }
  void give(std::uint32_t verdict) { code_.push_back({BPF_RET | BPF_K, 0, 0, verdict}); }
  void jump(std::uint16_t test, std::uint32_t value, std::uint8_t if_true, std::uint8_t if_false) {
    code_.push_back({static_cast<std::uint16_t>(BPF_JMP | test | BPF_K), if_true, if_false, value});
  }

  std::vector<sock_filter> code_;
};

void filter_calls(Protection protection) {
  constexpr Condition kHasPassword{5, ~0U, kPassword}, kLacksPassword{5, ~0U, kPassword, false};
  Filter filter;
  filter.add(SYS_close, {0, ~0U, kPassword}, SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(protection));
  if (protection == Protection::private_view) {
    // The preloaded library lets through the lookups that the view does not change.
    filter.add(SYS_openat, {2, kWritingFlags, 0, false}, SECCOMP_RET_TRACE);
    for (const long lookup : {SYS_openat, SYS_newfstatat, SYS_faccessat, SYS_readlinkat, SYS_getcwd})
      filter.add(lookup, kHasPassword, SECCOMP_RET_ALLOW);
  }
  for (const CallRule& rule : call_rules()) {
    if (rule.action == Action::absent) {
      filter.add(rule.number, {}, SECCOMP_RET_ERRNO | ENOSYS);
    } else if (protection == Protection::private_view) {
      filter.add(rule.number, rule.only_if, SECCOMP_RET_TRACE);
    } else if (rule.action == Action::change || rule.action == Action::remount) {  // beyond Landlock
      filter.add(rule.number, rule.only_if.mask != 0 ? rule.only_if : kLacksPassword, SECCOMP_RET_ERRNO | EPERM);
    }
  }
  filter.install();
}

}  // namespace

bool can_forbid_writes() { return landlock_version() >= 3; }

void confine(Protection protection, const Strings& writable) {
  checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  forbid_writes(writable);
  filter_calls(protection);
}

}  // namespace gradparity::isolation
