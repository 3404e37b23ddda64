#include "harness/isolation/caller.h"

#include <fmt/format.h>
#include <fstream>
#include <sstream>

namespace gradparity::isolation {
namespace {

// From a file of /proc with lines such as "pos:  0".
long long field_of(const std::string& file, std::string_view name) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(name)) return std::strtoll(line.c_str() + name.size(), nullptr, 0);
  }
  fail(EBADF);
}

}  // namespace

pid_t Caller::process() const { return field_of(fmt::format("/proc/{}/status", thread_), "Tgid:"); }

std::string Caller::read_text(Address address) const {
  constexpr std::size_t kPiece = 512, kLongest = 1 << 17;  // a piece never crosses into a page that may be missing
  for (std::string text; text.size() < kLongest;) {
    const Address next = address + text.size();
    text += read(next, kPiece - next % kPiece);
    if (const std::size_t end = text.find('\0'); end != std::string::npos) return text.erase(end);
  }
  fail(ENAMETOOLONG);
}

Address Caller::place(std::string_view bytes) {
  const std::size_t size = (bytes.size() / 16 + 1) * 16;
  if (size > room_) fail(ENAMETOOLONG);
  room_ -= size;
  free_ -= size;
  write(free_, std::string(bytes).append(size - bytes.size(), '\0'));
  return free_;
}

std::string Caller::link_of(int descriptor) const {
  return descriptor == AT_FDCWD ? fmt::format("/proc/{}/cwd", thread_)
                                : fmt::format("/proc/{}/fd/{}", thread_, descriptor);
}

bool Caller::is_at_start(int descriptor) const {
  return field_of(fmt::format("/proc/{}/fdinfo/{}", thread_, descriptor), "pos:") == 0;
}

std::string Caller::file_mapped_at(Address address) const {
  std::ifstream lines(fmt::format("/proc/{}/maps", thread_));
  for (std::string line; std::getline(lines, line);) {
    Address begin = 0, end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access;
    const std::size_t path = line.find('/');
    if (begin <= address && address < end && access == "r--s" && path != std::string::npos) return line.substr(path);
  }
  return "";
}

}  // namespace gradparity::isolation
