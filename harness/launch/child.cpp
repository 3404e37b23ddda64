#include "harness/launch/child.h"

#include <array>
#include <csignal>
#include <cstdlib>
#include <fcntl.h>
#include <unistd.h>
#include <uv.h>

#include "harness/core/error.h"
#include "harness/isolation/posix.h"

namespace gradparity::launch {
namespace {

Strings environment_of(const Child& child) {
  Strings entries;
  for (const auto& [name, value] : child.environment) entries.push_back(name + "=" + value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!child.environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  return entries;
}

// libuv learns of an exit by SIGCHLD, which our parent may have blocked, and aborts if one of its own descriptors takes
// the place of a closed standard stream. Opened the wrong way round, such a stream still fails when it is used.
void prepare_for_libuv() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

class RunningChild {
 public:
  explicit RunningChild(const Child& child) : child_(child) {
    prepare_for_libuv();
    check(uv_loop_init(&loop_));
    loop_.data = this;
  }
  RunningChild(const RunningChild&) = delete;
  RunningChild& operator=(const RunningChild&) = delete;

  ~RunningChild() {
    uv_walk(&loop_, [](uv_handle_t* handle, void*) { uv_close(handle, nullptr); }, nullptr);
    uv_run(&loop_, UV_RUN_DEFAULT);
    uv_loop_close(&loop_);
  }

  Ending run() {
    constexpr std::uint64_t kTick = 20;  // milliseconds
    spawn();
    uv_timer_init(&loop_, &tick_);
    uv_timer_start(&tick_, [](uv_timer_t* tick) { uv_stop(tick->loop); }, kTick, kTick);
    bool asked = false;
    while (uv_run(&loop_, UV_RUN_DEFAULT), !ended_) {
      if (asked || !child_.must_stop || !child_.must_stop()) continue;
      ending_.output += "\ngradparity: stopping the command\n";
      uv_process_kill(&process_, SIGTERM);
      asked = true;
    }
    // This takes what is in the pipe, without waiting for a process that cannot be killed and holds it open.
    uv_run(&loop_, UV_RUN_NOWAIT);
    if (asked) ending_.problem = "stopped";
    return std::move(ending_);
  }

 private:
  static constexpr std::size_t kKeptBytes = 1 << 16;

  static RunningChild& of(const auto* handle) { return *static_cast<RunningChild*>(handle->loop->data); }

  void check(int error) const {
    if (error == 0) return;
    throw InputError("cannot start {}: {}; check the command", child_.arguments.at(0),
                     std::generic_category().message(-error));
  }

  void spawn() {
    Strings arguments = child_.arguments, environment = environment_of(child_);
    std::vector<char*> argv = isolation::pointers_to(arguments), envp = isolation::pointers_to(environment);
    // The socket that libuv would make cannot be opened again as /dev/stdout.
    std::array<uv_file, 2> ends{};
    check(uv_pipe(ends.data(), 0, 0));
    uv_pipe_init(&loop_, &output_, 0);
    uv_pipe_open(&output_, ends[0]);
    const uv_stdio_container_t written{UV_INHERIT_FD, {.fd = ends[1]}};
    std::array streams{uv_stdio_container_t{UV_IGNORE}, written, written};
    const uv_process_options_t options{.exit_cb = on_exit,
                                       .file = argv[0],
                                       .args = argv.data(),
                                       .env = envp.data(),
                                       .flags = UV_PROCESS_DETACHED,
                                       .stdio_count = streams.size(),
                                       .stdio = streams.data()};
    const int error = uv_spawn(&loop_, &process_, &options);
    close(ends[1]);
    check(error);
    uv_read_start(reinterpret_cast<uv_stream_t*>(&output_), lend_buffer, on_output);
  }

  static void lend_buffer(uv_handle_t* pipe, std::size_t /*suggested*/, uv_buf_t* buffer) {
    *buffer = uv_buf_init(of(pipe).buffer_.data(), kKeptBytes);
  }

  static void on_output(uv_stream_t* pipe, ssize_t count, const uv_buf_t* buffer) {
    std::string& output = of(pipe).ending_.output;
    if (count > 0) output.append(buffer->base, count);
    output.erase(0, output.size() - std::min(output.size(), kKeptBytes));
  }

  static void on_exit(uv_process_t* process, std::int64_t code, int signal) {
    RunningChild& self = of(process);
    if (signal != 0) self.ending_.problem = fmt::format("killed by signal {}", signal);
    if (code != 0) self.ending_.problem = fmt::format("exit {}", code);
    self.ended_ = true;
    uv_stop(process->loop);
  }

  const Child& child_;
  uv_loop_t loop_{};
  uv_process_t process_{};
  uv_pipe_t output_{};
  uv_timer_t tick_{};  // so that `must_stop` is asked outside libuv's callbacks
  std::array<char, kKeptBytes> buffer_{};
  Ending ending_;
  bool ended_ = false;
};

}  // namespace

Ending run_child(const Child& child) { return RunningChild(child).run(); }

}  // namespace gradparity::launch
