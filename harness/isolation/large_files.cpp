#include <algorithm>
#include <filesystem>

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {

bool LargeFiles::may_copy(const Node& file) {
  constexpr off_t kAlwaysCopied = 64 << 10;  // a lock file, a database's journal
  const auto size = static_cast<off_t>(std::filesystem::file_size(file.real));
  if (size <= kAlwaysCopied) return true;
  if (size > allowance_ || is_lent(file.real)) return false;
  allowance_ -= size;
  return true;
}

bool LargeFiles::lend(const Node& file) {
  const auto covers = [&](const std::string& known) { return is_within(file.real, known); };
  if (std::ranges::any_of(known_, covers) || may_copy(file)) return false;
  if (lent_.empty()) mailbox_.send(Message::lent, file.real);
  lent_.insert(file.real);
  return true;
}

void LargeFiles::on_write(const std::string& real) const {
  if (is_lent(real) && !mailbox_.read(Message::needs_copy)) mailbox_.send(Message::needs_copy, real);
}

}  // namespace gradparity::isolation
