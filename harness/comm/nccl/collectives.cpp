#include "harness/comm/nccl/collectives.h"

#include "harness/comm/watchdog.h"
#include "harness/core/error.h"
#include "harness/core/text.h"

namespace gradparity::comm::nccl {

DeviceCollectives::DeviceCollectives(mpi::Membership& job, double timeout_seconds)
    : job_(job), timeout_(timeout_seconds) {
  const mpi::Link& link = job.link();
  const auto error = error_of([&] {
    plugin_ = &load_plugin();
    if (const int devices = plugin_->count_devices(); devices < link.local_processes()) {
      throw Unavailable(
          "{} share a node with {}, and NCCL needs a GPU for each. Start at most {} there, or let them share a GPU "
          "with "
          "--backend threads --device cuda",
          counted(link.local_processes(), "rank"), counted(devices, "visible GPU"), devices);
    }
    plugin_->use_device(link.local_process());
  });
  const nlohmann::json errors = job.meet("open NCCL", error.value_or(""));
  for (int p = 0; p < errors.size(); ++p) {
    const auto text = errors[p].get<std::string>();
    if (text.empty()) continue;
    const bool everywhere = std::ranges::count(errors, errors[p]) == errors.size();
    throw Unavailable("the nccl back end cannot run{}: {}", everywhere ? "" : fmt::format(" on rank {}", p), text);
  }
}

void DeviceCollectives::reset(const std::vector<int>& busy) {
  abort_all(busy);
  introduced_.clear();
}

void DeviceCollectives::abort_all(const std::vector<int>& busy) {
  if (groups_.empty()) return;
  const int rank = job_.link().process();
  const Deadline deadline(timeout_ + 5, [&] {
    job_.watcher().end_job({Failure::Kind::timeout, {rank}, fmt::format("rank {} is stuck in ncclCommAbort", rank)});
  });
  // Freeing an idle communicator waits for the device, so a kernel that is stuck there must be stopped first.
  groups_.erase(busy);
  groups_.clear();
}

void DeviceCollectives::wait(DeviceGroup& device_group, const std::string& what) const {
  for (Stopwatch watch; !device_group.idle();) {
    if (job_.watcher().run_failed()) throw Aborted();
    const double waited = watch.total();
    if (waited > timeout_) {
      throw Unavailable(
          "NCCL did not finish {} in {:g} s, though the whole group had made the same call. Set "
          "NCCL_DEBUG=INFO to see why, or raise --timeout",
          what, timeout_);
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(waited / 8, 1e-5, 1e-2)));
  }
}

// Gives every member the first one's id.
UniqueId DeviceCollectives::hand_round(const std::vector<int>& group, UniqueId id) {
  introduced_.insert(group);
  std::vector<mpi::Transfer> sends, receives;
  if (group[0] == job_.link().process()) {
    for (const int peer : std::span(group).subspan(1)) sends.push_back({peer, id.data(), id.size()});
  } else {
    receives.push_back({group[0], id.data(), id.size()});
  }
  job_.link().exchange(sends, receives, id.size());
  return id;
}

DeviceGroup& DeviceCollectives::group_for(const std::vector<int>& group, int index) {
  std::unique_ptr<DeviceGroup>& device_group = groups_[group];
  // The choice of device is per thread, and autograd has threads of its own.
  const auto use_device = [&] { plugin_->use_device(job_.link().local_process()); };
  if (device_group) return use_device(), *device_group;
  // The first member sends the id, or zeros if it could not make one, so that the others are not left waiting.
  UniqueId id{};
  const std::optional<std::string> error = index == 0 ? error_of([&] { id = plugin_->new_id(); }) : std::nullopt;
  id = hand_round(group, id);
  if (error) throw std::runtime_error(*error);
  if (id == UniqueId{}) throw Aborted();
  use_device();
  device_group = plugin_->connect(id, static_cast<int>(group.size()), index);
  wait(*device_group, "connecting " + list_ranks(group));
  return *device_group;
}

void DeviceCollectives::decline(const std::vector<int>& group) {
  if (!introduced_.contains(group)) hand_round(group, {});
}

template <class Start>
void DeviceCollectives::run(const Collective& call, const std::vector<int>& group, int index, Start start) {
  try {
    DeviceGroup& device_group = group_for(group, index);
    start(device_group);
    wait(device_group, describe(call));
  } catch (...) {
    abort_all(group);  // the kernels must stop before unwinding frees their buffers
    throw;
  }
}

void DeviceCollectives::perform(const Request& request, const Operation& operation) {
  run(request.call, operation.group, operation.index,
      [&](DeviceGroup& device_group) { device_group.start(operation); });
}

void DeviceCollectives::perform(const Collective& call, const Exchange& exchange) {
  run(call, exchange.group, exchange.index, [&](DeviceGroup& device_group) { device_group.start_exchange(exchange); });
}

}  // namespace gradparity::comm::nccl
