#include "harness/isolation/stores.h"

#include <algorithm>
#include <fcntl.h>
#include <filesystem>
#include <fmt/format.h>
#include <random>

#include "harness/core/files.h"

namespace gradparity::isolation {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLocalPrefix = ".gradparity-view-";

std::string unused_name(const std::string& folder) {
  static std::mt19937_64 random(std::random_device{}());
  return join(folder, fmt::format("{:x}", random()));
}

// Anyone may make an entry in /tmp.
bool is_our_folder(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid();
}

// A supervisor that was killed leaves its store, which goes when its next user does.
void remove_abandoned(const Path& place) {
  for (const auto& item : fs::directory_iterator(place)) {
    if (name_of(item.path().native()).starts_with(kLocalPrefix) && is_our_folder(item.path()))
      const ScratchFolder visited(item.path());
  }
}

}  // namespace

Stores::Store::Store(std::string place, std::string path)
    : root(std::move(place)), folder(std::move(path)), files(join(folder.path(), "files")) {
  fs::create_directories(files + parent_of(root));
}

Stores::Stores(const std::string& shared) : marks_(join(shared, "marks")) {
  const std::string name = fmt::format("{}{:x}", kLocalPrefix, std::hash<std::string>()(shared));
  stores_.emplace_back("/", shared);
  for (const char* place : std::initializer_list<const char*>{"/dev/shm", "/tmp", std::getenv("TMPDIR")}) {
    if (place != nullptr) add_local(place, name);
  }
  stores_.sort([](const Store& one, const Store& other) { return one.root.size() > other.root.size(); });
  for (const Store& store : stores_) roots_.push_back(store.root);
  mark("/dev/shm");  // as a whole, since each batch of a DataLoader is a file there
}

void Stores::add_local(const char* place, const std::string& name) {
  try {
    const std::string root = fs::canonical(place), folder = join(root, name);
    if (std::ranges::count(stores_, root, &Store::root) > 0) return;
    remove_abandoned(root);
    mkdir(folder.c_str(), 0700);
    if (is_our_folder(folder)) stores_.emplace_back(root, folder);
  } catch (const std::system_error&) {
    return;  // the shared store serves for a place that is missing or read-only
  }
}

const Stores::Store& Stores::store_of(std::string_view path) const {
  return *std::ranges::find_if(stores_, [&](const Store& store) { return is_within(path, store.root); });
}

std::string Stores::shadow_of(std::string_view path) const {
  return std::string(store_of(path).files).append(path == "/" ? "" : path);
}

std::optional<std::string> Stores::path_of_shadow(std::string_view shadow) const {
  for (const Store& store : stores_) {
    if (is_within(shadow, store.files))
      return std::string(shadow == store.files ? "/" : shadow.substr(store.files.size()));
  }
  return std::nullopt;
}

void Stores::mark(std::string_view path) const {
  const std::string file = marks_ + std::string(path);
  // Another supervisor may be marking a path above or below this one.
  for (mode_t type = 0; (type = type_of(file)) != S_IFREG && (type != 0 || errno != ENOTDIR);) {
    if (type == S_IFDIR) remove_tree(file);
    std::error_code ignored;
    fs::create_directories(parent_of(file), ignored);
    const Descriptor made(open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (made < 0 && errno != ENOTDIR && errno != EISDIR) fail(errno);
  }
}

std::string Stores::temporary_for(std::string_view path) const { return unused_name(store_of(path).folder.path()); }

std::string Stores::short_temporary() const { return unused_name(std::ranges::min(folders(), {}, &std::string::size)); }

Strings Stores::folders() const {
  Strings all;
  for (const Store& store : stores_) all.push_back(store.folder.path());
  return all;
}

}  // namespace gradparity::isolation
