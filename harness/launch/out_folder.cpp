#include "harness/launch/out_folder.h"

#include <fstream>

#include "harness/capture/capture.h"
#include "harness/core/error.h"

namespace gradparity::launch {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLogStart = "gradparity check: the end of the output of run ";

Path log_of(const Path& kept) { return kept.string() + ".log"; }

// Nothing if the file is no capture.
std::optional<std::string> run_of(const Path& file) {
  try {
    return capture::read_record(capture::read_safetensors(file), file.string()).run.value_or("");
  } catch (const InputError&) {
    return std::nullopt;
  }
}

[[noreturn]] void refuse(const Path& path) {
  throw InputError("--out {}: {} is in the way, and no earlier check left it; move it, or name another folder",
                   path.parent_path().string(), path.filename().string());
}

// The files that `record` would replace.
std::vector<Path> files_of_other_runs(const Path& out, const std::optional<std::string>& own_run, bool overwrite) {
  std::vector<Path> files;
  for (const Path& file : capture::files_in(out)) {
    const auto run = run_of(file);
    if (!run) {
      throw InputError("--out {}: {} has the name of a capture's file, but is none; move it, or name another folder",
                       out.string(), file.filename().string());
    }
    if (run == own_run) continue;
    if (!overwrite)
      throw InputError("--out {}: holds an earlier capture; name another folder, or give --overwrite", out.string());
    files.push_back(file);
  }
  return files;
}

}  // namespace

void check_is_ours(const Path& kept) {
  const fs::file_status log = fs::symlink_status(log_of(kept)), folder = fs::symlink_status(kept);
  std::array<char, 256> line{};
  if (fs::is_regular_file(log)) std::ifstream(log_of(kept)).get(line.data(), line.size());
  const std::string_view first_line = line.data();
  if (fs::exists(log) && !first_line.starts_with(kLogStart)) refuse(log_of(kept));
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder)) refuse(kept);
  capture::check_replaceable(kept);
  for (const Path& file : capture::files_in(kept)) {
    if (!fs::exists(log) || run_of(file) != first_line.substr(kLogStart.size())) refuse(kept);
  }
}

void remove_kept_run(const Path& kept) {
  check_is_ours(kept);
  for (const Path& file : capture::files_in(kept)) fs::remove(file);
  fs::remove(kept);
  fs::remove(log_of(kept));
}

void keep_run(const Path& recorded, std::string_view output, const Path& kept) {
  remove_kept_run(kept);
  const std::vector<Path> files = capture::files_in(recorded);
  const std::string run = run_of(files.at(0)).value_or("");
  write_file(log_of(kept), {kLogStart, run, "\n", output});
  fs::create_directory(kept);
  for (const Path& file : files) fs::rename(file, kept / file.filename());
}

void check_room_for_capture(const Path& out, bool overwrite) {
  const Path pins = capture::pins_folder(out);
  if (fs::exists(fs::symlink_status(pins)) && !fs::is_directory(fs::symlink_status(pins)))
    throw InputError("--out {}: pins is in the way, and is no folder; move it, or name another folder", out.string());
  for (const Path& folder : {out, pins}) files_of_other_runs(folder, std::nullopt, overwrite);
}

void add_capture(const Path& recorded, const Path& out, bool overwrite) {
  const std::vector<Path> files = capture::files_in(recorded);
  if (files.empty()) return;
  for (const Path& file : files_of_other_runs(out, run_of(files[0]), overwrite)) fs::remove(file);
  for (const Path& file : files) fs::rename(file, out / file.filename());
  if (fs::exists(capture::pins_folder(recorded))) {
    fs::create_directory(capture::pins_folder(out));
    add_capture(capture::pins_folder(recorded), capture::pins_folder(out), overwrite);
  }
}

}  // namespace gradparity::launch
