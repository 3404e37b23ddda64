// The file system as a job sees it: the real one, with the job's own changes laid over it.
#pragma once

#include <unordered_set>
#include <vector>

#include "harness/isolation/stores.h"

namespace gradparity::isolation {

// How changes are kept among the shadows. All is on disk, so that the supervisors of one job see the same.
//
//   a file or a link        the job's own, which hides a real one of that name
//   a link to kAlias/PATH   stands for the real file PATH, which the job has renamed or linked
//   a folder                shows its own entries, and those of the real folder that its link kRealFolder names, if any
//   FOLDER/kRemoved/NAME    the job has removed the real NAME
inline constexpr std::string_view kAlias = "/.gradparity-alias", kRealFolder = ".gradparity-real",
                                  kRemoved = ".gradparity-removed";

// What a path leads to.
struct Node {
  std::string path;  // the job's name for it, without links or dots
  std::string real;  // the real file or folder that shows here; empty if none does
  mode_t type = 0;   // S_IFMT bits; 0 if nothing has this name
  int error = 0;     // if not even its folder can be reached
  bool has_shadow = false;
  bool is_direct = false;    // no user's file, so the job writes to the real one: in /proc, /sys, or a folder of ours
  bool is_diverted = false;  // the kernel, given the same path, might reach something else

  bool exists() const { return type != 0; }
  bool is_folder() const { return type == S_IFDIR; }

  // Throws the error of a call that needs it to exist.
  const Node& existing() const;
};

struct FolderEntry {
  std::string name;
  ino_t inode = 0;
  unsigned char type = 0;  // as d_type
};

// Only reads. ViewEditor makes the changes.
class View {
 public:
  // `own_folders` must be free of links.
  View(const Stores& stores, Strings own_folders);

  const Stores& stores() const { return stores_; }
  const Strings& own_folders() const { return own_; }  // the stores too

  // Resolves an absolute path as the kernel would for the thread `caller`. `follow` is for a link at its end.
  Node find(std::string path, bool follow, pid_t caller = 0) const;

  std::string target_of(const Node& link) const;

  // Whether the kernel's listing of the folder is the job's too.
  bool is_listed_as_real(const Node& folder) const;
  std::vector<FolderEntry> list(const Node& folder) const;

 private:
  Node start_of(std::string& path, std::size_t& consumed) const;
  Node child_of(const Node& folder, std::string_view name) const;
  bool find_shadow(const Node& folder, Node& node) const;
  mode_t type_of_real(const std::string& path, bool is_direct) const;

  const Stores& stores_;
  Strings own_;
  mutable std::unordered_set<std::string> real_folders_;  // each import passes through the same dozen
};

}  // namespace gradparity::isolation
