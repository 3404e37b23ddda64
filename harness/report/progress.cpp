#include "harness/report/progress.h"

#include <cstdio>
#include <unistd.h>

#include "harness/report/terminal.h"

namespace gradparity::report {

constexpr const char* kEraseLine = "\r\x1b[K";

Progress::Progress(std::size_t total, bool shown) : total_(total), shown_(shown) {}

Progress::~Progress() { clear(); }

void Progress::next(const std::string& label) {
  constexpr std::chrono::seconds kBetweenLogLines{5};
  constexpr std::size_t kNarrowTerminal = 79;  // a line that wraps could not be erased
  if (!shown_) return;
  const std::string line = shorten(fmt::format("[{}/{}] {}", ++started_, total_, label), kNarrowTerminal);
  if (is_terminal(STDERR_FILENO)) {
    std::fputs((kEraseLine + line).c_str(), stderr);
    drawn_ = true;
  } else if (const auto now = std::chrono::steady_clock::now(); now - last_line_ >= kBetweenLogLines) {
    std::fputs((line + '\n').c_str(), stderr);
    last_line_ = now;
  }
}

void Progress::clear() {
  if (std::exchange(drawn_, false)) std::fputs(kEraseLine, stderr);
}

}  // namespace gradparity::report
