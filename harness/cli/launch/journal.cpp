#include "harness/cli/launch/journal.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "harness/core/error.h"
#include "harness/core/fields.h"

namespace gradparity::cli::launch {
namespace {

namespace fs = std::filesystem;

struct Change {
  std::string was;
  Path kept;
};

std::map<Path, Change> read_changes(const Path& journal) {
  std::map<Path, Change> changes;
  for (const auto& item : fs::directory_iterator(journal)) {
    if (item.path().extension() != ".json") continue;
    const std::string source = item.path().string();
    const Json json = parse_json(read_file(item.path(), 1 << 16), source);
    const Value entry(json, source);
    changes[entry["path"].string()] = {entry["was"].string(), Path(item.path()).replace_extension(".data")};
  }
  return changes;
}

bool is_plain_file(const Path& path) { return fs::is_regular_file(fs::symlink_status(path)); }

void put_back(const Path& kept, const Path& path) {
  // A file that was written to gets its bytes back in place, so that its owner and its other names stay.
  if (is_plain_file(path) && is_plain_file(kept)) {
    if (fs::equivalent(kept, path)) return;
    if (fs::hard_link_count(kept) == 1 && fs::hard_link_count(path) > 1) {
      fs::copy_file(kept, path, fs::copy_options::overwrite_existing);
      return fs::last_write_time(path, fs::last_write_time(kept));
    }
  }
  fs::create_directories(path.parent_path());
  std::error_code elsewhere;
  fs::rename(kept, path, elsewhere);
  if (!elsewhere) return;
  const Path beside = path.string() + ".gradparity";
  fs::copy(kept, beside, fs::copy_options::copy_symlinks | fs::copy_options::overwrite_existing);
  if (is_plain_file(kept)) fs::last_write_time(beside, fs::last_write_time(kept));
  fs::rename(beside, path);
}

}  // namespace

void undo_changes(const Path& journal) {
  const std::map<Path, Change> changes = read_changes(journal);
  // A folder goes only if it is empty, since what else lies there is not known to be the job's.
  std::error_code ignored;
  for (const auto& [path, change] : std::views::reverse(changes)) {
    if (change.was == "nothing") fs::remove(path, ignored);
  }
  std::string problem;
  for (const auto& [path, change] : changes) {
    try {
      if (change.was == "folder") fs::create_directories(path);
      if (change.was == "file") put_back(change.kept, path);
    } catch (const fs::filesystem_error& error) {
      problem = fmt::format("the job changed {}, which cannot be put back: {}; what it held is in {}", path.string(),
                            error.code().message(), change.kept.string());
    }
  }
  if (!problem.empty()) throw Unavailable("{}", problem);
  fs::remove_all(journal);
}

}  // namespace gradparity::cli::launch
