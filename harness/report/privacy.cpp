// Keeps the user's name out of reports, which get attached to public tickets.
#include <cctype>
#include <cstdlib>

#include "harness/report/outputs.h"

namespace gradparity::report {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value == nullptr ? "" : value;
  return text.erase(text.find_last_not_of('/') + 1);
}

bool in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '-' || letter == '.';
}

// A stretch of text, or the variable that stands for it.
struct Piece {
  std::string text;
  const char* variable = nullptr;
};

// Only paths count, which start with "/", "./" or "../": the key "grad/root" is none, whoever runs the program.
std::vector<Piece> pieces_of(std::string_view text) {
  const std::string home = variable("HOME"), user = variable("USER");
  std::vector<Piece> pieces(1);
  bool in_path = false;
  for (std::size_t i = 0; i < text.size();) {
    const auto stands_here = [&](const std::string& word) {
      const std::size_t end = i + word.size();
      return !word.empty() && text.substr(i).starts_with(word) && (end == text.size() || !in_name(text[end]));
    };
    const bool starts = text[i] == '/' && (i == 0 || !in_name(text[i - 1]));
    in_path = starts || (text[i] == '/' && text[i - 1] == '.') || (in_path && text[i] != ' ');
    const bool is_home = starts && stands_here(home);
    if (is_home || (in_path && i > 0 && text[i - 1] == '/' && stands_here(user))) {
      pieces.push_back({.variable = is_home ? "HOME" : "USER"});
      pieces.emplace_back();
      i += (is_home ? home : user).size();
    } else {
      pieces.back().text += text[i++];
    }
  }
  return pieces;
}

void scrub(std::string& text) {
  if (text.find('/') == std::string::npos) return;
  std::string scrubbed;
  for (const auto& [plain, name] : pieces_of(text)) {
    scrubbed += name == nullptr ? plain : std::string_view(name) == "HOME" ? "~" : "$USER";
  }
  text = std::move(scrubbed);
}

void scrub(Strings& texts) {
  for (std::string& text : texts) scrub(text);
}

void scrub(Json& json) {
  if (json.is_string()) scrub(json.get_ref<std::string&>());
  if (!json.is_structured()) return;
  for (Json& member : json) scrub(member);
}

void scrub(Run& run) {
  scrub(run.layout);
  scrub(run.judgement.reason);
  scrub(run.judgement.notes);
  scrub(run.judgement.warnings);
  scrub(run.judgement.differences);
  for (auto& [role, folder] : run.captures) scrub(folder);
  for (diagnose::Unchecked& unchecked : run.judgement.unchecked) scrub(unchecked.reason);
  for (diagnose::Finding& finding : run.judgement.findings) {
    scrub(finding.message);
    scrub(finding.notes);
    scrub(finding.help);
    scrub(finding.source);
    for (diagnose::Witness& witness : finding.collectives) scrub(witness.call.at);
  }
}

}  // namespace

Report anonymous(Report report) {
  scrub(report.name);
  scrub(report.command);
  scrub(report.notes);
  scrub(report.scenario);
  for (Run& run : report.runs) scrub(run);
  if (auto& bisection = report.bisection) {
    scrub(bisection->needs);
    scrub(bisection->irrelevant);
    scrub(bisection->smallest);
    scrub(bisection->out);
    for (Trial& trial : bisection->trials) scrub(trial.change);
  }
  return report;
}

std::string anonymous_command(const Strings& arguments) {
  Strings words;
  for (const std::string& argument : arguments) {
    std::string word;
    for (const auto& [plain, name] : pieces_of(argument)) {
      word += name != nullptr ? fmt::format("\"${}\"", name) : plain.empty() ? "" : shell_quote(plain);
    }
    words.push_back(word.empty() ? "''" : word);
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::string restore_path(std::string path) {
  constexpr std::string_view kUser = "$USER";
  const std::string user = variable("USER");
  for (std::size_t at = 0; (at = path.find(kUser, at)) != std::string::npos; at += user.size()) {
    path.replace(at, kUser.size(), user);
  }
  return path == "~" || path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

}  // namespace gradparity::report
