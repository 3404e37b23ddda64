#include "harness/capture/capture.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "harness/capture/view.h"
#include "harness/core/error.h"
#include "tests/capture/records.h"
#include "tests/core/scratch.h"

using namespace gradparity;
using namespace capture;
using namespace tests;

namespace {

const Mesh kMesh{{{"dp", Role::data, 3}, {"tp", Role::tensor, 2}}};

std::vector<double> values_of(const Field& field) {
  std::vector<double> values(field.size());
  field.for_each_run({0, field.size()}, [&](const Run& run) {
    for (Index i = 0; i < run.count; ++i) {
      values[run.start + i] += run.block.scale * load(run.data + i * size_of(run.block.dtype), run.block.dtype);
    }
  });
  return values;
}

Record with_every_field() {
  Record record = records_on(kMesh)[3];
  record.step = 7;
  record.precision = {DType::bf16, DType::fp32, DType::fp64, DType::fp16,
                      DType::fp32, true,        true,        {{"head", DType::fp32}}};
  record.clips = {{{"w*"}, HUGE_VAL, HUGE_VAL, "norm/w"}};
  record.run = "run";
  record.aborted = "timed out";
  record.skipped = true;
  record.copied = {"param"};
  record.optimizers = Json::array({"sgd"});
  record.collectives = {
      {{"all_reduce", "sum", DType::bf16, {"tp"}, 6, "sync", 1, {"grad/w"}}, {.op = "receive", .peer = 0}}};
  record.entries = {
      {"grad/w", stored({3}, {1, 2, 3}, DType::bf16), {4, 4}, {{0, 2}, {4, 2}}, Range{1, 4}, {{"dp", Partial::avg}}},
      {.key = "grad/w", .stored = stored({1, 1}, {4}), .shape = {4, 4}, .box = {{3, 0}, {1, 1}}, .scale = 0.25},
      {.key = "grad/lost", .shape = {2}, .box = Box::whole({2}), .absent = true},
      Entry::whole("input/x", stored({1, 2}, {5, -6}, DType::i64))};
  record.entries.back().row_dim = 1;
  record.entries.back().row_offset = 4;
  return record;
}

}  // namespace

TEST_CASE("a record survives being written and read") {
  const Record record = with_every_field();
  const std::string bytes = serialize(to_safetensors(record));
  const Record read = read_record(parse_safetensors(bytes, nullptr, "f"), "f");
  const auto header = [](const Record& r) {
    return std::tie(r.step, r.rank, r.mesh, r.place, r.precision, r.run, r.aborted, r.skipped, r.copied, r.optimizers,
                    r.collectives, r.clips.at(0).keys, r.clips[0].norm_type, r.clips[0].max_norm, r.clips[0].norm_key);
  };
  const auto fields = [](const Entry& e) {
    return std::tie(e.key, e.shape, e.box, e.flat, e.partial, e.absent, e.row_dim, e.row_offset, e.scale,
                    e.stored.dtype);
  };
  CHECK((header(read) == header(record)));
  CHECK(std::ranges::equal(read.entries, record.entries, {}, fields, fields));
  CHECK(read.entries.at(1).stored[0] == 4);
  CHECK(read.entries.at(3).stored[1] == -6);
}

TEST_CASE("a file that is cut short anywhere is refused") {
  const std::string bytes = serialize(to_safetensors(with_every_field()));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    REQUIRE_THROWS_AS(parse_safetensors(bytes.substr(0, size), nullptr, "f"), InputError);
  }
}

TEST_CASE("replicas that are cut differently make up the same tensor") {
  const Shape shape{3, 4, 5};
  const std::vector<double> whole = normal(60, 0);
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    auto records = records_on(kMesh);
    for (int replica = 0; replica < 2; ++replica) {
      std::array<Index, 4> ends{0, static_cast<Index>(random() % 61), static_cast<Index>(random() % 61), 60};
      std::ranges::sort(ends);
      for (int i = 0; i < 3; ++i)
        records[2 * i + replica].entries = {flat_shard("grad/w", shape, whole, {ends[i], ends[i + 1]})};
    }
    const Step step(std::move(records));
    const TensorView view(step, "grad/w");
    REQUIRE((view.complete() && view.copies() == 2 && view.distinct_copies().size() == 1));
    REQUIRE(values_of(view.copy(1)) == whole);
    REQUIRE(values_of(view.summed_over({"tp"}).copy(0) * 0.5) == whole);
    REQUIRE(values_of(view.copy(0).crop({{1, 2, 3}, {2, 1, 2}})) ==
            std::vector{whole[33], whole[34], whole[53], whole[54]});
  }
}

TEST_CASE("a view combines partial values, and keeps every replica") {
  auto records = records_on(kMesh);
  for (Record& record : records) {
    record.entries = {Entry::whole("loss", stored({}, {3.0 * record.rank}))};
    record.entries[0].partial = {{"dp", Partial::avg}};
    if (record.rank == 0) record.entries.push_back(flat_shard("grad/w", {4}, {1, 2, 3, 4}, {0, 3}));
  }
  const Step step(std::move(records));
  const TensorView view(step, "loss");
  CHECK(view.distinct_copies().size() == 2);
  CHECK(values_of(view.copy(0))[0] == 6);
  CHECK(values_of(view.copy(1))[0] == 9);
  CHECK(values_of(view.copy_from_leaders(1, "tp"))[0] == 6);
  CHECK_FALSE(TensorView(step, "grad/w").complete());
}

TEST_CASE("a capture replaces an earlier one, and nothing else") {
  const Scratch folder;
  Capture::of(records_on(kMesh)).write(folder / "run");
  Capture::of(records_on({})).write(folder / "run");
  CHECK(Capture::open(folder / "run").step(0)->ranks() == 1);
  CHECK(folder.files() == 1);
  write_file(folder / "run/notes.txt", {"mine"});
  CHECK_THROWS_WITH(Capture::of(records_on({})).write(folder / "run"), Catch::Matchers::ContainsSubstring("notes.txt"));
}

TEST_CASE("records in memory must be one of each rank") {
  auto records = records_on(kMesh);
  records[1].rank = 0;
  CHECK_THROWS_WITH(Capture::of(records), Catch::Matchers::ContainsSubstring("lacks rank 1"));
}

TEST_CASE("a vast shape around a few values is refused, not measured") {
  auto records = records_on({});
  records[0].entries.push_back({.key = "grad/w", .stored = stored({2}, {1, 2}), .shape = {1 << 20}, .box = {{0}, {2}}});
  CHECK(Capture::of(records).step(0)->has("grad/w"));
  records[0].entries[0].shape = {Index{1} << 50};
  CHECK_THROWS_WITH(Capture::of(records), Catch::Matchers::ContainsSubstring("only 2 elements"));
}
