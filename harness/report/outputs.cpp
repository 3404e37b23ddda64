#include "harness/report/outputs.h"

#include <array>
#include <cerrno>
#include <cstdio>

#include "harness/core/files.h"
#include "harness/report/formats.h"
#include "harness/report/privacy.h"
#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

struct Format {
  const char* flag;
  std::string Outputs::* file;
  std::string (*render)(const Report&);
};

constexpr std::array<Format, 4> kFormats{{{"--json", &Outputs::json, to_json},
                                          {"--junit", &Outputs::junit, to_junit},
                                          {"--markdown", &Outputs::markdown, to_markdown},
                                          {"--html", &Outputs::html, to_html}}};

// /dev/stdout must not be replaced by a rename where it leads to a file, as it does in a CI log.
bool is_standard_output(const std::string& file) { return file == "-" || file == "/dev/stdout"; }

}  // namespace

void check(const Outputs& outputs, std::map<std::string, std::string> others) {
  for (const Format& format : kFormats) others[format.flag] = outputs.*format.file;
  std::map<Path, std::string> taken;
  for (const auto& [flag, file] : others) {
    if (file.empty() || file == "/dev/null") continue;
    Path place = "-";
    if (!is_standard_output(file)) {
      check_writable(file);
      std::error_code error;
      place = std::filesystem::weakly_canonical(std::filesystem::absolute(file), error);
      if (error) place = file;
    }
    if (const auto [first, fresh] = taken.emplace(place, flag); !fresh) {
      throw InputError("{} and {} both write to {}; give each a file of its own", first->second, flag,
                       is_standard_output(file) ? "standard output" : file);
    }
  }
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  const int error = errno;
  std::clearerr(stdout);
  throw InputError("cannot write to standard output: {}; {}", std::generic_category().message(error),
                   error == EPIPE ? "its reader closed the pipe before the end" : "send it somewhere else");
}

void publish(const Report& report, const Outputs& outputs) {
  Strings errors;
  const auto attempt = [&](const auto& write) {
    try {
      write();
    } catch (const InputError& error) {
      errors.emplace_back(error.what());
    }
  };
  // Files come first: a reader of standard output may go away, or keep us waiting.
  std::optional<Report> shared;
  std::optional<std::string> printed;
  for (const Format& format : kFormats) {
    const std::string& file = outputs.*format.file;
    if (file.empty()) continue;
    if (!shared) shared = anonymous(report);
    std::string text = format.render(*shared);
    if (is_standard_output(file)) {
      printed = std::move(text);
    } else {
      attempt([&] { write_file(file, {text}); });
    }
  }
  attempt([&] { print(printed ? *printed : to_terminal(report, use_colour())); });
  if (!errors.empty()) throw InputError("{}", fmt::join(errors, ". "));
}

}  // namespace gradparity::report
