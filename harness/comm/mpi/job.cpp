#include "harness/comm/mpi/job.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <unistd.h>

#include "harness/comm/mpi/link.h"
#include "harness/comm/watchdog.h"
#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::comm {
namespace mpi {
namespace {

using nlohmann::json;

constexpr const char* kExit = "exit";
constexpr double kStartUp = 5;  // seconds by which healthy processes may differ in loading their libraries

// Before MPI has started, a rank can be named only if it is stopped and shares our launcher process.
std::vector<int> stopped_siblings() {
  std::vector<int> ranks;
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", getppid()));
  for (std::string id; children >> id;) {
    std::string stat;
    std::getline(std::ifstream("/proc/" + id + "/stat"), stat);
    if (stat.find(") T ") == std::string::npos) continue;
    std::ifstream environment("/proc/" + id + "/environ");
    for (std::string entry; std::getline(environment, entry, '\0');) {
      if (entry.starts_with("PMIX_RANK=")) ranks.push_back(std::stoi(entry.substr(entry.find('=') + 1)));
    }
  }
  std::ranges::sort(ranks);
  return ranks;
}

Membership* joined = nullptr;  // never destroyed: other threads may outlive main

}  // namespace

Membership::Membership(const WorldOptions& options) { watcher_.emplace(link_, options); }

Membership& Membership::join(const WorldOptions& options) {
  if (joined != nullptr) {
    if (!joined->watcher_) throw Unavailable("the MPI job has already finished");
    return *joined;
  }
  // There are no heartbeats yet. The leader speaks first, and the next process if it is the leader that is missing.
  const double patience = options.timeout.count() + kStartUp + 2 * std::min(launcher_rank().value_or(0), 2);
  const Deadline deadline(patience, [&] {
    Failure failure{Failure::Kind::timeout, stopped_siblings(),
                    fmt::format("not every process joined the MPI job within {:g} s", patience)};
    if (!failure.culprits.empty()) failure.message += "; stopped: " + list_ranks(failure.culprits);
    std::_Exit(report_fatal(options, failure));
  });
  const StartGuard guard(options);
  joined = new Membership({.timeout = options.timeout});
  std::atexit([] { joined->finish(kParity, ""); });
  return *joined;
}

json Membership::gather(const std::string& step, const json& note) {
  if (link_.process() != 0) {
    link_.send(0, Channel::meeting, json::array({step, note}));
    return link_.receive(Channel::meeting).body;
  }
  json all = json::array({json::array({step, note})});
  for (int p = 1; p < link_.processes(); ++p) {
    Message message = link_.receive(Channel::meeting);
    all[message.from] = std::move(message.body);
  }
  for (int p = 1; p < link_.processes(); ++p) link_.send(p, Channel::meeting, all);
  return all;
}

json Membership::meet(const std::string& step, const json& note) {
  json notes = json::array();
  for (const json& other : gather(step, note)) {
    const auto theirs = other[0].get<std::string>();
    if (theirs == kExit) {
      const auto why = other[1][1].get<std::string>();
      throw Unavailable("rank {} left the job early{}{}", notes.size(), why.empty() ? "" : ": ", why);
    }
    if (theirs != step) {
      throw Unavailable("rank {} is about to {}, but rank {} to {}. Give every process the same arguments and files",
                        link_.process(), step, notes.size(), theirs);
    }
    notes.push_back(other[1]);
  }
  return notes;
}

int Membership::finish(int code, const std::string& why) {
  if (!watcher_) return code;
  std::cout.flush();
  std::fflush(nullptr);
  json all;
  do {
    all = gather(kExit, json::array({code, why}));
  } while (!std::ranges::all_of(all, [](const json& other) { return other[0] == kExit; }));
  code = all[0][1][0].get<int>();
  if (code == kParity) {
    for (const json& other : all) code = std::max(code, other[1][0].get<int>());
  }
  watcher_.reset();
  const Deadline deadline(10, [] {
    std::_Exit(report_fatal({}, {Failure::Kind::timeout, {}, "a process froze as the MPI job was ending"}));
  });
  link_.close();
  return code;
}

}  // namespace mpi

int finish_job(int code, const std::string& why) {
  if (mpi::joined != nullptr) return mpi::joined->finish(code, why);
  if (!launcher_rank()) return code;
  // A higher code says "no verdict" too, in the words of `git bisect`.
  const auto on_fatal = [code](const Failure& failure) { return std::max(code, report_fatal({}, failure)); };
  return mpi::Membership::join({.on_fatal = on_fatal}).finish(code, why);
}

}  // namespace gradparity::comm
