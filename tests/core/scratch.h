// A folder that lasts as long as a test.
#pragma once

#include <cstdlib>
#include <stdexcept>

#include "harness/core/files.h"

namespace gradparity::tests {

class Scratch {
 public:
  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "gradparity-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path_ = name;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  Path operator/(const Path& name) const { return path_ / name; }
  auto files() const { return std::distance(std::filesystem::directory_iterator(path_), {}); }

 private:
  Path path_;
};

}  // namespace gradparity::tests
