#include "harness/cli/launch/job.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <unistd.h>

#include "harness/cli/launch/descendants.h"
#include "harness/cli/launch/journal.h"
#include "harness/cli/process.h"
#include "harness/core/error.h"
#include "harness/core/fields.h"

namespace gradparity::cli::launch {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::string_view kScratch = ".gradparity-";

std::atomic<bool> interrupted = false;

Path own_program() { return fs::read_symlink("/proc/self/exe"); }

// In a wheel, and else in an installation or a build tree.
Path find_startup() {
  const Path root = own_program().parent_path().parent_path();
  for (const Path& folder : {root / "startup", root / "share/gradparity/python/gradparity/startup"}) {
    if (fs::exists(folder / "sitecustomize.py")) return folder;
  }
  throw Unavailable("the recorder is not installed beside {}; install gradparity with pip, or build it anew",
                    own_program().string());
}

// What the job's processes last said, the earliest first.
std::vector<Json> read_statuses(const Path& folder) {
  std::vector<Json> statuses;
  for (const auto& item : fs::directory_iterator(folder)) {
    if (item.path().extension() == ".json")
      statuses.push_back(parse_json(read_file(item.path(), 1 << 20), item.path().string()));
  }
  std::ranges::sort(statuses, {}, [](const Json& status) { return status["time"].get<double>(); });
  return statuses;
}

const Json* first_in(const std::vector<Json>& statuses, std::string_view state) {
  const auto found = std::ranges::find_if(statuses, [&](const Json& status) { return status["state"] == state; });
  return found == statuses.end() ? nullptr : &*found;
}

// A rank that raises once the others are done, as when their connection closes, has still left no capture.
bool is_done(const std::vector<Json>& statuses) {
  return first_in(statuses, "done") != nullptr && first_in(statuses, "recording") == nullptr &&
         first_in(statuses, "failed") == nullptr;
}

// The last lines, without what torchrun says of a worker's end, and without the tracebacks of the ranks that fail
// because the first one has. Both are long and add nothing.
std::string end_of(std::string output, const Json* raised) {
  constexpr int kLines = 40;
  std::size_t own = output.find("Sending process");
  own = std::min(own, output.find("failed (exitcode"));
  if (raised != nullptr) {
    const auto text = (*raised)["text"].get<std::string>();  // as printed, up to where it was shortened
    own = std::min(own, output.find("Traceback (most recent", output.find(text.substr(0, text.find("...")))));
  }
  if (own != std::string::npos) output.erase(output.rfind('\n', own) + 1);
  std::size_t start = output.size();
  for (int line = 0; line <= kLines && start != std::string::npos && start > 0; ++line)
    start = output.rfind('\n', start - 1);
  return output.substr(start == std::string::npos ? 0 : start + (start > 0 ? 1 : 0));
}

class Watch {
 public:
  Watch(const Job& job, Path statuses) : job_(job), folder_(std::move(statuses)) {}

  bool is_over() {
    const double now = seconds();
    if (now < asked_ + 0.1) return false;
    asked_ = now;
    const std::vector<Json> statuses = read_statuses(folder_);
    if (const Json* status = first_in(statuses, "recording")) {
      stage_ = fmt::format("{} step {} of {}", (*status)["waiting"] == true ? "runs" : "records",
                           dump((*status)["step"]), (*status)["mesh"].get<std::string>());
      if (furthest_ < (*status)["step"] && ((*status)["waiting"] == false || now > said_ + 1)) show(now);
      furthest_ = std::max(furthest_, (*status)["step"].get<Index>());
    }
    if (now > said_ + 10) show(now);
    timed_out_ = now > job_.timeout;
    return interrupted || timed_out_ || is_done(statuses) || first_in(statuses, "failed") != nullptr ||
           first_in(statuses, "again") != nullptr;
  }

  Outcome outcome(const Ending& ending) const {
    const std::vector<Json> statuses = read_statuses(folder_);
    Outcome result{.output = end_of(ending.output, first_in(statuses, "raised")),
                   .again = first_in(statuses, "again") != nullptr,
                   .interrupted = interrupted};
    result.problem = why_not_done(statuses, ending);
    for (const Json& status : statuses) {
      for (auto [name, list] : {std::pair("doubts", &result.doubts), std::pair("notes", &result.notes)}) {
        for (const std::string& text : status.value(name, Strings{})) {
          if (std::ranges::count(*list, text) == 0) list->push_back(text);
        }
      }
    }
    return result;
  }

