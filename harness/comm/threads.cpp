#include <fmt/format.h>
#include <variant>

#include "harness/comm/referee.h"
#include "harness/comm/transport.h"
#include "harness/comm/watchdog.h"
#include "harness/comm/world.h"

namespace gradparity::comm {
namespace {

// Does the whole group's work on one thread, so that a collective costs each of the others a single sleep.
void move_data(const std::vector<const Operation*>& members) {
  const Operation& first = *members[0];
  const std::size_t ranks = members.size(), in = bytes_of(first.input), out = bytes_of(first.output);
  std::vector<const std::byte*> inputs(ranks);
  const auto reduce_into = [&](const Operation& member, std::size_t offset) {
    for (std::size_t r = 0; r < ranks; ++r) inputs[r] = at(members[r]->input, offset);
    reduce(inputs, member.output, first.how);
  };
  if (first.op == Op::all_reduce) reduce_into(first, 0);
  for (const Operation* to : members) {
    switch (first.op) {
      case Op::all_reduce: copy_bytes(to->output.data, first.output.data, out); break;
      case Op::reduce_scatter: reduce_into(*to, to->index * out); break;
      case Op::all_gather:
        for (const Operation* from : members) copy_bytes(at(to->output, from->index * in), from->input.data, in);
        break;
      case Op::barrier: break;
    }
  }
}

void move_data(const std::vector<const Exchange*>& members) {
  for (const Exchange* from : members) {
    for (const auto& [to, values] : from->sends) {
      copy_bytes(members[to]->receives[from->index].values.data, values.data, bytes_of(values));
    }
  }
}

class Run final : public Transport {
 public:
  Run(const Mesh& mesh, const WorldOptions& options)
      : options_(options), referee_(mesh, options.timeout.count()), slots_(mesh.size()) {}

  void perform(const Request& request, const Operation& operation) override { join(request, operation); }
  void exchange(const Request& request, const Exchange& exchange) override { join(request, exchange); }

  // Of a transfer's two ranks, the later one copies.
  void transfer(int rank, std::span<const Half> halves, void* /*stream*/) override {
    std::vector<Collective> calls;
    for (const Half& half : halves) calls.push_back(half.call);
    RankSlot& slot = slots_[rank];
    std::unique_lock lock(mutex_);
    slot.halves = halves;
    slot.met = slot.moved = 0;
    slot.answer = Answer::none;
    const std::vector<Handover> met = referee_.post(rank, std::move(calls));
    for (const auto& [from, to] : met) ++slots_[from].met, ++slots_[to].met;
    answer(referee_.take_refused(), Answer::refused);
    for (const auto& [from, to] : met) {
      const Buffer source = slots_[from].halves.front().values, target = slots_[to].halves.back().values;
      lock.unlock();
      copy_bytes(target.data, source.data, bytes_of(source));
      lock.lock();
      for (const int end : {from, to}) {
        ++slots_[end].moved;
        slots_[end].wake.notify_one();
      }
    }
    // Even a rank that is refused must keep a buffer that its peer is copying.
    slot.wake.wait(lock, [&] {
      return slot.moved == halves.size() || (slot.answer == Answer::refused && slot.moved == slot.met);
    });
    if (slot.moved != halves.size()) throw Aborted();
  }

  void leave(int rank, const std::optional<std::string>& error) {
    const std::lock_guard lock(mutex_);
    referee_.leave(rank, error);
    answer(referee_.take_refused(), Answer::refused);
    if (referee_.over()) over_.notify_one();
  }

  // Keeps the referee's time until every rank has left.
  std::optional<Failure> supervise() {
    std::unique_lock lock(mutex_);
    for (Stopwatch watch; !over_.wait_for(lock, std::chrono::milliseconds(50), [&] { return referee_.over(); });) {
      referee_.tick(watch.lap());
      answer(referee_.take_refused(), Answer::refused);
      if (referee_.stuck()) std::_Exit(report_fatal(options_, *referee_.outcome()));
    }
    return referee_.outcome();
  }

 private:
  enum class Answer : std::uint8_t { none, done, refused };
  struct RankSlot {
    std::variant<const Operation*, const Exchange*> work;
    std::span<const Half> halves;
    std::size_t met = 0, moved = 0;  // of the halves
    Answer answer = Answer::none;
    std::condition_variable wake;
  };

  template <class Work>
  void join(const Request& request, const Work& work) {
    const int rank = work.group[work.index];
    RankSlot& slot = slots_[rank];
    std::unique_lock lock(mutex_);
    slot.work = &work;
    slot.answer = Answer::none;
    const std::vector<int> group = referee_.arrive(rank, request);
    answer(referee_.take_refused(), Answer::refused);
    if (!group.empty()) {
      lock.unlock();
      // The others sleep on until they are answered, so their buffers stay put.
      const auto error = error_of([&] {
        std::vector<const Work*> members(group.size());
        for (std::size_t m = 0; m < group.size(); ++m) members[m] = std::get<const Work*>(slots_[group[m]].work);
        move_data(members);
      });
      lock.lock();
      answer(group, error ? Answer::refused : Answer::done);
      if (error) throw std::runtime_error(*error);
    }
    slot.wake.wait(lock, [&] { return slot.answer != Answer::none; });
    if (slot.answer == Answer::refused) throw Aborted();
  }

  void answer(const std::vector<int>& ranks, Answer answer) {
    for (const int rank : ranks) {
      slots_[rank].answer = answer;
      slots_[rank].wake.notify_one();
    }
  }

  const WorldOptions& options_;
  std::mutex mutex_;
  std::condition_variable over_;
  Referee referee_;
  std::vector<RankSlot> slots_;
};

class ThreadWorld final : public World {
 public:
  explicit ThreadWorld(WorldOptions options) : options_(std::move(options)) {}

  int process() const override { return 0; }
  int processes() const override { return 1; }
  int local_process() const override { return 0; }
  int local_processes() const override { return 1; }
  void share(std::string& /*bytes*/) override {}

  std::vector<std::string> collect(std::string bytes) override {
    std::vector<std::string> all;
    all.push_back(std::move(bytes));
    return all;
  }

  std::optional<Failure> run(const Mesh& mesh, const std::function<void(Communicator&)>& body) override {
    Run run(mesh, options_);
    const auto be_rank = [&](int rank) {
      run.leave(rank, error_of([&] {
                  Communicator communicator(mesh, rank, run);
                  body(communicator);
                }));
    };
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < mesh.size(); ++rank) {
      if (const auto error = error_of([&] { threads.emplace_back(be_rank, rank); })) {
        run.leave(rank,
                  fmt::format("no thread could be started ({}). Use fewer ranks, or raise ulimit -u and -v", *error));
      }
    }
    return run.supervise();
  }

 private:
  WorldOptions options_;
};

}  // namespace

std::unique_ptr<World> open_threads(const WorldOptions& options) { return std::make_unique<ThreadWorld>(options); }

}  // namespace gradparity::comm
