#include "harness/isolation/mailbox.h"

#include <fstream>
#include <sstream>

#include "harness/core/files.h"
#include "harness/isolation/posix.h"

namespace gradparity::isolation {

std::string Mailbox::path_of(Message message) const { return join(folder_, std::to_string(static_cast<int>(message))); }

void Mailbox::send(Message message, std::string_view text) const { write_file(path_of(message), {text}); }

void Mailbox::send_list(Message message, const Strings& texts) const {
  std::string all;
  for (const std::string& text : texts) all.append(text).push_back('\0');
  send(message, all);
}

std::optional<std::string> Mailbox::read(Message message) const {
  std::ifstream file(path_of(message));
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

Strings Mailbox::read_list(Message message) const {
  std::istringstream all(read(message).value_or(""));
  Strings texts;
  for (std::string text; std::getline(all, text, '\0');) texts.push_back(text);
  return texts;
}

}  // namespace gradparity::isolation
