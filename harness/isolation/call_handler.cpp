#include "harness/isolation/call_handler.h"

#include <algorithm>
#include <cstring>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

namespace gradparity::isolation {

// One call. A function that returns without an answer lets the kernel run the call, as it then stands.
class CallHandler::Handling {
 public:
  Handling(CallHandler& handler, const CallRule& rule, Caller& caller, Call& call)
      : handler_(handler),
        view_(handler.view_),
        editor_(handler.editor_),
        large_files_(handler.large_files_),
        rule_(rule),
        caller_(caller),
        call_(call) {}

  void run() {
    switch (rule_.action) {
      case Action::look: return look(find());
      case Action::status: return status();
      case Action::read_link: return read_link_in_proc();
      case Action::open: return open(static_cast<int>(after_path(1)));
      case Action::open_emptied: return open(O_WRONLY | O_CREAT | O_TRUNC);
      case Action::create: return divert(editor_.place_to_create(find()));
      case Action::change: return change();
      case Action::truncate: return truncate();
      case Action::remove: return remove((flags() & AT_REMOVEDIR) != 0);
      case Action::remove_folder: return remove(true);
      case Action::rename: return rename();
      case Action::link: return link();
      case Action::run: return run_program();
      case Action::list: return handler_.listings_.answer(caller_, find(), call_);
      case Action::working_folder: return working_folder();
      case Action::bind:
      case Action::connect: return socket();
      case Action::map: return map();
      case Action::write: return write();
      case Action::lock: return lock();
      case Action::remount:
        refuse(
            "it mounts a file system or changes its root, as a container does, where its files cannot be protected; "
            "run gradparity inside the container");
      case Action::absent: fail(ENOSYS);
    }
  }

 private:
  int number_in(int argument) const { return static_cast<int>(call_.arguments.at(argument)); }
  int flags() const { return rule_.flags == kNone ? 0 : number_in(rule_.flags); }
  std::uint64_t& after_path(int places) const { return call_.arguments.at(rule_.path + places); }
  std::string open_file() const { return read_link(caller_.link_of(number_in(rule_.descriptor))); }

  template <class Plain>
  Plain read(Address address, std::size_t size = sizeof(Plain)) const {
    Plain value{};
    std::memcpy(&value, caller_.read(address, size).data(), size);
    return value;
  }

  void answer(long value = 0) {
    call_.is_answered = true;
    call_.answer = value;
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    handler_.mailbox_.send(Message::refused, reason);
    fail(EPERM);
  }

  void divert(const std::string& place) { after_path(0) = caller_.place(place); }

  bool names_no_path() const {
    return rule_.path == kNone || after_path(0) == 0 ||
           ((flags() & AT_EMPTY_PATH) != 0 && caller_.read(after_path(0), 1)[0] == '\0');
  }

  bool follows() const { return rule_.follows && (flags() & AT_SYMLINK_NOFOLLOW) == 0; }
  Node find() const { return find(follows()); }

  Node find(bool follow) const {
    if (!names_no_path()) return find_argument(0, follow);
    if (rule_.descriptor == kNone) fail(EFAULT);
    return view_.find(caller_.link_of(number_in(rule_.descriptor)), true, caller_.thread());
  }

  // A path and the folder that it is relative to. `which` is 1 for the second path of a rename or a link.
  std::pair<int, std::string> path_argument(int which) const {
    if (rule_.descriptor == kNone) return {AT_FDCWD, caller_.read_text(after_path(which))};
    return {number_in(rule_.descriptor + 2 * which), caller_.read_text(after_path(2 * which))};
  }

  Node find_argument(int which, bool follow) const {
    const auto [folder, path] = path_argument(which);
    return find_path(folder, path, follow);
  }

  Node find_path(int folder, const std::string& path, bool follow) const {
    if (path.empty()) return {.error = ENOENT};
    if (path[0] == '/') return view_.find(path, follow, caller_.thread());
    const std::string start = read_link(caller_.link_of(folder));
    if (!start.starts_with('/')) fail(start.empty() ? EBADF : ENOTDIR);
    return view_.find(join(start, path), follow, caller_.thread());
  }

  // Most calls are of this kind, and go on unchanged.
  void look(const Node& node) {
    if (node.is_diverted && !names_no_path()) divert(editor_.place_to_read(node));
  }

