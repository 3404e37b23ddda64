#include <cstdlib>
#include <sstream>
#include <unistd.h>

#include "harness/bisect/search.h"
#include "harness/cli/commands.h"
#include "harness/diagnose/judge.h"
#include "harness/launch/out_folder.h"
#include "harness/noise/model.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {
namespace {

namespace fs = std::filesystem;
using capture::Capture;

constexpr const char* kFolderVariable = "GRADPARITY_CAPTURE";

// Replaces each {NAME} in one pass, so that a value is never read as a placeholder. Other braces stay.
std::string substitute(std::string_view argument, const Json& values) {
  std::string text;
  for (std::size_t i = 0; i < argument.size(); ++i) {
    const std::size_t close = argument[i] == '{' ? argument.find('}', i) : std::string_view::npos;
    const auto value = close == std::string_view::npos
                           ? values.end()
                           : values.find(std::string(argument.substr(i + 1, close - i - 1)));
    text += value == values.end() ? std::string(1, argument[i]) : value->get<std::string>();
    if (value != values.end()) i = close;
  }
  return text;
}

// A setting that reaches no argument would pass under every value.
void check_placeholders(const std::vector<bisect::Setting>& settings, const Strings& command) {
  for (const bisect::Setting& setting : settings) {
    if (setting.name == "capture") throw InputError("--vary: {{capture}} stands for the folder; choose another name");
    const std::string placeholder = "{" + setting.name + "}";
    if (std::ranges::none_of(command, [&](const auto& word) { return word.find(placeholder) != std::string::npos; })) {
      throw InputError("--vary {}: the command has no {}; write it where the value belongs", setting.name, placeholder);
    }
  }
}

// The command for some values of the settings.
using CommandFor = std::function<Strings(const Json&)>;

// Any word of the command may name a file that it reads, alone or as in --config=FILE. So may a value that fills it.
void spare_inputs(const report::Targets& targets, const VaryOptions& vary, const std::vector<bisect::Setting>& settings,
                  const CommandFor& command_for) {
  targets.spare_capture(vary.reference, "the reference");
  targets.spare_capture(vary.truth, "the truth");
  Json baseline;
  for (const bisect::Setting& setting : settings) baseline[setting.name] = setting.values[0];
  for (const bisect::Setting& setting : settings) {
    Json values = baseline;
    for (const std::string& value : setting.values) {
      values[setting.name] = value;
      for (const std::string& word : command_for(values)) {
        for (const std::string& file : {word, word.substr(word.find('=') + 1)}) {
          targets.spare(file, "a file that the command names");
        }
      }
    }
  }
}

void show_end(const std::string& output, std::size_t most_lines) {
  Strings lines;
  std::istringstream stream(output);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  for (std::size_t i = lines.size() - std::min(lines.size(), most_lines); i < lines.size(); ++i) {
    bisect::print_progress("      | " + lines[i]);
  }
}

// A new folder, so that no capture of an earlier bisect is ever judged.
class Workspace {
 public:
  explicit Workspace(const std::string& keep) : kept_(!keep.empty()) {
    std::error_code error;
    const Path parent = kept_ ? fs::absolute(keep, error) : fs::temp_directory_path(error);
    if (!error) fs::create_directories(parent, error);
    std::string name = (parent / "gradparity-bisect-XXXXXX").string();
    if (error || mkdtemp(name.data()) == nullptr) {
      throw InputError("cannot make a folder for captures in {}: {}; give another with --capture", parent.string(),
                       error ? error.message() : std::generic_category().message(errno));
    }
    root_ = name;
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { release(root_); }

  const Path& root() const { return root_; }
  bool kept() const { return kept_; }

  // Numbered as the lines of progress are.
  Path next_folder() { return root_ / std::to_string(++count_); }

  void release(const Path& folder) const {
    if (std::error_code error; !kept_) fs::remove_all(folder, error);
  }

 private:
  bool kept_;
  Path root_;
  int count_ = 0;
};

class VariedCommand {
 public:
  VariedCommand(const VaryOptions& vary, CommandFor command_for, const bisect::Control& control)
      : vary_(vary),
        command_for_(std::move(command_for)),
        records_itself_(
            std::ranges::any_of(vary.command, [](const auto& word) { return matches("*{capture}*", word); })),
        control_(control),
        workspace_(vary.keep),
        runner_(workspace_.root(), "--capture", launch::Sharing::alone) {
    if (!vary.reference.empty()) reference_ = Capture::open(baseline_ = vary.reference);
    if (!vary.truth.empty()) truth_ = Capture::open(vary.truth);
  }

  // The first call is the baseline's.
  report::Report operator()(Json values) {
    const Path folder = workspace_.next_folder();
    const bool baseline = std::exchange(first_, false), is_reference = !reference_;
    values["capture"] = folder.string();
    report::Run run;
    if (workspace_.kept()) run.captures["candidate"] = folder.string();
    try {
      run.protection = records_itself_ ? record(values, folder, baseline) : record_unedited(values, folder, baseline);
      const Capture candidate = Capture::open(folder);
      run.precision = name_of(noise::compute_dtype(*candidate.first_step()));
      // Against itself, the baseline still shows what needs no reference, such as replicas that disagree.
      if (is_reference) {
        reference_ = candidate;
        baseline_ = folder;
      }
      run.judgement = diagnose::judge(*reference_, candidate, {.truth = truth_ ? &*truth_ : nullptr});
    } catch (const InputError& error) {
      if (baseline && !records_itself_) throw;
      if (baseline)
        throw InputError("the baseline: {}. The command must record into {{capture}}, which is also ${}", error.what(),
                         kFolderVariable);
      run.judgement.withhold({diagnose::Reason::missing_data, error.what()});
    } catch (const Unavailable& error) {
      run.judgement.withhold({diagnose::Reason::run_failed, error.what()});
    }
    if (!is_reference) workspace_.release(folder);
    return {.runs = {run}};
  }

