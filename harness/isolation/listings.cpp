#include <algorithm>
#include <dirent.h>
#include <sys/syscall.h>

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {
namespace {

std::string record_of(const FolderEntry& entry) {
  constexpr std::size_t kHead = offsetof(dirent64, d_name);
  dirent64 head{};
  head.d_ino = entry.inode;
  head.d_off = 1;
  head.d_reclen = ((kHead + entry.name.size()) / 8 + 1) * 8;
  head.d_type = entry.type;
  std::string record = std::string(bytes_of(head).substr(0, kHead)) + entry.name;
  record.resize(head.d_reclen);
  return record;
}

}  // namespace

void Listings::answer(const Caller& caller, const Node& folder, Call& call) {
  if (!folder.is_folder() || view_.is_listed_as_real(folder)) return;
  const int descriptor = static_cast<int>(call.arguments[0]);
  Unread& unread = unread_[caller.process()][descriptor];
  if (caller.is_at_start(descriptor)) {
    unread = {folder.path, view_.list(folder)};
    std::ranges::reverse(unread.entries);
  }
  if (unread.folder != folder.path) return;  // the kernel began this listing, before the job changed the folder

  std::string records;
  for (; !unread.entries.empty(); unread.entries.pop_back()) {
    const std::string record = record_of(unread.entries.back());
    if (records.size() + record.size() > static_cast<unsigned>(call.arguments[2])) break;
    records += record;
  }
  if (records.empty()) {
    if (!unread.entries.empty()) fail(EINVAL);
    unread.entries.shrink_to_fit();
    call.is_answered = true;
    return;
  }
  caller.write(call.arguments[1], records);
  // This seek returns the number of bytes, as getdents64 must. It also leaves the start, so that a rewind shows.
  call = {SYS_lseek, {call.arguments[0], records.size(), SEEK_SET}};
}

}  // namespace gradparity::isolation
