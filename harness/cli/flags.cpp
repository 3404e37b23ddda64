#include <charconv>
#include <fmt/ranges.h>

#include "harness/cli/commands.h"
#include "harness/core/launcher.h"
#include "harness/core/mesh.h"
#include "harness/report/outputs.h"

namespace gradparity::cli {
namespace {

void add_choice(CLI::App& command, const std::string& flag, std::string& choice, const Strings& valid,
                const std::string& help) {
  const auto take = [&choice, flag, valid](const std::string& text) {
    choice = squeeze(text);
    if (std::ranges::find(valid, choice) == valid.end()) {
      throw InputError("{}: unknown value \"{}\"; {}", flag, text, suggest(text, valid));
    }
  };
  command.add_option_function<std::string>(flag, take, help)->type_name(fmt::format("{}", fmt::join(valid, "|")));
}

// CLI11 would read 010 as eight, and let a number overflow.
template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace

void on_command(CLI::App& command, Invocation& invocation, std::function<int()> action) {
  command.callback([&invocation, action = std::move(action)] { invocation.action = action; });
}

CLI::Option* add_repeated(CLI::App& command, const std::string& flag, Strings& values, const std::string& help) {
  return command.add_option(flag, values, help)->allow_extra_args(false);
}

Strings spread_values(const CLI::App& app, Strings arguments) {
  const auto named = [&](const CLI::App* command) { return !arguments.empty() && command->check_name(arguments[0]); };
  const std::vector<const CLI::App*> chosen = app.get_subcommands(named);
  if (chosen.empty()) return arguments;
  const CLI::App& command = *chosen[0];
  const std::ptrdiff_t end = std::ranges::find(arguments, "--") - arguments.begin();
  const std::ptrdiff_t after_dashes = std::max<std::ptrdiff_t>(std::ssize(arguments) - end - 1, 0);
  std::ptrdiff_t lacking = std::ranges::count_if(command.get_options(), &CLI::Option::get_positional) - after_dashes;

  std::vector<std::pair<std::ptrdiff_t, std::string>> further;  // each word's place, and its flag
  std::string open;
  for (std::ptrdiff_t i = 1; i < end; ++i) {
    const std::string& word = arguments[i];
    if (word.size() > 1 && word[0] == '-') {
      const CLI::Option* option = command.get_option_no_throw(word);
      open = option != nullptr && option->get_expected_max() > 1 ? word : "";
      if (option != nullptr && option->get_items_expected_min() > 0) ++i;
    } else if (open.empty()) {
      --lacking;
    } else {
      further.emplace_back(i, open);
    }
  }
  for (auto word = further.rbegin(); word != further.rend(); ++word) {
    if (lacking-- <= 0) arguments.insert(arguments.begin() + word->first, word->second);
  }
  return arguments;
}

CLI::Option* add_path(CLI::App& command, const std::string& flag, std::string& path, const std::string& help) {
  const auto take = [&path, flag](const std::string& text) {
    if (text.empty() || text.starts_with("--")) throw InputError("{}: found \"{}\"; give a path", flag, text);
    path = text;
  };
  return command.add_option_function<std::string>(flag, take, help)->type_name("FILE");
}

CLI::Option* add_seconds(CLI::App& command, const std::string& flag, double& seconds, const std::string& help) {
  const auto take = [&seconds, flag](const std::string& text) {
    constexpr double kLongest = 1e9;  // still fits a clock's nanoseconds
    seconds = parse_number<double>(text).value_or(0);
    if (!(seconds > 0 && seconds <= kLongest)) {
      throw InputError("{}: found \"{}\"; give a number of seconds above 0 and up to {:g}", flag, text, kLongest);
    }
  };
  return command.add_option_function<std::string>(flag, take, fmt::format("{} (default {:g})", help, seconds))
      ->type_name("SECONDS");
}

CLI::Option* add_count(CLI::App& command, const std::string& flag, std::function<void(Index)> take,
                       const std::string& help) {
  const auto parse = [take = std::move(take), flag](const std::string& text) {
    const Index count = parse_number<Index>(text).value_or(-1);
    if (count < 0) throw InputError("{}: found \"{}\"; give a whole number of at least 0", flag, text);
    take(count);
  };
  return command.add_option_function<std::string>(flag, parse, help)->type_name("N");
}

void add_offset(CLI::App& command, Index& offset) {
  const auto take = [&offset](const std::string& text) {
    const auto number = parse_number<std::int32_t>(text);
    if (!number) throw InputError("--offset: found \"{}\"; give a whole number of steps", text);
    offset = *number;
  };
  command.add_option_function<std::string>("--offset", take, "The candidate's step S meets the reference's step S + N")
      ->type_name("N");
}

void add_output_flags(CLI::App& command, report::Outputs& outputs) {
  command.add_flag("--verbose", outputs.verbose, "Print every sensitivity and note, and why a stage is unchecked");
  const std::string group = "REPORTS (- for standard output)";
  add_path(command, "--json", outputs.json, "All results, for tools and tickets")->group(group);
  add_path(command, "--junit", outputs.junit, "One test case per run")->group(group);
  add_path(command, "--markdown", outputs.markdown, "For an issue or a job summary")->group(group);
  add_path(command, "--html", outputs.html, "One page with charts, which opens offline")->group(group);
}

void add_git_bisect_flag(CLI::App& command, Invocation& invocation) {
  command.add_flag("--git-bisect", invocation.git_bisect, "Exit 125 in place of 2 and 3, for `git bisect run`");
}

void add_scenario_flags(CLI::App& command, ScenarioOptions& scenario) {
  add_repeated(command, "--layout", scenario.layouts, "Such as single or fsdp=2,tp=2,sp; may be repeated")
      ->type_name("LAYOUT");
  add_repeated(command, "--precision", scenario.precisions, "Such as fp64, fp32 or bf16; may be repeated")
      ->type_name("NAME");
  add_repeated(command, "--fault", scenario.faults, "Inject one of `gradparity faults`; may be repeated")
      ->type_name("NAME");
  add_count(command, "--seed", [&scenario](Index seed) { scenario.seed = seed; }, "Seed of the weights and the data");
  add_count(
      command, "--layers",
      [&scenario](Index layers) {
        if (layers == 0) throw InputError("--layers: found \"0\"; keep at least 1");
        scenario.layers = layers;
      },
      "Keep the model's first N layers");
  add_path(command, "--data", scenario.data, "Token ids to train on, in place of random ones");
}

void add_launch_flags(CLI::App& command, LaunchOptions& launch) {
  add_choice(command, "--backend", launch.backend, {"threads", "mpi", "nccl"},
             "How ranks talk (default: mpi under mpirun, else threads)");
  add_choice(command, "--device", launch.device, {"cpu", "cuda"},
             "Where to compute (default: cuda for nccl, else cpu)");
  add_seconds(command, "--timeout", launch.timeout, "How long to wait for a rank that has stopped");
  command.add_flag("--ordered-sums", launch.ordered_sums, "Under MPI, add in rank order, for the same bits as threads");
}

std::string repeatable_command(const Invocation& invocation) {
  static const std::set<std::string> kOutputs{"--json", "--junit", "--markdown", "--html"};
  Strings words{"gradparity"};
  if (const int count = launcher_rank() ? find_launcher()->processes.value_or(1) : 1; count > 1)
    words = {"mpirun", "-n", std::to_string(count), "gradparity"};
  const Strings& arguments = invocation.arguments;
  auto argument = arguments.begin();
  for (; argument != arguments.end() && *argument != "--"; ++argument) {
    if (kOutputs.contains(*argument) && argument + 1 != arguments.end()) {
      ++argument;
    } else if (!kOutputs.contains(argument->substr(0, argument->find('='))) && *argument != "--git-bisect" &&
               *argument != "--verbose") {
      words.push_back(*argument);
    }
  }
  words.insert(words.end(), argument, arguments.end());
  return report::anonymous_command(words);
}

launch::Job JobOptions::job(const Invocation& invocation) const {
  if (invocation.user_command.empty()) {
    throw InputError("{0} needs your command after --, as in `gradparity {0} -- torchrun --nproc-per-node 2 train.py`",
                     invocation.arguments.at(0));
  }
  launch::Recording recording{.start = start, .steps = steps, .sketch = sketch, .one_gpu = one_gpu};
  for (const std::string& given : roles) {
    const std::size_t equals = given.rfind('=');
    const std::string role = equals == std::string::npos ? "" : given.substr(equals + 1);
    if (equals == 0 || (role != "expert" && !value_named<Role>(role))) {
      throw InputError("--role {}: give an axis and one of {} or expert, as in --role dp=context", given,
                       fmt::join(names_of(Role{}), ", "));
    }
    recording.roles[given.substr(0, equals)] = role;
  }
  Strings command = invocation.user_command;
  if (matches("?*=*", command[0]) && command[0].find('/') > command[0].find('='))
    command.insert(command.begin(), "env");
  return {.name = "the job",
          .capture_name = "candidate",
          .command = std::move(command),
          .recording = std::move(recording),
          .timeout = timeout,
          .part = "job"};
}

launch::Sharing sharing_for(const Strings& user_command) {
  return launch::is_share_of_a_job(user_command) ? launch::Sharing::with_a_leader : launch::Sharing::alone;
}

std::string name_of_job(const Invocation& invocation) { return report::anonymous_command(invocation.user_command); }

void add_role_flag(CLI::App& command, JobOptions& options) {
  add_repeated(command, "--role", options.roles, "What an axis of the job splits, where nothing shows it")
      ->type_name("AXIS=ROLE");
}

void add_job_flags(CLI::App& command, JobOptions& options) {
  const auto take_steps = [&options](Index count) {
    if (count == 0) throw InputError("--steps 0: give at least 1");
    options.steps = count;
  };
  add_count(command, "--steps", take_steps, "Record so many steps (default: two, or until the weights have moved)");
  add_count(command, "--start", [&options](Index step) { options.start = step; }, "Let so many steps pass first");
  command.add_flag("--sketch", options.sketch, "Keep sketches, as is done anyway past 1 GiB");
  command.add_flag("--one-gpu", options.one_gpu, "Put all ranks on the first GPU, over NCCL");
  add_role_flag(command, options);
  add_seconds(command, "--timeout", options.timeout, "How long one run of the job may take");
}

}  // namespace gradparity::cli