 private:
  // Records an unedited command, which replays the baseline if there is one. A first run that turns out to write into
  // $GRADPARITY_CAPTURE records itself, and so do the rest.
  std::string record_unedited(const Json& values, const Path& folder, bool is_first) {
    const double left =
        control_.budget - std::chrono::duration<double>(std::chrono::steady_clock::now() - control_.start).count();
    launch::Job job{
        "the command", "run", command_for_(values), {.other_command = true, .keeps_pins = baseline_.empty()}};
    job.timeout = std::min(vary_.timeout.value_or(left), left);
    job.is_quiet = true;
    job.environment = {{kFolderVariable, folder.string()}};
    job.own_folders = {workspace_.root()};
    const bool replays = reference_ && reference_->first_step()->is_launched();
    fs::create_directory(folder);
    const launch::RecordedRun outcome = launch::record_job(runner_, replays ? launch::replaying(job, baseline_) : job);
    const bool has_two_recorders =
        outcome.problem && outcome.problem->text.find("another recording") != std::string::npos;
    records_itself_ = is_first && (!fs::is_empty(folder) || has_two_recorders);
    const bool has_ended = outcome.problem && outcome.problem->code == diagnose::Reason::no_optimizer_step;
    if (records_itself_) return has_ended ? outcome.protection : record(values, folder, is_first);
    if (const auto reason = outcome.problem ? control_.reason_to_stop() : std::nullopt)
      throw Unavailable("{}", *reason);
    if (outcome.problem) {
      show_end(outcome.output, is_first ? 20 : 3);
      throw Unavailable("{}", outcome.problem->text);
    }
    launch::add_capture(outcome.capture, folder, false);
    return outcome.protection;
  }

  // Returns the protection that the run had.
  std::string record(const Json& values, const Path& folder, bool baseline) {
    bisect::Control one_run{.budget = vary_.timeout.value_or(std::numeric_limits<double>::infinity())};
    launch::Command command{command_for_(values), {{kFolderVariable, folder.string()}}, {workspace_.root()}};
    command.prepare = [&] {
      fs::remove_all(folder);
      fs::create_directory(folder);
    };
    command.progress = [&] {
      const bool is_late = control_.reason_to_stop() || one_run.reason_to_stop();
      return is_late ? launch::Progress::given_up : launch::Progress::running;
    };
    const launch::Result ending = runner_.run(command);
    if (!ending.refusal.empty()) throw Unavailable("the command was stopped: {}", ending.refusal);
    if (ending.problem.empty()) return ending.protection;
    if (const auto reason = control_.reason_to_stop()) throw Unavailable("{}", *reason);
    // A command's output may name users and hosts, so it goes to the terminal, and never into the report.
    show_end(ending.output, baseline ? 20 : 3);
    if (one_run.reason_to_stop()) throw Unavailable("the command outlasted the --timeout of {:g} s", *vary_.timeout);
    throw Unavailable("the command failed: {}", ending.problem);
  }

  const VaryOptions& vary_;
  CommandFor command_for_;
  bool records_itself_;
  const bisect::Control& control_;
  Workspace workspace_;
  launch::Runner runner_;
  std::optional<Capture> reference_, truth_;
  Path baseline_;  // the reference's folder
  bool first_ = true;
};

}  // namespace

int bisect_command(const VaryOptions& vary, const BisectOptions& options) {
  std::vector<bisect::Setting> settings = bisect::parse_settings(vary.settings);
  const bool is_pair = settings.empty();
  if (vary.command.empty() && is_pair) throw InputError("--good needs the bad command; give it after --");
  if (vary.command.empty())
    throw InputError("--vary needs a command; give it after --, as in `-- python train.py {{NAME}}`");
  check_placeholders(settings, vary.command);
  CommandFor command_for = [&](const Json& values) {
    Strings words;
    for (const std::string& argument : vary.command) words.push_back(substitute(argument, values));
    return words;
  };
  if (is_pair) {
    const bisect::CommandPair pair(bisect::words_of(vary.good, "--good"), vary.command);
    settings = pair.settings();
    if (settings.empty()) throw InputError("--good: it is the same command as the one after --; give two that differ");
    command_for = [pair](const Json& values) { return pair.command(values); };
  }
  const report::Targets targets = bisect::check_files(options.out, options.outputs);
  spare_inputs(targets, vary, settings, command_for);
  const bisect::Control control{options.budget, launch::is_interrupted, bisect::print_progress};
  VariedCommand command(vary, command_for, control);
  report::Report report = bisect::bisect_settings(settings, std::ref(command), control, is_pair);
  report.name = Path(vary.command[0]).filename().string();
  report.command = options.command;
  report.versions = report::base_versions();
  return bisect::conclude(std::move(report), options.out,
                          [&](const report::Report& whole) { report::publish(whole, options.outputs); });
}

}  // namespace gradparity::cli
