#include "harness/isolation/caches.h"

#include <algorithm>
#include <filesystem>
#include <fmt/format.h>
#include <pwd.h>

#include "harness/core/files.h"

namespace gradparity::isolation {
namespace {

namespace fs = std::filesystem;

// Locks, and work in progress.
const Strings kUnfinished{"lock", "*.lock", ".locks", "*.incomplete", "*.partial", "*.tmp", "tmp*", ".gradparity-*"};

std::string setting(const char* variable, const std::string& otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

// Only folders that these tools fill themselves: people keep checkpoints elsewhere under ~/.cache and HF_HOME.
Strings cache_folders() {
  const passwd* account = getpwuid(geteuid());
  const std::string user = setting("LOGNAME", setting("USER", account != nullptr ? account->pw_name : ""));
  const std::string home = setting("HOME", ""), cache = setting("XDG_CACHE_HOME", home + "/.cache");
  const std::string hugging_face = setting("HF_HOME", cache + "/huggingface");
  const Strings named{setting("HF_HUB_CACHE", hugging_face + "/hub"),
                      setting("HF_DATASETS_CACHE", hugging_face + "/datasets"),
                      setting("TORCH_HOME", cache + "/torch") + "/hub",
                      setting("TORCH_EXTENSIONS_DIR", cache + "/torch_extensions"),
                      setting("TORCHINDUCTOR_CACHE_DIR", setting("TMPDIR", "/tmp") + "/torchinductor_" + user),
                      setting("TRITON_CACHE_DIR", home + "/.triton/cache"),
                      setting("CUDA_CACHE_PATH", home + "/.nv/ComputeCache")};
  Strings folders;
  for (const std::string& name : named) {
    std::error_code error;
    Path folder = fs::weakly_canonical(fs::absolute(name, error), error);
    if (!folder.has_filename()) folder = folder.parent_path();
    // A variable that names the project, or what holds it, marks no cache.
    if (!error && !is_within(fs::current_path(error).native(), folder.native())) folders.push_back(folder);
  }
  return folders;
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

  void visit(const std::string& folder, bool in_cache) const {
    std::error_code error;
    for (fs::directory_iterator item(view_.stores().shadow_of(folder), error); item != end(item);
         item.increment(error)) {
      const std::string name = item->path().filename(), path = join(folder, name);
      if (name.starts_with(".gradparity-") || (in_cache && matches_any(kUnfinished, name))) continue;
      const Node node = view_.find(path, false);
      if (node.is_folder()) {
        visit(path, in_cache || std::ranges::count(caches_, path) > 0);
      } else if (node.exists() && node.real.empty() && type_of(path) == 0 && (in_cache || is_bytecode(path))) {
        keep(node);
      }
    }
  }

 private:
  static bool is_bytecode(const std::string& path) {
    const std::string folder = parent_of(path);
    return name_of(folder) == "__pycache__" && path.ends_with(".pyc") && type_of(parent_of(folder)) == S_IFDIR;
  }

  void keep(const Node& node) const {
    std::error_code error;
    fs::create_directories(parent_of(node.path), error);
    if (node.type == S_IFLNK) fs::create_symlink(view_.target_of(node), node.path, error);
    if (node.type == S_IFREG) add_file(view_.stores().shadow_of(node.path), node.path);
  }

  const View& view_;
  Strings caches_ = cache_folders();
};

}  // namespace

void keep_new_cache_files(const View& view) {
  const Keeper keeper(view);
  for (const std::string& root : view.stores().roots()) keeper.visit(root, false);
}

}  // namespace gradparity::isolation
