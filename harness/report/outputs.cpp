#include "harness/report/outputs.h"

#include <array>
#include <cerrno>
#include <cstdio>

#include "harness/report/formats.h"
#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

namespace fs = std::filesystem;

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

// Writing to a terminal or a pipe replaces nothing, even where the input comes from the same one.
bool is_replaceable(const std::string& file) {
  std::error_code error;
  return !is_standard_output(file) && !fs::is_other(file, error);
}

// Absolute, and with its links followed as far as it exists.
Path resolve(const Path& path) {
  std::error_code error;
  const Path place = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : place;
}

bool holds_tensors(const Path& file) { return file.filename().string().ends_with(".safetensors"); }

}  // namespace

bool Outputs::take_standard_output() const {
  return std::ranges::any_of(kFormats, [&](const Format& format) { return is_standard_output(this->*format.file); });
}

Targets::Targets(const Outputs& outputs, std::map<std::string, std::string> files) {
  for (const Format& format : kFormats) files[format.flag] = outputs.*format.file;
  std::map<Path, std::string> taken;
  for (const auto& [flag, file] : files) {
    if (file.empty() || file == "/dev/null") continue;
    if (is_replaceable(file)) files_[flag] = file;
    Path place = "-";
    if (!is_standard_output(file)) {
      place = resolve(file);
      // Even a new file of such a name would spoil the capture beside it.
      if (holds_tensors(file) || holds_tensors(place)) {
        throw InputError(
            "{} {}: a .safetensors file belongs to a capture or a checkpoint, which this would overwrite or spoil; "
            "choose another name",
            flag, file);
      }
      check_writable(file);
    }
    if (const auto [first, fresh] = taken.emplace(place, flag); !fresh) {
      throw InputError("{} and {} both write to {}; give each a file of its own", first->second, flag,
                       is_standard_output(file) ? "standard output" : file);
    }
  }
}

void Targets::spare(const Path& input, std::string_view role) const {
  for (const auto& [flag, file] : files_) {
    if (std::error_code error; fs::equivalent(file, input, error)) {
      throw InputError("{} {}: this would overwrite {}, {}; choose another file", flag, file, role, input.string());
    }
  }
}

void Targets::spare_capture(const Path& folder, std::string_view role) const {
  std::error_code error;  // whoever opens the capture says what is wrong with the folder
  for (const auto& item : fs::directory_iterator(folder, error)) {
    if (holds_tensors(item.path())) spare(item.path(), fmt::format("a file of {}", role));
  }
}

void Targets::keep_out_of(const Path& folder) const {
  const Path replaced = resolve(folder);
  for (const auto& [flag, file] : files_) {
    const Path place = resolve(file);
    const auto [rest_of_folder, rest_of_place] = std::ranges::mismatch(replaced, place);
    if (rest_of_folder != replaced.end() && rest_of_place != place.end()) continue;
    throw InputError("{} {}: this is where the capture {} goes; choose a file outside it", flag, file, folder.string());
  }
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  const int error = errno;
  std::clearerr(stdout);
  throw InputError("cannot write to standard output: {}; {}", std::generic_category().message(error),
                   error == EPIPE ? "its reader closed the pipe before the end" : "send it somewhere else");
}

void save_draft(const Report& report, const Outputs& outputs) {
  std::optional<Report> shared;
  for (const Format& format : kFormats) {
    const std::string& file = outputs.*format.file;
    if (file.empty() || !is_replaceable(file)) continue;
    if (!shared) shared = anonymous(report);
    try {
      write_file(file, {format.render(*shared)});
    } catch (const InputError&) {
      continue;
    }
  }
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
  attempt(
      [&] { print(printed ? *printed : to_terminal(report, {.colour = use_colour(), .verbose = outputs.verbose})); });
  if (!errors.empty()) throw InputError("{}", fmt::join(errors, ". "));
}

}  // namespace gradparity::report
