#include "harness/comm/mpi/collectives.h"
#include "harness/comm/mpi/job.h"
#include "harness/comm/mpi/native.h"
#include "harness/comm/mpi/wire.h"
#include "harness/comm/nccl/collectives.h"
#include "harness/comm/world.h"
#include "harness/core/error.h"
#include "harness/core/launcher.h"

namespace gradparity::comm {
namespace mpi {
namespace {

using nlohmann::json;

Transfer whole(int peer, std::string& bytes) {
  return {peer, reinterpret_cast<std::byte*>(bytes.data()), bytes.size()};
}

// A transfer is an exchange in the group of its two ranks.
Exchange exchange_of(int rank, const Half& half, void* stream) {
  const int peer = *half.call.peer;
  Exchange exchange{
      .group = {std::min(rank, peer), std::max(rank, peer)}, .index = rank < peer ? 0 : 1, .stream = stream};
  (half.call.op == "send" ? exchange.sends : exchange.receives).push_back({1 - exchange.index, half.values});
  return exchange;
}

class ProcessWorld final : public World, Transport {
 public:
  explicit ProcessWorld(const WorldOptions& options)
      : options_(options), job_(Membership::join(options)), link_(job_.link()), host_(link_, options.chunk_bytes) {
    check_launcher(link_.process(), link_.processes());
    if (options.backend == Backend::nccl) device_.emplace(job_, options.timeout.count());
    if (!device_ && !options.ordered_sums) native_.emplace(link_, options.chunk_bytes);
    job_.watcher().configure(options);
  }

  ~ProcessWorld() override {
    device_.reset();
    job_.forget_on_fatal(options_);
  }

  int process() const override { return link_.process(); }
  int processes() const override { return link_.processes(); }
  int local_process() const override { return link_.local_process(); }
  int local_processes() const override { return link_.local_processes(); }

  std::optional<Failure> run(const Mesh& mesh, const std::function<void(Communicator&)>& body) override {
    if (mesh.size() > processes()) {
      throw InputError("{0} needs {1} ranks, but the job has {2}. Start it with mpirun -n {1}", mesh.describe(),
                       mesh.size(), processes());
    }
    job_.meet("run " + mesh.describe() + (options_.ordered_sums ? " with ordered sums" : ""));
    job_.watcher().begin(mesh);
    if (process() < mesh.size()) {
      stopped_ = false;
      cut_short_ = nullptr;
      auto error = error_of([&] {
        Communicator communicator(mesh, process(), *this);
        body(communicator);
        throw_if_cut_short();
      });
      // Whatever a rank made of being stopped in mid-collective, it is no culprit.
      if (stopped_) error = Aborted().what();
      link_.send(0, Channel::appeal, {{"leave", error}});
    }
    std::optional<Failure> outcome = await_outcome();
    if (outcome && device_) device_->reset();
    return outcome;
  }

  // Here and in collect, the second meeting tells the senders that the receivers found the memory.
  void share(std::string& bytes) override {
    bytes.resize(job_.meet("share", bytes.size())[0].get<std::size_t>());
    std::vector<Transfer> sends, receives;
    for (int p = 1; p < processes() && process() == 0; ++p) sends.push_back(whole(p, bytes));
    if (process() != 0) receives.push_back(whole(0, bytes));
    job_.meet("finish sharing");
    link_.exchange(sends, receives, options_.chunk_bytes);
  }

  std::vector<std::string> collect(std::string bytes) override {
    const json sizes = job_.meet("collect", bytes.size());
    std::vector<std::string> all(process() == 0 ? processes() : 0);
    std::vector<Transfer> sends, receives;
    for (int p = 1; p < all.size(); ++p) {
      all[p].resize(sizes[p].get<std::size_t>());
      receives.push_back(whole(p, all[p]));
    }
    if (process() != 0) sends.push_back(whole(0, bytes));
    job_.meet("finish collecting");
    link_.exchange(sends, receives, options_.chunk_bytes);
    if (process() == 0) all[0] = std::move(bytes);
    return all;
  }

 private:
  void perform(const Request& request, const Operation& operation) override {
    agree_on(request);
    move([&] { device_ ? device_->perform(request, operation) : on_host(operation); });
  }

  void exchange(const Request& request, const Exchange& exchange) override {
    agree_on(request);
    move([&] { device_ ? device_->perform(request.call, exchange) : on_host(exchange); });
  }

  // Every rank moves its halves one by one, in the order of the referee's rulings. The earliest transfer that is not
  // done therefore has both its ranks, and no cycle of waits can form.
  void transfer(int rank, std::span<const Half> halves, void* stream) override {
    throw_if_cut_short();
    std::vector<Exchange> exchanges;
    json calls;
    for (const Half& half : halves) exchanges.push_back(exchange_of(rank, half, stream));
    for (const Half& half : halves) calls.push_back(half.call);
    link_.send(0, Channel::appeal, {{"post", calls}});
    for (std::size_t moved = 0; moved < halves.size(); ++moved) {
      const json ruling = link_.receive(Channel::ruling).body;
      if (!ruling.contains("from")) throw Aborted();
      const std::size_t h = ruling["from"] == rank ? 0 : halves.size() - 1;
      move([&] { device_ ? device_->perform(halves[h].call, exchanges[h]) : host_.perform(exchanges[h]); });
    }
  }

  template <class Work>
  void on_host(const Work& work) {
    native_ ? native_->perform(work) : host_.perform(work);
  }

  void agree_on(const Request& request) {
    throw_if_cut_short();
    link_.send(0, Channel::appeal, {{"arrive", request}});
    if (!link_.receive(Channel::ruling).body.get<bool>()) throw Aborted();
  }

  template <class Work>
  void move(Work work) {
    try {
      work();
    } catch (const Aborted&) {
      stopped_ = true;
      cut_short_ = std::current_exception();
      throw;
    } catch (...) {
      cut_short_ = std::current_exception();
      throw;
    }
  }

  void throw_if_cut_short() const {
    if (cut_short_) std::rethrow_exception(cut_short_);
  }

  // A rank that was cut short may yet get the ruling on its other half, whose peer then counts on it.
  std::optional<Failure> await_outcome() {
    for (;;) {
      const json ruling = link_.receive(Channel::ruling).body;
      if (ruling.contains("outcome")) return ruling["outcome"].get<std::optional<Failure>>();
      if (!ruling.is_object() || !device_) continue;
      const int from = ruling["from"].get<int>(), to = ruling["to"].get<int>();
      device_->decline({std::min(from, to), std::max(from, to)});
    }
  }

  bool takes_device_memory() const override { return device_.has_value(); }

  void copy(const Buffer& from, const Buffer& to, void* stream) override {
    device_ ? device_->copy(from, to, stream) : Transport::copy(from, to, stream);
  }

  WorldOptions options_;
  Membership& job_;
  Link& link_;
  HostCollectives host_;
  std::optional<NativeCollectives> native_;  // takes the place of host_, except in transfers
  std::optional<nccl::DeviceCollectives> device_;
  bool stopped_ = false;
  std::exception_ptr cut_short_;  // an error while data moved: the rank is out of step, even if it caught that
};

}  // namespace
}  // namespace mpi

std::unique_ptr<World> open_processes(const WorldOptions& options) {
  return std::make_unique<mpi::ProcessWorld>(options);
}

std::vector<std::string> describe_backends() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string all = text.data();
  std::vector<std::string> backends{"threads", "mpi (" + all.substr(0, all.find_first_of(",\n")) + ")"};
  if (const auto version = nccl::library_version()) backends.push_back("nccl (" + *version + ")");
  return backends;
}

}  // namespace gradparity::comm
