#include "harness/comm/mpi/watcher.h"

#include <fmt/format.h>

#include "harness/comm/mpi/wire.h"
#include "harness/comm/watchdog.h"
#include "harness/core/text.h"

namespace gradparity::comm::mpi {
namespace {

constexpr double kBeat = 0.2;            // seconds between heartbeats
constexpr double kLeastSilence = 2;      // a loaded machine can delay a healthy thread, whatever the time-out
constexpr double kDeputysHeadStart = 3;  // process 1 speaks for a frozen leader; the others only if it is frozen too

}  // namespace

Watcher::Watcher(Link& link, WorldOptions options)
    : link_(link), options_(std::move(options)), silence_(link.processes()), thread_([this] {
        if (const auto error = error_of([this] { watch(); })) {
          end_job(
              {Failure::Kind::error, {link_.process()}, fmt::format("rank {} failed: {}", link_.process(), *error)});
        }
      }) {}

Watcher::~Watcher() {
  stop_ = true;
  link_.wake(link_.process(), Listener::watcher);
  thread_.join();
}

void Watcher::configure(WorldOptions options) {
  const std::lock_guard lock(mutex_);
  options_ = std::move(options);
}

void Watcher::begin(const Mesh& mesh) {
  const std::lock_guard lock(mutex_);
  ++run_;
  if (link_.process() != 0) return;
  referee_.emplace(mesh, options_.timeout.count());
  link_.wake(0, Listener::watcher);
}

void Watcher::watch() {
  Stopwatch watch;
  for (Link::Time heard = std::chrono::steady_clock::now(); !stop_; link_.sleep(Listener::watcher, heard)) {
    const std::lock_guard lock(mutex_);
    const double seconds = watch.lap();
    check_liveness(seconds);
    if (referee_ && hear_appeals(seconds)) heard = std::chrono::steady_clock::now();
  }
}

bool Watcher::hear_appeals(double seconds) {
  bool any = false;
  const auto refuse = [&] {
    for (const int rank : referee_->take_refused()) link_.send(rank, Channel::ruling, false);
  };
  referee_->tick(seconds);
  refuse();
  // Short stints keep the heartbeats going while appeals pour in.
  for (int stint = 0; stint < 256 && !referee_->over(); ++stint) {
    const auto appeal = link_.poll(Channel::appeal);
    if (!appeal) break;
    any = true;
    if (appeal->body.contains("arrive")) {
      for (const int rank : referee_->arrive(appeal->from, appeal->body["arrive"].get<Request>())) {
        link_.send(rank, Channel::ruling, true);
      }
    } else if (appeal->body.contains("post")) {
      for (const auto& [from, to] : referee_->post(appeal->from, appeal->body["post"].get<OpenHalves>())) {
        for (const int rank : {from, to}) link_.send(rank, Channel::ruling, {{"from", from}, {"to", to}});
      }
    } else {
      referee_->leave(appeal->from, appeal->body["leave"].get<std::optional<std::string>>());
    }
    refuse();
  }
  if (referee_->failed() && failed_run_.exchange(run_) != run_) since_beat_ = kBeat;
  if (referee_->stuck()) end_job_locked(*referee_->outcome());
  if (referee_->over()) {
    const nlohmann::json outcome{{"outcome", referee_->outcome()}};
    for (int p = 0; p < link_.processes(); ++p) link_.send(p, Channel::ruling, outcome);
    referee_.reset();
  }
  return any;
}

void Watcher::check_liveness(double seconds) {
  const int self = link_.process();
  for (double& silence : silence_) silence += seconds;
  while (const auto beat = link_.poll(Channel::liveness)) {
    if (beat->body.is_object()) {
      // Only the leader has the finished runs, so it saves them if it gets the time.
      if (self == 0 && options_.on_fatal) report_fatal(options_, beat->body["why"].get<Failure>());
      std::_Exit(beat->body["exit"].get<int>());
    }
    silence_[beat->from] = 0;
    if (self != 0) failed_run_ = beat->body.get<int>();
  }
  const bool due = (since_beat_ += seconds) >= kBeat;
  if (due) since_beat_ = 0;
  const double limit = std::max(options_.timeout.count(), kLeastSilence) + kBeat + (self > 1 ? kDeputysHeadStart : 0);
  std::vector<int> silent;
  bool expired = false;
  for (int p = self == 0 ? 1 : 0; p < (self == 0 ? link_.processes() : 1); ++p) {
    if (due) link_.send(p, Channel::liveness, failed_run_.load());
    if (silence_[p] > limit / 2) silent.push_back(p);
    expired = expired || silence_[p] > limit;
  }
  if (!expired) return;
  end_job_locked({Failure::Kind::timeout, silent,
                  fmt::format("{} did not respond within the time-out of {:g} s: frozen, or cut off",
                              list_ranks(silent), options_.timeout.count()),
                  referee_ ? referee_->states() : std::vector<RankState>{}});
}

void Watcher::end_job(const Failure& failure) {
  mutex_.lock();
  end_job_locked(failure);
}

void Watcher::end_job_locked(const Failure& failure) {
  const int code = report_fatal(options_, failure);
  // Short, since the sender will not be there to see a long message through.
  const nlohmann::json why = Failure{failure.kind, {}, failure.message.substr(0, 1000)};
  // The launcher wakes a stopped process before it kills it. Told first, that one will not carry on and write a report.
  for (int p = 0; p < link_.processes(); ++p) {
    if (p != link_.process()) link_.send(p, Channel::liveness, {{"exit", code}, {"why", why}});
  }
  std::_Exit(code);
}

}  // namespace gradparity::comm::mpi
