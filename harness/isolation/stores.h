// Where the private files of a view are kept.
#pragma once

#include <list>
#include <optional>

#include "harness/core/text.h"
#include "harness/isolation/scratch_folder.h"

namespace gradparity::isolation {

// A store holds the private entry for /a/b as STORE/files/a/b, which is called its shadow. Most are in one store that
// all machines of a job share. Those under /dev/shm, /tmp and TMPDIR have a store in that place, so that they stay in
// memory, or on the machine's own disk.
class Stores {
 public:
  // Throws std::system_error if the shared store cannot be made.
  explicit Stores(const std::string& shared);

  std::string shadow_of(std::string_view path) const;

  // The job's name for a path that lies among the shadows, as the kernel gives it for an open file.
  std::optional<std::string> path_of_shadow(std::string_view shadow) const;

  // A tree in which the job's processes can look up a path, with one system call, to see if it is unchanged. It has a
  // file for each path that the job has changed, which stands for all below it too, and the folders that lead there.
  const std::string& marks() const { return marks_; }
  void mark(std::string_view path) const;

  // An unused name, on the same file system as the shadow of `path`.
  std::string temporary_for(std::string_view path) const;

  // An unused name that is short enough for a socket.
  std::string short_temporary() const;

  const Strings& roots() const { return roots_; }  // the places that have a store; "/" is the last
  Strings folders() const;

 private:
  struct Store {
    Store(std::string place, std::string path);

    std::string root;
    ScratchFolder folder;
    std::string files;
  };

  const Store& store_of(std::string_view path) const;
  void add_local(const char* place, const std::string& name);

  std::list<Store> stores_;  // the deepest root first
  Strings roots_;
  std::string marks_;
};

}  // namespace gradparity::isolation
