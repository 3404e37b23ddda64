#include "harness/cli/commands.h"
#include "harness/diagnose/causes.h"
#include "harness/report/terminal.h"

namespace gradparity::cli {
namespace {

constexpr std::size_t kLabelWidth = 13, kNameWidth = 21;

std::string explain(const diagnose::Explanation& cause) {
  const auto line = [](std::string_view label, const std::string& text) {
    return report::wrap(fmt::format("  {:<{}}", label, kLabelWidth - 2), text, kLabelWidth);
  };
  return fmt::format("{}\n\nEvidence\n{}\nUsual mistakes\n{}{}{}\nWhat to try next\n{}{}", cause.cause.name(),
                     report::wrap("  ", cause.evidence, 2), line("PyTorch", cause.pytorch),
                     line("Megatron", cause.megatron), line("DeepSpeed", cause.deepspeed),
                     line("To confirm", cause.next), line("To fix", cause.help));
}

std::string list_causes() {
  std::string text;
  for (const diagnose::Explanation& cause : diagnose::explanations()) {
    text += report::wrap(fmt::format("{:<{}}", cause.cause.name(), kNameWidth), cause.evidence, kNameWidth);
  }
  return text;
}

}  // namespace

void add_explain(CLI::App& app, Invocation& invocation) {
  CLI::App& command =
      *app.add_subcommand("explain", "Say what a cause means, what usually lies behind it, and what to try");
  const auto name = std::make_shared<std::string>();
  command.add_option("CAUSE", *name, "A finding's cause; without one, all are listed");
  on_command(command, invocation, [name] {
    report::print(name->empty() ? list_causes() : explain(explanation_of(diagnose::cause_named(*name))));
    return kParity;
  });
}

}  // namespace gradparity::cli
