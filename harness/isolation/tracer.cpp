#include <csignal>
#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "harness/isolation/call_handler.h"

namespace gradparity::isolation {
namespace {

// A thread that was killed meanwhile makes any request fail, which needs no handling: waitpid reports its end.
class Registers {
 public:
  explicit Registers(pid_t thread) : thread_(thread) { transfer(PTRACE_GETREGSET, NT_PRSTATUS, all_); }

  Call call() {
    Call call{static_cast<long>(number())};
    for (std::size_t i = 0; i < call.arguments.size(); ++i) call.arguments.at(i) = argument(i);
    return call;
  }

  // Before the kernel runs a call.
  void replace(const Call& call) {
    int chosen = call.is_answered ? -1 : static_cast<int>(call.number);  // it skips call -1
    if (call.is_answered) {
      result() = call.answer;
    } else {
      for (std::size_t i = 0; i < call.arguments.size(); ++i) argument(i) = call.arguments.at(i);
    }
#if defined(__x86_64__)
    number() = chosen;
#elif defined(__aarch64__)
    transfer(PTRACE_SETREGSET, NT_ARM_SYSTEM_CALL, chosen);
#endif
    transfer(PTRACE_SETREGSET, NT_PRSTATUS, all_);
  }

  // After it.
  void restore(const Call& call) {
    const auto kept = result();
    for (std::size_t i = 0; i < call.arguments.size(); ++i) argument(i) = call.arguments.at(i);
    number() = call.number;
    result() = kept;
    transfer(PTRACE_SETREGSET, NT_PRSTATUS, all_);
  }

  // Below the 128 bytes that a function may use without moving the stack pointer.
  Address free_stack() const { return (stack() - 128) & ~Address{15}; }

 private:
  using Word = unsigned long long;

#if defined(__x86_64__)
  Word& number() { return all_.orig_rax; }
  Word& result() { return all_.rax; }
  Word& argument(std::size_t i) {
    return *std::array{&all_.rdi, &all_.rsi, &all_.rdx, &all_.r10, &all_.r8, &all_.r9}.at(i);
  }
  Word stack() const { return all_.rsp; }
#elif defined(__aarch64__)
  Word& number() { return all_.regs[8]; }
  Word& result() { return all_.regs[0]; }
  Word& argument(std::size_t i) { return all_.regs[i]; }
  Word stack() const { return all_.sp; }
#endif

  void transfer(__ptrace_request request, long set, auto& values) const {
    iovec memory{&values, sizeof values};
    ptrace(request, thread_, set, &memory);
  }

  pid_t thread_;
  user_regs_struct all_{};
};

// Whole words go through ptrace where the faster calls fail: they do not grow a stack, and a sandbox may lack them.
class TracedThread : public Caller {
 public:
  TracedThread(pid_t thread, Address free_stack) : Caller(thread, free_stack, 1 << 20) {}

  std::string read(Address address, std::size_t size) const override {
    std::string bytes(size, '\0');
    const iovec ours{bytes.data(), size}, theirs{reinterpret_cast<void*>(address), size};
    if (process_vm_readv(thread(), &ours, 1, &theirs, 1, 0) == static_cast<ssize_t>(size)) return bytes;
    for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(word_at(address + i) >> shift_of(address + i));
    return bytes;
  }

  void write(Address address, std::string_view bytes) const override {
    const iovec ours{const_cast<char*>(bytes.data()), bytes.size()};
    const iovec theirs{reinterpret_cast<void*>(address), bytes.size()};
    if (process_vm_writev(thread(), &ours, 1, &theirs, 1, 0) == static_cast<ssize_t>(bytes.size())) return;
    for (const unsigned char byte : bytes) {
      const int shift = shift_of(address);
      const std::uint64_t word = (word_at(address) & ~(0xffULL << shift)) | (std::uint64_t{byte} << shift);
      if (ptrace(PTRACE_POKEDATA, thread(), address++ & ~Address{7}, word) != 0) fail(EFAULT);
    }
  }

 private:
  static int shift_of(Address address) { return static_cast<int>(address % 8) * 8; }

  std::uint64_t word_at(Address address) const {
    errno = 0;
    const long word = ptrace(PTRACE_PEEKDATA, thread(), address & ~Address{7}, nullptr);
    if (errno != 0) fail(EFAULT);
    return word;
  }
};

void resume(pid_t thread, long signal = 0) { ptrace(PTRACE_CONT, thread, nullptr, signal); }

}  // namespace

bool Tracer::attach(pid_t child) {
  constexpr long kOptions = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL | PTRACE_O_TRACEEXEC |
                            PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;
  return ptrace(PTRACE_SEIZE, child, nullptr, kOptions) == 0;
}

void Tracer::on_stop(pid_t thread, int status) {
  constexpr int kEventStop = 128;  // PTRACE_EVENT_STOP
  const int signal = WSTOPSIG(status), event = status >> 16;
  if (event == PTRACE_EVENT_SECCOMP) return enter_call(thread);
  if (signal == (SIGTRAP | 0x80)) return leave_call(thread);
  if (event == kEventStop && signal != SIGTRAP) {  // by SIGSTOP, so it must stay stopped
    ptrace(PTRACE_LISTEN, thread, nullptr, nullptr);
    return;
  }
  if (event == PTRACE_EVENT_EXEC) forget(thread);
  if (siginfo_t fault{}; signal == SIGSEGV && ptrace(PTRACE_GETSIGINFO, thread, nullptr, &fault) == 0)
    handler_.on_fault(TracedThread(thread, 0), reinterpret_cast<Address>(fault.si_addr));
  resume(thread, event == 0 ? signal : 0);
}

void Tracer::enter_call(pid_t thread) {
  Registers registers(thread);
  TracedThread caller(thread, registers.free_stack());
  const Call made = registers.call(), decided = handler_.handle(caller, made);
  if (decided != made) registers.replace(decided);
  if (decided == made || decided.is_answered) return resume(thread);
  changed_[thread] = made;
  ptrace(PTRACE_SYSCALL, thread, nullptr, nullptr);
}

void Tracer::leave_call(pid_t thread) {
  if (const auto made = changed_.extract(thread)) Registers(thread).restore(made.mapped());
  resume(thread);
}

}  // namespace gradparity::isolation
