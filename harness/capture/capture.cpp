#include "harness/capture/capture.h"

#include <algorithm>
#include <charconv>
#include <unistd.h>

#include "harness/core/error.h"
#include "harness/core/parallel.h"

namespace gradparity::capture {
namespace {

namespace fs = std::filesystem;

// Past this many files, later steps are mapped again when needed: a process has some 65,000 mappings.
constexpr std::size_t kMostKeptFiles = 4096;

bool take(std::string_view& text, std::string_view prefix, Index& number) {
  if (!text.starts_with(prefix)) return false;
  const auto [end, error] = std::from_chars(text.data() + prefix.size(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc() && number >= 0;
}

// The step and rank in a capture file's name.
std::optional<std::pair<Index, Index>> parse_name(const Path& file) {
  const std::string name = file.filename().string();
  std::string_view rest = name;
  Index step = 0, rank = 0;
  if (!take(rest, "step", step) || !take(rest, ".rank", rank) || rest != ".safetensors") return std::nullopt;
  return std::pair(step, rank);
}

std::map<Index, std::map<Index, Path>> list_files(const Path& folder) {
  std::error_code error;
  fs::directory_iterator listing(folder, error);
  if (error) throw InputError("{}: {}; give the folder of a capture", folder.string(), error.message());
  std::map<Index, std::map<Index, Path>> files;
  for (const auto& item : listing) {
    const auto name = parse_name(item.path());
    if (!name) continue;
    if (const auto [other, fresh] = files[name->first].emplace(name->second, item.path()); !fresh) {
      throw InputError("{}: rank {} of step {} is repeated in {}; remove one", item.path().string(), name->second,
                       name->first, other->second.filename().string());
    }
  }
  if (files.empty()) {
    throw InputError("{}: no step<S>.rank<R>.safetensors file is in this folder; give the folder of a capture",
                     folder.string());
  }
  return files;
}

std::shared_ptr<const Step> load_step(Index number, const std::vector<Path>& files) {
  std::vector<Record> records(files.size());
  parallel_for(files.size(), [&](std::size_t i) {
    const std::string source = files[i].string();
    const Record& record = records[i] = read_record(read_safetensors(files[i]), source);
    if (std::pair<Index, Index>(record.step, record.rank) != parse_name(files[i])) {
      throw InputError(
          "{}: its header says step {}, rank {}, so it repeats or replaces another file; record the run again", source,
          record.step, record.rank);
    }
  });
  for (const Record& record : records) check_same_run(records[0], record);
  const int world = records[0].mesh.size();
  for (int rank = 0; rank < world; ++rank) {
    if (rank < std::ssize(records) && records[rank].rank == rank) continue;
    throw InputError(
        "{}: missing: step {} has {} of {} ranks; copy every rank's files into the folder, or record only steps that "
        "all ranks take",
        (files[0].parent_path() / file_name(number, rank)).string(), number, records.size(), world);
  }
  return std::make_shared<const Step>(std::move(records));
}

}  // namespace

Capture Capture::open(const Path& folder) {
  Capture capture;
  std::shared_ptr<const Step> first;
  std::size_t kept = 0;
  for (const auto& [number, by_rank] : list_files(folder)) {
    std::vector<Path> files;
    for (const auto& [rank, file] : by_rank) files.push_back(file);
    const auto step = load_step(number, files);
    const Index previous = std::min(step->first().previous_step.value_or(number - 1), number - 1);
    if (first && !capture.has(previous)) {
      throw InputError("{}: missing: steps must be consecutive; copy that step's files, or remove the later ones",
                       (folder / file_name(capture.steps_.rbegin()->first + 1, 0)).string());
    }
    if (!first) first = step;
    check_same_run(first->first(), step->first());
    if (kept < kMostKeptFiles) {
      capture.add(step);
    } else {
      capture.add(number, [number, files] { return load_step(number, files); });
    }
    kept += files.size();
  }
  return capture;
}

Capture Capture::of(std::vector<Record> records) {
  std::ranges::sort(records, {}, &Record::rank);
  std::map<Index, std::vector<Record>> by_step;
  for (Record& record : records) by_step[record.step].push_back(std::move(record));
  Capture capture;
  for (auto& [number, ranks] : by_step) {
    if (std::ssize(ranks) != ranks[0].mesh.size()) {
      throw InputError("step {} has {} of {} ranks; give every rank's record", number, ranks.size(),
                       ranks[0].mesh.size());
    }
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      if (ranks[rank].rank != rank)
        throw InputError("step {} lacks rank {}; give each rank's record once", number, rank);
    }
    capture.add(std::make_shared<const Step>(std::move(ranks)));
  }
  return capture;
}

void Capture::add(const std::shared_ptr<const Step>& step) {
  add(step->number(), [step] { return step; });
}

std::vector<Index> Capture::steps() const {
  std::vector<Index> numbers;
  numbers.reserve(steps_.size());
  for (const auto& [number, load] : steps_) numbers.push_back(number);
  return numbers;
}

std::shared_ptr<const Step> Capture::step(Index number) const { return steps_.at(number)(); }

Capture shifted(const Capture& capture, Index offset) {
  Capture moved;
  for (Index number : capture.steps()) {
    if (number + offset < 0) continue;
    moved.add(number + offset, [capture, number, offset] {
      std::vector<Record> records = capture.step(number)->records();
      for (Record& record : records) {
        record.step += offset;
        if (record.previous_step) *record.previous_step += offset;
        if (record.last_step) *record.last_step += offset;
        for (Audit& audit : record.audits) audit.step += offset;
      }
      return std::make_shared<const Step>(std::move(records));
    });
  }
  return moved;
}

std::vector<Path> files_in(const Path& folder) {
  std::vector<Path> files;
  std::error_code error;
  for (const auto& item : fs::directory_iterator(folder, error)) {
    if (parse_name(item.path())) files.push_back(item.path());
  }
  return files;
}

std::map<Index, std::vector<Path>> files_by_step(const Path& folder) {
  std::map<Index, std::vector<Path>> files;
  for (const Path& file : files_in(folder)) files[parse_name(file).value().first].push_back(file);
  return files;
}

void check_replaceable(const Path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error)) return;
  for (const auto& item : fs::directory_iterator(folder, error)) {
    if (parse_name(item.path())) continue;
    throw InputError("{}: holds {}, which is no capture file; choose another folder", folder.string(),
                     item.path().filename().string());
  }
  if (error) throw InputError("{}: {}; choose another folder", folder.string(), error.message());
}

void Capture::write(const Path& folder) const {
  const Path target = folder.has_filename() ? folder : folder.parent_path();
  check_replaceable(target);
  const auto beside = [&](std::string_view what) {
    return target.parent_path() / fmt::format(".{}.{}-{}", target.filename().string(), what, getpid());
  };
  const Path fresh = beside("new"), old = beside("old");
  std::error_code ignored;
  try {
    fs::create_directories(fresh);
    for (Index number : steps()) {
      const auto loaded = step(number);
      for (const Record& record : loaded->records()) {
        write_safetensors(fresh / file_name(number, record.rank), to_safetensors(record));
      }
    }
    if (fs::exists(target)) fs::rename(target, old);
    fs::rename(fresh, target);
  } catch (const std::exception& error) {
    fs::remove_all(fresh, ignored);
    fs::rename(old, target, ignored);
    throw InputError("{}: the capture was not written: {}", target.string(), error.what());
  }
  fs::remove_all(old, ignored);
}

}  // namespace gradparity::capture
