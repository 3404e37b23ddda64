// Paths as plain bytes, and system calls that fail with the code that the job must get.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>
#include <utility>
#include <vector>

namespace gradparity::isolation {

[[noreturn]] inline void fail(int code) { throw std::system_error(code, std::generic_category()); }

// The result of a system call. Throws std::system_error if it failed.
template <class Result>
Result checked(Result result) {
  if (result < 0) fail(errno);
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }

 private:
  int number_;
};

// These four take absolute paths without a trailing slash.
std::string join(std::string_view folder, std::string_view name);
std::string parent_of(std::string_view path);
std::string_view name_of(std::string_view path);
bool is_within(std::string_view path, std::string_view folder);  // the folder itself too

// The S_IFMT bits of the entry itself; 0, with errno set, if there is none.
mode_t type_of(const std::string& path);

// A symbolic link's target; empty if it is none.
std::string read_link(const std::string& path);

inline std::string own_program() { return read_link("/proc/self/exe"); }

bool is_same_file(const struct stat& one, const struct stat& other);

// Copies a file with its mode and times. Holes stay holes, and blocks are shared where the file system can.
void copy_file(const std::string& from, const std::string& to);

// Removes all that it can, also from folders that were made read-only. It follows no link.
void remove_tree(const std::string& path);

// A null-terminated array of pointers into `texts`, as exec takes it.
std::vector<char*> pointers_to(std::vector<std::string>& texts);

}  // namespace gradparity::isolation
