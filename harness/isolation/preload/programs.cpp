// Starting a program, which may be one that the job has made.

#include <alloca.h>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>

#include "harness/isolation/preload/client.h"
#include "harness/isolation/protection.h"
#include "harness/isolation/wire.h"

namespace gradparity::isolation {
namespace {

// Without these a program would see the real files, and be refused every write.
constexpr const char* kNeeded[] = {"LD_PRELOAD", kSocketVariable, kMarksVariable};
char* needed_entries[sizeof kNeeded / sizeof kNeeded[0]];

char* entry_of(const char* name, char** variables) {
  const std::size_t size = std::strlen(name);
  for (; variables != nullptr && *variables != nullptr; ++variables) {
    if (std::strncmp(*variables, name, size) == 0 && (*variables)[size] == '=') return *variables;
  }
  return nullptr;
}

__attribute__((constructor)) void on_load(int /*count*/, char** arguments, char** variables) {
  char** next = needed_entries;
  for (const char* name : kNeeded) {
    const char* entry = entry_of(name, variables);
    if (entry != nullptr && own_protection() == Protection::diverted) *next++ = strdup(entry);
  }
  // The C library has ways to start a program that the supervisor has not seen.
  if (Decision(call_of(SYS_execve, "/proc/self/exe", arguments)).has_failed() && errno == EPERM) _exit(126);
  errno = 0;
}

// Calls `start` with an environment that has ours, even if the job gives a new one.
long with_needed_variables(char** variables, const auto& start) {
  if (entry_of(kSocketVariable, variables) != nullptr) return start(variables);
  std::size_t count = 0;
  while (variables != nullptr && variables[count] != nullptr) ++count;
  auto* all = static_cast<char**>(alloca(sizeof needed_entries + (count + 1) * sizeof(char*)));
  for (std::size_t i = 0; i < count; ++i) all[i] = variables[i];
  for (char* entry : needed_entries) {
    if (entry != nullptr) all[count++] = entry;
  }
  all[count] = nullptr;
  return start(all);
}

struct OnPath {
  explicit OnPath(const char* name) {
    const char* folders = std::getenv("PATH");
    for (folders = folders != nullptr ? folders : "/bin:/usr/bin"; std::strchr(name, '/') == nullptr; ++folders) {
      const int size = static_cast<int>(std::strcspn(folders, ":"));
      std::snprintf(path, sizeof path, "%.*s%s%s", size, folders, size == 0 ? "./" : "/", name);
      if (in_view(SYS_faccessat, kHere, &path[0], X_OK) == 0) return;
      folders += size;
      if (*folders == '\0') break;
    }
    std::snprintf(path, sizeof path, "%s", std::strchr(name, '/') != nullptr ? name : "");
  }

  char path[PATH_MAX];  // empty if there is no such program
};

}  // namespace

GRADPARITY_REPLACE(long, execve, (const char* path, char** arguments, char** variables)) {
  return with_needed_variables(variables, [&](char** all) { return in_view(SYS_execve, path, arguments, all); });
}

GRADPARITY_REPLACE(long, execv, (const char* path, char** arguments)) {
  return replaced_execve(path, arguments, environ);
}

// The original runs a script that names no interpreter.
GRADPARITY_REPLACE(long, execvp, (const char* name, char** arguments)) {
  replaced_execv(OnPath(name).path, arguments);
  return errno == ENOEXEC ? GRADPARITY_ORIGINAL(execvp)(name, arguments) : -1;
}

GRADPARITY_REPLACE(long, posix_spawn,
                   (Word child, const char* path, Word actions, Word settings, char** arguments, char** variables)) {
  const Decision decision(call_of(SYS_execve, path, arguments));
  if (decision.has_failed()) return errno;
  return with_needed_variables(variables, [&](char** all) {
    return GRADPARITY_ORIGINAL(posix_spawn)(child, decision.argument(0), actions, settings,
                                            decision.argument<char**>(1), all);
  });
}

GRADPARITY_REPLACE(long, posix_spawnp,
                   (Word child, const char* name, Word actions, Word settings, char** arguments, char** variables)) {
  return replaced_posix_spawn(child, OnPath(name).path, actions, settings, arguments, variables);
}

}  // namespace gradparity::isolation
