#include <csignal>
#include <cstdio>
#include <thread>

#include "harness/cli/commands.h"
#include "harness/cli/options.h"
#include "harness/core/launcher.h"
#include "harness/isolation/supervisor.h"

namespace gradparity::cli {
namespace {

constexpr const char* kPurpose =
    "Does a sharded training step compute what one device would, and if not, what is wrong?";
constexpr const char* kExitCodes = "Exit: 0 parity, 1 divergence, 2 bad usage or input, 3 no verdict.";

void add_commands(CLI::App& app, Invocation& invocation) {
  add_check(app, invocation);
  add_watch(app, invocation);
  add_record(app, invocation);
  add_run(app, invocation);
  add_diff(app, invocation);
  add_bisect(app, invocation);
  add_report(app, invocation);
  add_inspect(app, invocation);
  add_sketch(app, invocation);
  add_explain(app, invocation);
  add_selftest(app, invocation);
  add_faults(app, invocation);
}

std::string version_text(const Invocation& invocation) {
  const auto versions = report::base_versions();
  Strings lines{fmt::format("gradparity {} ({})", versions.at("gradparity"), versions.at("compiler"))};
  try {
    std::ranges::move(engine_of(invocation).versions(), std::back_inserter(lines));
  } catch (const Unavailable& error) {
    lines.push_back("back ends: none; " + printable(error.what()));
  }
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

// CLI11 only lists what it did not expect; this names the nearest command or flag.
void refuse_extras(const CLI::App& app) {
  const auto chosen = app.get_subcommands();
  const Strings extras = app.remaining(true);
  const auto extra = std::ranges::find_if(extras, [](const std::string& word) { return word != "--"; });
  Strings valid;
  if (chosen.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) valid.push_back(command->get_name());
    if (extra == extras.end()) throw InputError("give a command: {}; see gradparity --help", fmt::join(valid, ", "));
    throw InputError("unknown command \"{}\"; {}", *extra, suggest(*extra, valid));
  }
  if (extra == extras.end()) return;
  const std::string& name = chosen[0]->get_name();
  const std::string remedy = matches_any({"check", "watch", "record"}, name) ? "put -- before your command"
                                                                             : "see gradparity " + name + " --help";
  if (!extra->starts_with('-')) throw InputError("unexpected argument \"{}\"; {}", *extra, remedy);
  for (const CLI::Option* option : chosen[0]->get_options()) {
    for (const std::string& flag : option->get_lnames()) valid.push_back("--" + flag);
  }
  throw InputError("{} has no flag {}; {}", name, *extra, suggest(extra->substr(0, extra->find('=')), valid));
}

int parse_and_run(Invocation& invocation) {
  CLI::App app(kPurpose, "gradparity");
  app.footer(kExitCodes)->allow_extras()->require_subcommand(0, 1);
  app.set_version_flag("--version", std::string("version"), "Show the versions and the back ends that were built");
  add_commands(app, invocation);

  invocation.arguments = spread_values(app, invocation.arguments);
  Strings own = invocation.arguments;
  const auto dashes = std::ranges::find(own, "--");
  // Known before parsing, since a usage error must not mark a commit as bad either.
  invocation.git_bisect = std::find(own.begin(), dashes, "--git-bisect") != dashes;
  // A user's command never passes through CLI11, which would take some of its arguments apart.
  if (dashes != own.end() && matches_any({"bisect", "check", "watch", "record"}, own[0])) {
    invocation.user_command.assign(dashes + 1, own.end());
    own.erase(dashes, own.end());
  }

  try {
    app.parse(Strings(own.rbegin(), own.rend()));
  } catch (const CLI::CallForVersion&) {
    if (launcher_rank().value_or(0) == 0) report::print(version_text(invocation));
    return 0;
  } catch (const CLI::CallForHelp&) {
    if (launcher_rank().value_or(0) == 0) report::print(app.help());
    return 0;
  } catch (const CLI::ParseError& error) {
    refuse_extras(app);
    throw InputError("{}; see gradparity {} --help", error.what(), app.get_subcommands()[0]->get_name());
  }
  refuse_extras(app);
  const int code = invocation.action();
  report::print("");  // finds a closed pipe or a full disk behind what is still buffered
  return code;
}

int complain(std::string_view message, int code) {
  std::string speaker = "gradparity";
  if (const int index = launcher_rank().value_or(0); index != 0) {
    std::signal(SIGTERM, SIG_DFL);
    std::this_thread::sleep_for(std::chrono::seconds(10));
    speaker += fmt::format(" (process {})", index);
  }
  std::fputs(fmt::format("{}: {}\n", speaker, printable(message)).c_str(), stderr);
  return code;
}

int run_guarded(Invocation& invocation) {
  try {
    return parse_and_run(invocation);
  } catch (const InputError& error) {
    return complain(error.what(), kBadInput);
  } catch (const std::bad_alloc&) {
    return complain("out of memory; free some, or make the job smaller", kNoVerdict);
  } catch (const std::exception& error) {
    return complain(without_trace(error.what()), kNoVerdict);
  } catch (...) {
    return complain("ended by an unknown error", kNoVerdict);
  }
}

}  // namespace

int main(int argc, char** argv, const Engine* engine) {
  const Strings arguments(argv + std::min(argc, 1), argv + argc);
  if (isolation::is_supervisor(arguments)) return isolation::supervise(arguments);
  // A closed pipe or a limit on file size then fails the write, which is reported, in place of killing us.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  Invocation invocation{.engine = engine, .arguments = arguments};
  const int code = run_guarded(invocation);
  return invocation.git_bisect ? for_git_bisect(code) : code;
}

}  // namespace gradparity::cli