  // Python lists a folder again only if its time has changed, and would otherwise miss a module that the job wrote.
  void status() {
    const Node node = find();
    struct stat shown{}, shadow{};
    if (!follows() || !node.is_folder() || !node.has_shadow || stat(editor_.place_to_read(node).c_str(), &shown) != 0 ||
        stat(view_.stores().shadow_of(node.path).c_str(), &shadow) != 0)
      return look(node);
    shown.st_mtim = std::ranges::max(shown.st_mtim, shadow.st_mtim, {},
                                     [](const timespec& time) { return std::pair(time.tv_sec, time.tv_nsec); });
    caller_.write(after_path(1), bytes_of(shown));
    answer();
  }

  // The links of /proc would show the job where its files really are.
  void read_link_in_proc() {
    const Node node = find();
    const bool in_proc = node.type == S_IFLNK && is_within(node.path, "/proc");
    const auto shown = in_proc ? view_.stores().path_of_shadow(view_.target_of(node)) : std::nullopt;
    if (!shown) return look(node);
    const std::string text = shown->substr(0, static_cast<unsigned>(after_path(2)));
    caller_.write(after_path(1), text);
    answer(static_cast<long>(text.size()));
  }

  void working_folder() {
    const auto shown = view_.stores().path_of_shadow(read_link(caller_.link_of(AT_FDCWD)));
    if (!shown) return;
    if (shown->size() >= call_.arguments[1]) fail(ERANGE);
    caller_.write(call_.arguments[0], {shown->c_str(), shown->size() + 1});
    answer(static_cast<long>(shown->size()) + 1);
  }

  void open(int how) {
    if ((how & O_PATH) != 0) how &= O_NOFOLLOW;
    const bool creates = (how & O_CREAT) != 0, must_be_new = creates && (how & O_EXCL) != 0;
    const bool empties = (how & O_TRUNC) != 0, writes = empties || (how & O_ACCMODE) != O_RDONLY;
    const Node node = find_argument(0, (how & O_NOFOLLOW) == 0 && !must_be_new);
    if ((!creates && !writes) || (node.is_direct && !node.is_diverted)) return look(node);
    if (node.is_direct) return divert(node.path);
    if ((how & O_TMPFILE) == O_TMPFILE) return divert(editor_.writable_folder(node));
    if (must_be_new || (creates && !node.exists())) return divert(editor_.place_to_create(node));
    if (writes && node.type == S_IFBLK) refuse(fmt::format("it writes to the disk {}; write to a file", node.path));
    if (!writes || node.existing().type != S_IFREG || node.real.empty()) return divert(editor_.place_to_read(node));

    checked(access(node.real.c_str(), W_OK));
    if (empties || (how & O_ACCMODE) != O_RDWR || !large_files_.lend(node))
      return divert(editor_.own_copy(node, empties));
    after_path(1) = how & ~(O_ACCMODE | O_CREAT);
    divert(node.real);
  }

  // A real folder or large file keeps its mode and times, and so does a real file that is open for reading.
  void change() {
    if (names_no_path()) {
      const std::string file = open_file();
      const auto holds_it = [&](const std::string& folder) { return is_within(file, folder); };
      if (file.starts_with('/') && std::ranges::none_of(view_.own_folders(), holds_it)) answer();
      return;
    }
    const Node node = find();
    // Behind a link of /proc may be a real file, under another of its names.
    if (node.existing().is_direct && is_within(node.path, "/proc")) return answer();
    if (node.is_direct || node.real.empty()) return divert(editor_.place_to_read(node));
    if (node.type != S_IFREG || !large_files_.may_copy(node)) return answer();
    divert(editor_.own_copy(node, false));
  }

  void truncate() {
    const Node node = find();
    if (node.existing().type != S_IFREG) fail(node.is_folder() ? EISDIR : EINVAL);
    if (!node.real.empty()) checked(access(node.real.c_str(), W_OK));
    divert(editor_.own_copy(node, after_path(1) == 0));
  }

  // The kernel does not remove or rename what a link leads to, nor a folder by the name of ".".
  Node find_entry(int which) const {
    const auto [folder, given] = path_argument(which);
    const std::string path = given.substr(0, std::max<std::size_t>(given.find_last_not_of('/') + 1, 1));
    if (name_of(path) == "." || name_of(path) == "..") fail(EINVAL);
    Node node = find_path(folder, path, false);
    if (path != given && node.exists() && !node.is_folder()) fail(ENOTDIR);
    return node;
  }

  void remove(bool as_folder) {
    editor_.remove(find_entry(0), as_folder);
    answer();
  }

