// Progress on standard error, so that standard output holds the report alone.
#pragma once

#include <chrono>
#include <string>

namespace gradparity::report {

// A terminal gets one line that is rewritten, and erased at the end. A log gets a line every few seconds, so a quick
// run leaves none.
class Progress {
 public:
  // `shown` is false in the processes that do not print.
  explicit Progress(std::size_t total, bool shown = true);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Announces the next of the `total` pieces of work: "[3/21] tp=4 bf16".
  void next(const std::string& label);

  // Erases the line. Call it before printing anything else.
  void clear();

 private:
  std::size_t total_, started_ = 0;
  bool shown_, drawn_ = false;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
};

}  // namespace gradparity::report