 private:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void show(double now) {
    say(fmt::format("{} {} ({:.0f} s)", job_.name, stage_, now));
    said_ = now;
  }

  std::string why_not_done(const std::vector<Json>& statuses, const Ending& ending) const {
    if (interrupted) return "the check was interrupted";
    if (const Json* failed = first_in(statuses, "failed"))
      return fmt::format("{} could not be recorded: {}", job_.name, (*failed)["text"].get<std::string>());
    const auto own_error = [](const Json& status) { return status["state"] == "raised" && status["rank"] == true; };
    if (is_done(statuses) && std::ranges::none_of(statuses, own_error)) return "";
    const Json* raised = first_in(statuses, "raised");
    const std::string error = raised != nullptr ? ": " + (*raised)["text"].get<std::string>() : "";
    if (timed_out_)
      return fmt::format("{} had not finished after --timeout {:g} s, while it {}{}", job_.name, job_.timeout, stage_,
                         error);
    if (!ending.problem.empty() || raised != nullptr)
      return fmt::format("{} crashed ({}){}", job_.name, ending.problem.empty() ? "exit 0" : ending.problem, error);
    return fmt::format(
        "{} ended without a step of a PyTorch optimizer. If it takes one, its Python must be 3.10 or later, and keep "
        "PYTHONPATH",
        job_.name);
  }

  const Job& job_;
  Path folder_;
  Clock::time_point start_ = Clock::now();
  std::string stage_ = "is starting";
  Index furthest_ = -1;
  double asked_ = 0, said_ = 0;
  bool timed_out_ = false;
};

}  // namespace

void say(const std::string& text) { std::fputs(fmt::format("gradparity: {}\n", printable(text)).c_str(), stderr); }

std::optional<Path> abandoned_files(const Path& parent) {
  std::error_code error;
  for (const auto& item : fs::directory_iterator(parent, error)) {
    if (!item.path().filename().string().starts_with(kScratch)) continue;
    for (const auto& kept : fs::directory_iterator(item.path() / "kept", error)) {
      if (kept.path().extension() == ".data") return item.path() / "kept";
    }
  }
  return std::nullopt;
}

Launcher::Launcher(const Path& parent) : startup_(find_startup()) {
  std::error_code error;
  fs::create_directories(parent, error);
  std::string name = (fs::absolute(parent) / kScratch).string() + "XXXXXX";
  if (error || mkdtemp(name.data()) == nullptr) {
    throw InputError("--out {}: {}; name a folder that can be written", parent.string(),
                     error ? error.message() : std::generic_category().message(errno));
  }
  work_ = name;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(number, [](int) { interrupted = true; }) == SIG_IGN && number == SIGHUP)
      std::signal(number, SIG_IGN);
  }
}

Launcher::~Launcher() {
  std::error_code ignored;
  if (fs::is_empty(work_ / "kept", ignored) || !fs::exists(work_ / "kept", ignored)) fs::remove_all(work_, ignored);
}

Outcome Launcher::run(const Job& job) const {
  fs::remove_all(work_ / "status");
  if (!job.settings.contains("candidate"))
    fs::remove_all(work_ / "feed");  // which is for the last candidate's reference
  for (const char* folder : {"status", "kept", "feed"}) fs::create_directory(work_ / folder);
  Json settings = job.settings;
  settings.update({{"work", work_.string()}, {"launcher", getpid()}});
  write_file(work_ / "job.json", {dump(settings)});
  const char* path = std::getenv("PYTHONPATH");
  Watch watch(job, work_ / "status");
  const Descendants descendants;
  std::exception_ptr error;
  const auto give_up = [&] {
    try {
      if (!watch.is_over()) return false;
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    descendants.kill();
    return true;
  };
  say(fmt::format("starting {}", job.name));
  const Ending ending = run_child(
      {job.command,
       {{"GRADPARITY_JOB", (work_ / "job.json").string()},
        {"GRADPARITY_PROGRAM", own_program().string()},
        {"PYTHONUNBUFFERED", "1"},
        {"PYTHONPATH", startup_.string() + (path != nullptr && *path != '\0' ? std::string(":") + path : "")}},
       give_up});
  descendants.kill_and_reap();
  undo_changes(work_ / "kept");
  if (error) std::rethrow_exception(error);
  if (!job.log.empty()) write_file(job.log, {ending.output});
  return watch.outcome(ending);
}

}  // namespace gradparity::cli::launch
