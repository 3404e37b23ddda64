// What the judge cannot see in a capture: how much a rank holds, and when it communicates.
#include "tests/reference/catch_with_torch.h"
// The line above must come first.
#include <c10/util/ThreadLocalDebugInfo.h>

#include "harness/comm/world.h"
#include "harness/parallel/rank.h"

namespace gradparity::parallel {
namespace {

// Counts what LibTorch's allocator hands to one thread and takes back.
struct Meter : c10::MemoryReportingInfoBase {
  std::atomic<Index> live = 0, peak = 0;

  void reportMemoryUsage(void*, int64_t change, size_t, size_t, c10::Device) override {
    peak = std::max<Index>(peak, live += change);
  }
  bool memoryProfilingEnabled() const override { return true; }
};

struct Fixture {
  explicit Fixture(const std::string& json)
      : scenario(scenario::parse_scenario(Json::parse(json))), model(reference::make_model(scenario)) {}

  // Calls `body` on each rank's thread, with a rank that has not run yet.
  void each_rank(const std::function<void(Rank&, comm::Communicator&, Meter&)>& body) const {
    const RunSetup job{*model, scenario, scenario.layouts[0], scenario.precisions[0]};
    const auto failure = comm::World::open({})->run(job.layout.mesh(), [&](comm::Communicator& communicator) {
      const auto meter = std::make_shared<Meter>();
      const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, meter);
      const Seams none;
      Rank rank(job, communicator, none);
      body(rank, communicator, *meter);
    });
    INFO((failure ? failure->message : ""));
    REQUIRE(!failure);
  }

  std::vector<Collective> trace() const {
    std::vector<Collective> calls;
    each_rank([&](Rank& rank, comm::Communicator& communicator, Meter&) {
      Observer nobody;
      rank.step(0, nobody);
      if (communicator.rank() == 0) calls = communicator.take_trace();
    });
    return calls;
  }

  double bytes_of(const std::string& pattern) const {
    double bytes = 0;
    for (const auto& parameter : model->blueprint().parameters())
      bytes += covers(pattern, parameter.name) ? 4.0 * elements(parameter.shape) : 0;
    return bytes;
  }

  scenario::Scenario scenario;
  std::unique_ptr<reference::Model> model;
};

Fixture small(const std::string& layout, const std::string& more = "") {
  return Fixture(fmt::format(R"({{"model": {{"family": "llama", "dim": 32, "layers": 3}}, "data": {{"sequence": 6}},
                                  "precisions": ["fp32"], "layouts": ["{}"] {}}})",
                             layout, more));
}

// The calls that carry a key, in order, as "op phase microbatch".
Strings calls_with(const std::vector<Collective>& trace, const std::string& key) {
  Strings found;
  for (const Collective& call : trace) {
    if (std::ranges::count(call.keys, key) > 0)
      found.push_back(fmt::format("{} {} {} {}", call.op, call.axes[0], call.phase, *call.microbatch));
  }
  return found;
}

std::ptrdiff_t position_of(const std::vector<Collective>& trace, const std::string& key) {
  return std::ranges::find_if(trace, [&](const Collective& call) { return std::ranges::count(call.keys, key) > 0; }) -
         trace.begin();
}

}  // namespace

TEST_CASE("an FSDP rank keeps 1/n of the weights, gradients and optimizer state, plus the units in use") {
  const std::string mode = GENERATE("per_parameter", "flat");
  const int ranks = GENERATE(2, 4);
  // Many layers and few tokens, so that weights are nearly all that there is.
  const Fixture fixture(
      fmt::format(R"({{"model": {{"family": "llama", "dim": 128, "layers": 24, "ffn": 256, "vocab": 16}},
      "data": {{"batch": 4, "sequence": 2}}, "train": {{"accumulation": 1}}, "sharding": {{"fsdp": "{}"}},
      "precisions": ["fp32"], "layouts": ["fsdp={}"]}})",
                  mode, ranks));
  std::vector<double> resting(ranks), peak(ranks);
  fixture.each_rank([&](Rank& rank, comm::Communicator& communicator, Meter& meter) {
    Observer nobody;
    for (int step = 0; step < 2; ++step) rank.step(step, nobody);
    resting[communicator.rank()] = static_cast<double>(meter.live);
    peak[communicator.rank()] = static_cast<double>(meter.peak);
  });
  // Weights, gradients and Adam's two moments. A unit in use has its weights, their gradients and the wire's copy.
  const double share = 4 * fixture.bytes_of("*") / ranks, unit = fixture.bytes_of("layers.0");
  for (int rank = 0; rank < ranks; ++rank) {
    CHECK(resting[rank] > 0.99 * share);
    CHECK(resting[rank] < 1.01 * share);
    CHECK(peak[rank] - resting[rank] > unit);
    CHECK(peak[rank] - resting[rank] < 5 * unit);
  }
}

