#include <algorithm>
#include <filesystem>
#include <fmt/format.h>
#include <pwd.h>
#include <regex>

#include "harness/core/files.h"
#include "harness/isolation/supervisor.h"

namespace gradparity::isolation {
namespace {

namespace fs = std::filesystem;

std::string setting(const char* variable, const std::string& otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

struct Cache {
  std::string folder;
  std::regex entries;  // the paths within it that its tool makes; people keep checkpoints in such folders too
};

std::vector<Cache> known_caches() {
  const passwd* account = getpwuid(geteuid());
  const std::string user = setting("LOGNAME", setting("USER", account != nullptr ? account->pw_name : ""));
  const std::string home = setting("HOME", ""), cache = setting("XDG_CACHE_HOME", home + "/.cache");
  const std::string hugging_face = setting("HF_HOME", cache + "/huggingface");
  const std::vector<std::pair<std::string, const char*>> named{
      {setting("HF_HUB_CACHE", hugging_face + "/hub"), "(models|datasets)--.*"},
      {setting("HF_DATASETS_CACHE", hugging_face + "/datasets"), R"(downloads/.*|([^/]+/){2}[\d.]+/[\da-f]{16,}/.*)"},
      {setting("TORCH_HOME", cache + "/torch") + "/hub", ".*"},
      {setting("TORCH_EXTENSIONS_DIR", cache + "/torch_extensions"), R"(.*(\.(so|o|cpp|cu|ninja)|/\.ninja_\w+))"},
      {setting("TORCHINDUCTOR_CACHE_DIR", setting("TMPDIR", "/tmp") + "/torchinductor_" + user),
       R"((fxgraph|aotautograd|triton)/.*|\w\w/\w{40,}\.[^/]*)"},
      {setting("TRITON_CACHE_DIR", home + "/.triton/cache"), R"([\w-]{32,}/[^/]+)"}};
  std::vector<Cache> caches;
  for (const auto& [name, entries] : named) {
    std::error_code error;
    Path folder = fs::weakly_canonical(fs::absolute(name, error), error);
    if (!folder.has_filename()) folder = folder.parent_path();
    // A variable that names the project, or what holds it, marks no cache.
    if (!error && !is_within(fs::current_path(error).native(), folder.native()))
      caches.push_back({folder, std::regex(entries)});
  }
  return caches;
}

// The file appears whole or not at all, and `link` never replaces one.
void add_file(const std::string& shadow, const std::string& path) {
  if (link(shadow.c_str(), path.c_str()) == 0 || errno != EXDEV) return;
  const std::string copy = fmt::format("{}.gradparity-{}.tmp", path, getpid());
  try {
    copy_file(shadow, copy);
    link(copy.c_str(), path.c_str());
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::file_exists) return;
  }
  unlink(copy.c_str());
}

class Keeper {
 public:
  explicit Keeper(const View& view) : view_(view) {}

  void visit(const std::string& folder) const {
    std::error_code error;
    for (fs::directory_iterator item(view_.stores().shadow_of(folder), error); item != end(item);
         item.increment(error)) {
      const std::string name = item->path().filename(), path = join(folder, name);
      if (name == kRealFolder || name == kRemoved) continue;
      const Node node = view_.find(path, false);
      if (node.exists() && node.real.empty() && type_of(path) == 0 && (is_cached(path) || is_bytecode(path)))
        keep(node);
      if (node.is_folder()) visit(path);
    }
  }

 private:
  bool is_cached(const std::string& path) const {
    return std::ranges::any_of(caches_, [&](const Cache& cache) {
      const std::string inside = path.starts_with(cache.folder + "/") ? path.substr(cache.folder.size() + 1) : "";
      const bool is_unfinished = matches_any({"*.incomplete", "*.incomplete/*", "*.partial"}, inside);
      return !inside.empty() && std::regex_match(inside, cache.entries) && !is_unfinished;
    });
  }

  static bool is_bytecode(const std::string& path) {
    const std::string folder = parent_of(path);
    return name_of(folder) == "__pycache__" && path.ends_with(".pyc") && type_of(parent_of(folder)) == S_IFDIR;
  }

  void keep(const Node& node) const {
    std::error_code error;
    fs::create_directories(node.is_folder() ? node.path : parent_of(node.path), error);
    if (node.type == S_IFLNK) fs::create_symlink(view_.target_of(node), node.path, error);
    if (node.type == S_IFREG) add_file(view_.stores().shadow_of(node.path), node.path);
  }

  const View& view_;
  std::vector<Cache> caches_ = known_caches();
};

}  // namespace

void keep_new_cache_files(const View& view) {
  const Keeper keeper(view);
  for (const std::string& root : view.stores().roots()) keeper.visit(root);
}

}  // namespace gradparity::isolation