  void rename() {
    if ((flags() & ~RENAME_NOREPLACE) != 0) fail(EINVAL);  // as on NFS
    const Node from = find_entry(0).existing(), to = find_entry(1);
    if (flags() != 0 && to.exists()) fail(EEXIST);
    editor_.rename(from, to);
    answer();
  }

  // Two names of a small file must share one copy, so that a write through either shows in both.
  void link() {
    Node from = find((flags() & AT_SYMLINK_FOLLOW) != 0);
    if (from.type == S_IFREG && !from.is_direct && !from.real.empty() && large_files_.may_copy(from))
      from = view_.find(editor_.own_copy(from, false), false);
    editor_.link(from, find_argument(1, false));
    answer();
  }

  std::vector<Address> argument_addresses() const {
    std::vector<Address> addresses;
    for (Address next = after_path(1); next != 0 && read<Address>(next) != 0; next += sizeof next)
      addresses.push_back(read<Address>(next));
    return addresses;
  }

  void run_program() {
    const Node program = find();
    if (names_no_path() || program.type != S_IFREG) return look(program);
    const auto arguments = [&] {
      Strings words;
      for (const Address address : argument_addresses()) words.push_back(caller_.read_text(address));
      return words;
    };
    for (const std::string& path : {caller_.read_text(after_path(0)), program.path}) {
      if (const auto reason = why_out_of_reach(name_of(path), arguments)) refuse(*reason);
    }

    // The kernel looks for a script's interpreter among the real files, and would give it the script's shadow.
    const std::string place = editor_.place_to_read(program);
    const Strings words = interpreter_of(place);
    const Node interpreter = words.empty() ? Node() : find_path(AT_FDCWD, words[0], true);
    if (words.empty() || (!interpreter.is_diverted && !program.is_diverted)) return look(program);
    checked(access(place.c_str(), X_OK));
    std::vector<Address> argv = argument_addresses();
    argv.resize(std::max<std::size_t>(argv.size(), 1) + 1);
    argv[0] = after_path(0);
    for (std::size_t i = 0; i < words.size(); ++i) argv.insert(argv.begin() + i, caller_.place(words[i]));
    after_path(1) = caller_.place({reinterpret_cast<const char*>(argv.data()), argv.size() * sizeof(Address)});
    divert(editor_.place_to_read(interpreter));
  }

  void socket() {
    constexpr std::size_t kHead = offsetof(sockaddr_un, sun_path);
    const std::size_t size = static_cast<socklen_t>(call_.arguments[2]);
    if (size <= kHead || size > sizeof(sockaddr_un)) return;
    auto address = read<sockaddr_un>(call_.arguments[1], size);
    if (address.sun_family != AF_UNIX || address.sun_path[0] == '\0') return;
    const bool binds = rule_.action == Action::bind;
    const Node node = find_path(AT_FDCWD, {address.sun_path, strnlen(address.sun_path, size - kHead)}, !binds);
    if (!node.is_diverted && (!binds || node.is_direct)) return;
    const std::string place = binds ? editor_.place_to_bind(node) : editor_.place_to_read(node);
    if (place.size() >= sizeof address.sun_path) fail(ENAMETOOLONG);
    std::memcpy(address.sun_path, place.c_str(), place.size() + 1);
    call_.arguments[1] = caller_.place(bytes_of(address));
    call_.arguments[2] = kHead + place.size() + 1;
  }

  // A write to this memory then faults.
  void map() {
    if (large_files_.any_lent() && large_files_.is_lent(open_file())) call_.arguments[2] &= ~PROT_WRITE;
  }

  void write() const {
    if (large_files_.any_lent()) large_files_.on_write(open_file());
  }

  void lock() const {
    if (large_files_.any_lent() && read<struct flock>(call_.arguments[2]).l_type == F_WRLCK) write();
  }

  CallHandler& handler_;
  const View& view_;
  const ViewEditor& editor_;
  LargeFiles& large_files_;
  const CallRule& rule_;
  Caller& caller_;
  Call& call_;
};

Call CallHandler::handle(Caller& caller, Call call) {
  const auto rule = std::ranges::find(call_rules(), call.number, &CallRule::number);
  try {
    if (rule != call_rules().end()) Handling(*this, *rule, caller, call).run();
    return call;
  } catch (const std::system_error& error) {
    return {.is_answered = true, .answer = -error.code().value()};
  }
}

void CallHandler::on_fault(const Caller& caller, Address address) const {
  if (large_files_.any_lent()) large_files_.on_write(caller.file_mapped_at(address));
}

}  // namespace gradparity::isolation
