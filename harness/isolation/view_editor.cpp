#include "harness/isolation/view_editor.h"

#include <algorithm>
#include <fcntl.h>
#include <filesystem>

namespace gradparity::isolation {
namespace {

namespace fs = std::filesystem;

// Is made out of sight and then renamed, so that another supervisor never finds it half done.
struct Temporary {
  ~Temporary() { remove_tree(path); }

  std::string path;
};

void make_link(const std::string& target, const std::string& place) { checked(symlink(target.c_str(), place.c_str())); }

void make_empty_file(const std::string& place, mode_t mode) {
  const Descriptor made(checked(open(place.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, mode)));
}

mode_t permissions_of(const std::string& path) { return static_cast<mode_t>(fs::status(path).permissions()) & 0777; }

void check_free(const Node& node) {
  if (node.error != 0) fail(node.error);
  if (node.exists()) fail(EEXIST);
}

}  // namespace

std::string ViewEditor::place_to_read(const Node& node) const {
  if (node.existing().real.empty()) return stores_.shadow_of(node.path);
  // From an open folder the kernel tells us only its path, so one that was renamed must be known by its shadow.
  const bool has_moved = node.is_folder() && (node.real != node.path || (node.has_shadow && type_of(node.real) == 0));
  return has_moved ? make_shadow(node) : node.real;
}

std::string ViewEditor::place_to_create(const Node& node) const {
  check_free(node);
  if (node.is_direct) return node.path;
  writable_folder(folder_of(node));
  stores_.mark(node.path);
  std::string shadow = stores_.shadow_of(node.path);
  if (node.has_shadow) unlink(shadow.c_str());  // an alias of a file that someone else has removed
  return shadow;
}

std::string ViewEditor::place_to_bind(const Node& node) const {
  if (node.exists()) fail(EADDRINUSE);
  if (node.is_direct) return node.path;
  std::string socket = stores_.short_temporary();
  make_link(std::string(kAlias) + socket, place_to_create(node));
  return socket;
}

std::string ViewEditor::own_copy(const Node& file, bool emptied) const {
  if (file.is_direct || file.real.empty()) return place_to_read(file);
  make_shadow(folder_of(file));
  stores_.mark(file.path);
  const Temporary copy{stores_.temporary_for(file.path)};
  if (emptied) {
    make_empty_file(copy.path, 0600);
    chmod(copy.path.c_str(), permissions_of(file.real));
  } else {
    copy_file(file.real, copy.path);
  }
  std::string shadow = stores_.shadow_of(file.path);
  // Another supervisor may have been faster, and its rank be writing already.
  const bool settled = !file.has_shadow && (::link(copy.path.c_str(), shadow.c_str()) == 0 || errno == EEXIST);
  if (!settled) fs::rename(copy.path, shadow);
  return shadow;
}

std::string ViewEditor::writable_folder(const Node& folder) const {
  if (!folder.existing().is_folder()) fail(ENOTDIR);
  if (folder.is_direct) return folder.path;
  if (!folder.real.empty() && access(folder.real.c_str(), W_OK | X_OK) != 0 && errno != ENOENT) fail(errno);
  return make_shadow(folder);
}

std::string ViewEditor::make_shadow(const Node& folder) const {
  std::string shadow = stores_.shadow_of(folder.existing().path);
  if (folder.has_shadow) return shadow;
  make_shadow(folder_of(folder));
  const Temporary made{stores_.temporary_for(folder.path)};
  checked(mkdir(made.path.c_str(), 0700));
  chmod(made.path.c_str(), permissions_of(folder.real) | 0700);
  make_link(folder.real, join(made.path, kRealFolder));
  if (::rename(made.path.c_str(), shadow.c_str()) != 0 && errno != ENOTEMPTY && errno != EEXIST) fail(errno);
  return shadow;
}

// For a real entry that is no folder. It costs no copy.
void ViewEditor::make_stand_in(const Node& node, const std::string& place) const {
  make_link(node.type == S_IFLNK ? view_.target_of(node) : std::string(kAlias) + node.real, place);
}

void ViewEditor::check_removable(const Node& node, bool as_folder) const {
  if (node.existing().is_folder() != as_folder) fail(as_folder ? ENOTDIR : EISDIR);
  if (node.path == "/" || std::ranges::count(view_.own_folders(), node.path) > 0) fail(EBUSY);
  const auto is_content = [](const FolderEntry& entry) { return entry.name != "." && entry.name != ".."; };
  if (as_folder && std::ranges::any_of(view_.list(node), is_content)) fail(ENOTEMPTY);
}

// A shadow of the same name still shows.
void ViewEditor::hide_real(const Node& node) const {
  const Node folder = folder_of(node);
  const std::string removed = join(writable_folder(folder), kRemoved);
  if (node.is_direct || folder.real.empty() || type_of(join(folder.real, name_of(node.path))) == 0) return;
  stores_.mark(node.path);
  mkdir(removed.c_str(), 0700);
  make_empty_file(join(removed, name_of(node.path)), 0600);
}

void ViewEditor::remove(const Node& node, bool as_folder) const {
  check_removable(node, as_folder);
  hide_real(node);
  if (node.is_direct) {
    fs::remove(node.path);
  } else if (node.has_shadow) {
    remove_tree(stores_.shadow_of(node.path));
  }
}

void ViewEditor::rename(const Node& from, const Node& to) const {
  if (to.error != 0) fail(to.error);
  if (from.existing().path == to.path) return;
  if (is_within(to.path, from.path)) fail(EINVAL);
  if (std::ranges::count(view_.own_folders(), from.path) > 0) fail(EBUSY);
  if (to.exists()) check_removable(to, from.is_folder());
  // In a folder of ours an alias would mean nothing. As between file systems, `mv` and shutil.move then copy.
  if (to.is_direct && !from.is_direct && from.type != S_IFREG) fail(EXDEV);
  writable_folder(folder_of(from));
  writable_folder(folder_of(to));

  const std::string source = from.is_direct ? from.path : stores_.shadow_of(from.path);
  if (to.is_direct) {
    own_copy(from, false);
  } else if (!from.is_direct && from.is_folder()) {
    make_shadow(from);
  } else if (!from.is_direct && !from.has_shadow) {
    make_stand_in(from, source);
  }
  hide_real(from);
  if (!to.is_direct) stores_.mark(to.path);
  const std::string target = to.is_direct ? to.path : stores_.shadow_of(to.path);
  if (to.is_folder() && to.has_shadow) remove_tree(target);
  move(source, target, to);
}

// Two stores may be on different file systems where the real places are on one.
void ViewEditor::move(const std::string& source, const std::string& target, const Node& to) const {
  if (::rename(source.c_str(), target.c_str()) == 0) return;
  if (errno != EXDEV || to.is_direct) fail(errno);
  const Temporary copy{stores_.temporary_for(to.path)};
  fs::copy(source, copy.path, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
  fs::rename(copy.path, target);
  remove_tree(source);
}

void ViewEditor::link(const Node& from, const Node& to) const {
  if (from.existing().is_folder()) fail(EPERM);
  const std::string target = place_to_create(to);
  if (from.is_direct || from.real.empty()) {
    const int follow = is_within(from.path, "/proc") ? AT_SYMLINK_FOLLOW : 0;  // to a file that has no name yet
    checked(linkat(AT_FDCWD, place_to_read(from).c_str(), AT_FDCWD, target.c_str(), follow));
  } else if (to.is_direct) {
    fail(EXDEV);
  } else {
    make_stand_in(from, target);
  }
}

}  // namespace gradparity::isolation
