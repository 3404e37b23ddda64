#include "harness/scenario/scenario.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "harness/core/error.h"

namespace gradparity::scenario {
namespace {

using Catch::Matchers::ContainsSubstring;

const Path kRoot = GRADPARITY_SOURCE_DIR;

// A scenario with a model and these further members.
Scenario with(const std::string& members, const Flags& flags = {}) {
  const std::string text = R"({"model": {"family": "llama"})" + (members.empty() ? "" : ", " + members) + "}";
  return parse_scenario(parse_written_json(text, "s.json"), "s.json", flags);
}

TEST_CASE("the default layouts take as many ranks as they may") {
  const auto fitted = [](int ranks, int heads) {
    std::string names;
    const auto allowed = [&](const Layout& layout) { return heads % layout.tensor_ranks() == 0; };
    for (const Layout& layout : fit_default_layouts(ranks, allowed)) names += layout.name() + " ";
    return names;
  };
  CHECK(fit_default_layouts(kDefaultRanks, [](const Layout&) { return true; }) == default_layouts());
  CHECK(fitted(1, 4) == "single ");
  CHECK(fitted(2, 4) == "single ddp=2 fsdp=2 tp=2 tp=2,sp ");
  CHECK(fitted(3, 1) == "single ddp=3 fsdp=3 ");
  CHECK(fitted(4, 2) == "single ddp=4 fsdp=4 ddp=2,fsdp=2 fsdp=2,tp=2,sp ");
  CHECK(fitted(6, 4) == "single ddp=6 fsdp=6 ddp=2,fsdp=3 tp=4 tp=4,sp fsdp=3,tp=2,sp ");
  CHECK(fitted(64, 8) == "single ddp=64 fsdp=64 ddp=2,fsdp=32 tp=8 tp=8,sp fsdp=8,tp=8,sp ");
}

TEST_CASE("a layout reads the same however it is typed") {
  for (const char* text : {"fsdp=2,tp=4,sp", " SP, TP = 4 ,Fsdp=2", "fsdp=2 tp=4 sp", "tp=4,sp,fsdp=2,\r\n"}) {
    CHECK(Layout::parse(text).name() == "fsdp=2,tp=4,sp");
  }
  CHECK(Layout::parse(" Single ").mesh().axes.empty());
  const Layout kept = Layout::parse("tp=3,fsdp=1,ddp=4");
  CHECK(kept.mesh() == Mesh{{{"ddp", Role::data, 4}, {"fsdp", Role::data, 1}, {"tp", Role::tensor, 3}}});
  CHECK(kept.data_ranks() == 4);
  CHECK(kept.ranks() == 12);
}

TEST_CASE("a bad layout is refused with the remedy") {
  const std::vector<std::pair<std::string, std::string>> cases{{"fsdb=2", R"(did you mean "fsdp"?)"},
                                                               {"singel", R"(did you mean "single"?)"},
                                                               {"", "it is empty"},
                                                               {"sp", "sp needs tp"},
                                                               {"tp=2,sp=2", "sp has no size"},
                                                               {"tp", "give tp a size"},
                                                               {"tp=0", "give tp a size"},
                                                               {"tp=-2", "give tp a size"},
                                                               {"tp=2.5", "give tp a size"},
                                                               {"tp=99999999999", "give tp a size"},
                                                               {"tp=1 6", "unknown axis"},
                                                               {"tp=2,tp=2", "twice"},
                                                               {"single,tp=2", "stands alone"},
                                                               {"ddp=4096,fsdp=4096,tp=4096", "limit of 4096 ranks"}};
  for (const auto& [text, message] : cases) CHECK_THROWS_WITH(Layout::parse(text), ContainsSubstring(message));
}

TEST_CASE("the default batch is the least of at least 8 rows that fits every layout") {
  CHECK(with("").data.batch == 8);
  CHECK(with(R"("train": {"accumulation": 3})").data.batch == 12);
  CHECK(with(R"("layouts": ["ddp=3", "tp=4"])").data.batch == 12);
  CHECK(with(R"("layouts": ["ddp=3", "fsdp=4"])").data.batch == 24);
  CHECK(with(R"("layouts": ["ddp=3"])", {.layouts = {"ddp=5"}}).data.batch == 10);
  CHECK(with("").layouts.empty());
}

TEST_CASE("flags replace the scenario's values") {
  const std::string members =
      R"("seed": 1, "faults": ["a"], "precisions": ["fp64", {"name": "lean", "compute": "bf16", "reduce": "bf16"}])";
  const Scenario scenario = with(members, {.precisions = {"Float32", "lean", "fp32"}, .faults = {"b"}, .seed = 2});
  CHECK(scenario.seed == 2);
  CHECK(to_json(scenario)["faults"] == Json::parse(R"([{"name": "b"}])"));
  REQUIRE(scenario.precisions.size() == 2);
  CHECK(scenario.precisions[0] == Precision::of(DType::fp32));
  CHECK(scenario.precisions[1].reduce == DType::bf16);
  CHECK_THROWS_WITH(with("", {.precisions = {"bf15"}}), ContainsSubstring(R"(--precision: unknown value "bf15")"));
  CHECK_THROWS_WITH(with("", {.seed = -1}), ContainsSubstring("--seed"));
}

TEST_CASE("precisions have their defaults, and later overrides win") {
  const auto precisions = with(R"("precisions": ["bf16", "fp16", {"compute": "bf16", "output": "fp32", "overrides": [
      {"module": "layers.1", "compute": "fp32", "output": "fp16"}, {"module": "*.mlp", "compute": "fp16"}]}])")
                              .precisions;
  CHECK(precisions[0] == Precision{"bf16", DType::fp32, DType::bf16, DType::fp32, DType::fp32});
  CHECK(precisions[1].loss_scale > 1);
  const Precision& custom = precisions[2];
  CHECK(custom.name == "bf16-custom");
  CHECK(custom.policy("layers.10.attn.wq.weight").compute == DType::bf16);
  CHECK(custom.policy("layers.1.attn.wq.weight").compute == DType::fp32);
  CHECK(custom.policy("layers.1.mlp.up").compute == DType::fp16);
  CHECK(custom.policy("layers.0", true).output == DType::fp32);
  CHECK(custom.policy("layers.1", true).output == DType::fp16);
  CHECK(!custom.policy("layers.1.attn").output);
}