TEST_CASE("DDP reduces each gradient once, in the last backward pass, and the last layers first") {
  const auto trace =
      small("ddp=2", R"(, "sharding": {"bucket_bytes": 1}, "train": {"freeze": ["layers.1.mlp"]})").trace();
  CHECK(calls_with(trace, "grad/layers.0.mlp.up.weight") == Strings{"all_reduce ddp backward 1"});
  CHECK(calls_with(trace, "grad/layers.1.mlp.up.weight").empty());
  CHECK(position_of(trace, "grad/head.weight") < position_of(trace, "grad/embed.weight"));
}

TEST_CASE("DDP's buckets go out while the backward pass is still running") {
  const auto trace = small("ddp=2,tp=2", R"(, "sharding": {"bucket_bytes": 1})").trace();
  const auto later = trace.begin() + position_of(trace, "grad/head.weight");
  CHECK(std::any_of(later, trace.end(),
                    [](const Collective& call) { return call.axes == kTp && call.phase == "backward"; }));
}

TEST_CASE("FSDP gathers a unit again for the backward pass, unless told to keep it") {
  const std::string weight = "param/layers.1.mlp.up.weight", one_pass = R"(, "train": {"accumulation": 1})";
  CHECK(calls_with(small("fsdp=2", one_pass).trace(), weight) ==
        Strings{"all_gather fsdp forward 0", "all_gather fsdp backward 0"});
  CHECK(calls_with(small("fsdp=2", one_pass + R"(, "sharding": {"reshard_after_forward": false})").trace(), weight) ==
        Strings{"all_gather fsdp forward 0"});
}

TEST_CASE("hybrid sharding reduce-scatters every microbatch, and all-reduces its replicas once") {
  const auto trace = small("ddp=2,fsdp=2").trace();
  CHECK(calls_with(trace, "grad/layers.1.mlp.up.weight") ==
        Strings{"reduce_scatter fsdp backward 0", "reduce_scatter fsdp backward 1", "all_reduce ddp backward 1"});
  CHECK(position_of(trace, "grad/layers.2.mlp.up.weight") < position_of(trace, "grad/layers.1.mlp.up.weight"));
}

TEST_CASE("recomputation runs the forward pass's collectives again in the backward pass") {
  const auto sums_in_backward = [](const std::string& more) {
    return std::ranges::count_if(small("tp=2", more).trace(),
                                 [](const Collective& call) { return call.phase == "backward"; });
  };
  // Two row-parallel linears in each of three layers, in two microbatches.
  CHECK(sums_in_backward(R"(, "train": {"recompute": true})") - sums_in_backward("") == 12);
}

TEST_CASE("the ranks' shards hold every element of every parameter, each where they say") {
  const std::string layout = GENERATE("fsdp=7", "fsdp=3,tp=2", "fsdp=2,tp=4,sp"),
                    mode = GENERATE("per_parameter", "flat");
  const Fixture fixture(fmt::format(
      R"({{"model": {{"family": "gpt2", "dim": 8, "ffn": 5, "vocab": 97, "layers": 1, "lora": {{"rank": 2}}}},
      "sharding": {{"fsdp": "{}"}}, "precisions": ["fp32"], "layouts": ["{}"]}})",
      mode, layout));
  reference::NamedTensors rebuilt;
  for (const auto& parameter : fixture.model->blueprint().parameters())
    rebuilt[parameter.name] = at::zeros(parameter.shape);
  std::mutex mutex;
  fixture.each_rank([&](Rank& rank, comm::Communicator&, Meter&) {
    const std::scoped_lock lock(mutex);
    for (const Shard& shard : rank.shards()) {
      for (const Located& part : shard.locate(shard.weight)) {
        Tensor region = rebuilt.at(shard.name());
        for (Index d = 0; d < region.dim(); ++d) region = region.narrow(d, part.box.offset[d], part.box.extent[d]);
        const Tensor flat = region.clone(at::MemoryFormat::Contiguous).view(-1);
        flat.narrow(0, part.flat ? part.flat->begin : 0, part.values.numel()).copy_(part.values.view(-1));
        region.copy_(flat.view_as(region));
      }
    }
  });
  for (const auto& [name, values] : rebuilt) {
    INFO(name);
    CHECK(values.equal(fixture.model->initial(name)));
  }
}

}  // namespace gradparity::parallel
