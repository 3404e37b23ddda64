// A thread of the job that waits in a system call.
#pragma once

#include <fcntl.h>

#include "harness/isolation/posix.h"

namespace gradparity::isolation {

using Address = std::uint64_t;

// A subclass reaches its memory. Functions throw std::system_error with the code that the call should fail with.
class Caller {
 public:
  // What is placed for the call goes below `free_memory`, and takes at most `room` bytes.
  Caller(pid_t thread, Address free_memory, std::size_t room) : thread_(thread), free_(free_memory), room_(room) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  virtual ~Caller() = default;

  virtual std::string read(Address address, std::size_t size) const = 0;
  virtual void write(Address address, std::string_view bytes) const = 0;

  pid_t thread() const { return thread_; }
  pid_t process() const;

  std::string read_text(Address address) const;

  // Puts bytes, and a zero after them, into its memory for the length of the call.
  Address place(std::string_view bytes);

  // The link in /proc for a descriptor, or with AT_FDCWD for the working folder.
  std::string link_of(int descriptor) const;

  bool is_at_start(int descriptor) const;

  // The file that is mapped read-only and shared at an address; empty if none is.
  std::string file_mapped_at(Address address) const;

 private:
  pid_t thread_;
  Address free_;
  std::size_t room_;
};

template <class Plain>
std::string_view bytes_of(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace gradparity::isolation