TEST_CASE("a format 1 scenario with every option reads and writes unchanged, also from a report") {
  const Path path = kRoot / "tests/scenario/format1.json";
  const Json written = Json::parse(read_file(path, 1 << 20));
  CHECK(to_json(read_scenario(path)) == written);
  CHECK(to_json(parse_scenario({{"format", 1}, {"runs", Json::array()}, {"scenario", written}})) == written);
}

TEST_CASE("every scenario of the project round-trips") {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(kRoot / "scenarios")) {
    if (entry.path().extension() != ".json" || entry.path().stem().extension() == ".schema") continue;
    const Json resolved = to_json(read_scenario(entry.path()));
    CHECK(to_json(parse_scenario(resolved)) == resolved);
    ++count;
  }
  CHECK(count > 0);
}

TEST_CASE("a bad scenario is refused with the file, the field and the remedy") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("layout": [])", R"(s.json: layout: unknown key; did you mean "layouts"?)"},
      {R"("format": 2)", "s.json: format: this version reads format 1"},
      {R"("layouts": [])", "layouts: the list is empty"},
      {R"("precisions": [])", "precisions: the list is empty"},
      {R"("precisions": [null])", "precisions[0]: missing"},
      {R"("layouts": ["single", "xp=2"])", R"(s.json: layouts[1]: layout "xp=2")"},
      {R"("layouts": ["ddp=3"], "data": {"batch": 8})", "data.batch: 8 samples don't divide"},
      {R"("data": {"batch": 7})", "give 8, or leave it out"},
      {R"("layouts": ["ddp=4093", "ddp=4091"])", "separate scenarios"},
      {R"("train": {"steps": 0})", "train.steps: found 0"},
      {R"("train": {"max_norm": null})", "give 0 for no clipping"},
      {R"("train": {"optimizer": "adam"})", R"(did you mean "adamw"?)"},
      {R"("train": {"optimizer": {"name": "adamw", "momentum": 0.9}})", "train.optimizer.momentum: unknown key"},
      {R"("train": {"optimizer": {"name": "adamw", "betas": [0.9]}})", "give two numbers"},
      {R"("precisions": ["int8"])", "precisions[0]: unknown value"},
      {R"("precisions": [{"master": "bf16"}])", "precisions[0].master"},
      {R"("precisions": [{"compute": "fp64", "autocast": "bf16"}])", "precisions[0].autocast"},
      {R"("precisions": [{"name": "../up"}])", "precisions[0].name"},
      {R"("precisions": [{"name": "bf16", "reduce": "bf16"}])", "stands for other settings"},
      {R"("precisions": [{"reduce": "bf16"}, {"reduce": "fp16"}])", R"(give each a "name")"},
      {R"("faults": [{"name": "a", "step": 2}])", "faults[0].step: step 2 never runs"},
      {R"("expect": {"verdict": "pass", "cause": "wrong_scale"})", "expect.cause: only a failure"},
      {R"("runs": [])", "holds no scenario"}};
  for (const auto& [members, message] : cases) {
    CHECK_THROWS_AS(with(members), InputError);
    CHECK_THROWS_WITH(with(members), ContainsSubstring(message));
  }
  CHECK_THROWS_WITH(parse_scenario(Json::object()), ContainsSubstring("scenario: model: give an object"));
  CHECK_THROWS_AS(parse_scenario(Json::array()), InputError);
}

}  // namespace
}  // namespace gradparity::scenario
