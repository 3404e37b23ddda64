#include "harness/isolation/view.h"

#include <algorithm>
#include <dirent.h>
#include <memory>

namespace gradparity::isolation {
namespace {

constexpr int kMostLinks = 40;  // the kernel's own limit

// Such as /proc/1/fd/3 for a pipe or a deleted file, which the kernel follows whatever its text is.
bool leads_to_no_path(const std::string& link, const std::string& target) {
  struct stat behind{}, named{};
  return stat(link.c_str(), &behind) == 0 &&
         (lstat((target.starts_with('/') ? target : join(parent_of(link), target)).c_str(), &named) != 0 ||
          !is_same_file(behind, named));
}

std::vector<FolderEntry> read_folder(const std::string& path) {
  std::vector<FolderEntry> entries;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (!folder && errno != ENOENT) fail(errno);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr)
    entries.push_back({entry->d_name, entry->d_ino, entry->d_type});
  return entries;
}

}  // namespace

const Node& Node::existing() const {
  if (!exists()) fail(error != 0 ? error : ENOENT);
  return *this;
}

View::View(const Stores& stores, Strings own_folders) : stores_(stores), own_(std::move(own_folders)) {
  std::ranges::move(stores.folders(), std::back_inserter(own_));
}

Node View::find(std::string path, bool follow, pid_t caller) const {
  std::size_t next = 0;
  Node node = start_of(path, next);
  const auto go_on_from = [&](const std::string& start) {
    const bool was_diverted = node.is_diverted;
    path = start + path.substr(next);
    node = start_of(path, next);
    node.is_diverted |= was_diverted;
  };
  const auto failure = [&](int error) { return Node{.error = error, .is_diverted = node.is_diverted}; };

  for (int links = 0; next < path.size();) {
    if (node.exists() && !node.is_folder()) return failure(ENOTDIR);
    const std::size_t begin = path.find_first_not_of('/', next);
    if (begin == std::string::npos) break;
    if (!node.exists()) return failure(ENOENT);
    next = std::min(path.find('/', begin), path.size());
    const std::string_view name = std::string_view(path).substr(begin, next - begin);
    if (name == "..") {
      go_on_from(parent_of(node.path));
    } else if (name != ".") {
      node = child_of(node, name);
      if (node.error != 0) return node;
      if (const auto shown = node.is_direct ? stores_.path_of_shadow(node.path) : std::nullopt) {
        node.is_diverted = true;
        go_on_from(*shown);
      } else if (node.type == S_IFLNK && (follow || next < path.size())) {
        if (++links > kMostLinks) return failure(ELOOP);
        const bool is_self = node.path == "/proc/self" || node.path == "/proc/thread-self";
        const std::string target = is_self ? std::to_string(caller) : target_of(node);
        if (!is_self && next == path.size() && is_within(node.path, "/proc") && leads_to_no_path(node.path, target))
          break;
        go_on_from(target.starts_with('/') ? target : join(parent_of(node.path), target));
      }
    }
  }
  return node;
}

// Our own folders stay within reach even when the job has removed or renamed what holds them.
Node View::start_of(std::string& path, std::size_t& consumed) const {
  const auto shown = stores_.path_of_shadow(path);
  if (shown) path = *shown;
  const auto own = std::ranges::find_if(own_, [&](const std::string& folder) { return is_within(path, folder); });
  const bool is_own = own != own_.end();
  const std::string start = is_own ? *own : "/";
  consumed = is_own ? start.size() : 0;
  return {.path = start,
          .real = start,
          .type = S_IFDIR,
          .has_shadow = !is_own,
          .is_direct = is_own,
          .is_diverted = shown.has_value()};
}

Node View::child_of(const Node& folder, std::string_view name) const {
  Node node{.path = join(folder.path, name), .is_diverted = folder.is_diverted};
  node.is_direct =
      folder.is_direct || node.path == "/proc" || node.path == "/sys" || std::ranges::count(own_, node.path) > 0;
  if (!node.is_direct && (find_shadow(folder, node) || folder.real.empty())) return node;
  std::string real = node.is_direct ? node.path : join(folder.real, name);
  node.type = type_of_real(real, node.is_direct);
  if (node.exists()) {
    node.real = std::move(real);
  } else if (errno != ENOENT) {
    node.error = errno;
  }
  return node;
}

// Whether the job has made, changed or removed the entry.
bool View::find_shadow(const Node& folder, Node& node) const {
  if (!folder.has_shadow && std::ranges::count(stores_.roots(), node.path) == 0) return false;
  const std::string shadow = stores_.shadow_of(node.path);
  node.type = type_of(shadow);
  node.has_shadow = node.exists();
  if (!node.has_shadow) {
    const bool removed = folder.has_shadow && !folder.real.empty() &&
                         type_of(join(join(stores_.shadow_of(folder.path), kRemoved), name_of(node.path))) != 0;
    node.is_diverted |= removed;
    return removed;
  }
  if (node.is_folder()) {
    node.real = read_link(join(shadow, kRealFolder));
  } else if (const std::string target = node.type == S_IFLNK ? read_link(shadow) : ""; target.starts_with(kAlias)) {
    node.real = target.substr(kAlias.size());
    node.type = type_of(node.real);
  }
  node.is_diverted |= node.real != node.path;
  return true;
}

mode_t View::type_of_real(const std::string& path, bool is_direct) const {
  if (real_folders_.contains(path)) return S_IFDIR;
  const mode_t type = type_of(path);
  if (type == S_IFDIR && !is_direct) real_folders_.insert(path);
  return type;
}

std::string View::target_of(const Node& link) const {
  return read_link(link.real.empty() ? stores_.shadow_of(link.path) : link.real);
}

// Ours are left out of listings, so that a job which empties a folder does not take them.
bool View::is_listed_as_real(const Node& folder) const {
  const auto is_inside = [&](const std::string& path) { return path != "/" && parent_of(path) == folder.path; };
  return !folder.has_shadow && (folder.is_direct || std::ranges::none_of(own_, is_inside));
}

std::vector<FolderEntry> View::list(const Node& folder) const {
  std::vector<FolderEntry> entries;
  std::unordered_set<std::string> settled{std::string(kRealFolder), std::string(kRemoved)};
  const auto add = [&](FolderEntry entry) {
    if (settled.insert(entry.name).second) entries.push_back(std::move(entry));
  };
  for (const std::string& own : own_) {
    if (parent_of(own) == folder.path) settled.emplace(name_of(own));
  }
  for (const std::string& root : stores_.roots()) {
    if (root != "/" && parent_of(root) == folder.path && child_of(folder, name_of(root)).is_folder())
      add({std::string(name_of(root)), 1, DT_DIR});
  }
  if (folder.has_shadow) {
    const std::string shadow = stores_.shadow_of(folder.path);
    for (FolderEntry& entry : read_folder(shadow)) {
      if (entry.type == DT_LNK) entry.type = IFTODT(child_of(folder, entry.name).type);
      add(std::move(entry));
    }
    for (FolderEntry& removed : read_folder(join(shadow, kRemoved))) settled.insert(std::move(removed.name));
  }
  if (!folder.real.empty()) std::ranges::for_each(read_folder(folder.real), add);
  return entries;
}

}  // namespace gradparity::isolation
