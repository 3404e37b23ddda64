#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <random>

#include "harness/core/dtype.h"
#include "harness/core/error.h"
#include "harness/core/fields.h"
#include "harness/core/mesh.h"
#include "harness/core/parallel.h"
#include "tests/core/scratch.h"

using namespace gradparity;
using Catch::Matchers::ContainsSubstring;

namespace {

double from_bits(std::uint16_t bits, DType type) { return load(reinterpret_cast<const std::byte*>(&bits), type); }

// The flat indices of a box in a tensor, in order.
std::vector<Index> indices_of(const Box& box, const Shape& shape) {
  std::vector<Index> indices;
  for (Index i = 0; i < box.size(); ++i) {
    const Shape place = unravel(i, box.extent);
    Index flat = 0;
    for (std::size_t d = 0; d < shape.size(); ++d) flat = flat * shape[d] + box.offset[d] + place[d];
    indices.push_back(flat);
  }
  return indices;
}

Box random_box(const Shape& shape, std::mt19937& random) {
  Box box = Box::whole(shape);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    box.offset[d] = random() % shape[d];
    box.extent[d] = 1 + random() % (shape[d] - box.offset[d]);
  }
  return box;
}

}  // namespace

TEST_CASE("narrow types keep each of their values, and round ties to even") {
  for (DType type : {DType::bf16, DType::fp16, DType::e4m3, DType::e5m2}) {
    int wrong = 0;
    for (std::uint16_t bits = 0; std::isfinite(from_bits(bits + 1, type)); ++bits) {
      const double low = from_bits(bits, type), high = from_bits(bits + 1, type), tie = (low + high) / 2;
      wrong += round_to(type, -high) != -high || round_to(type, tie) != (bits % 2 == 0 ? low : high) ||
               round_to(type, std::nextafter(tie, 0)) != low || round_to(type, std::nextafter(tie, high)) != high;
    }
    CHECK(wrong == 0);
    CHECK(std::isnan(round_to(type, NAN)));
    CHECK(round_to(type, 1 + 2 * unit_roundoff(type)) > round_to(type, 1 + unit_roundoff(type)));
  }
  CHECK(from_bits(0x3555, DType::fp16) == 0.333251953125);
  CHECK(from_bits(1, DType::fp16) == 0x1p-24);
  CHECK(round_to(DType::fp16, 65519) == 65504);
  CHECK(round_to(DType::fp16, 65520) == HUGE_VAL);
  CHECK(round_to(DType::bf16, -1e300) == -HUGE_VAL);
  CHECK(round_to(DType::e4m3, 460) == 448);
  CHECK(std::isnan(round_to(DType::e4m3, 480)));
}

TEST_CASE("a dtype has three spellings") {
  for (const char* name : {"bf16", "BF16", "torch.bfloat16"}) CHECK(parse_dtype(name) == DType::bf16);
  CHECK_FALSE(parse_dtype("fp24"));
}

TEST_CASE("boxes agree with the sets of their elements") {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    Shape shape(random() % 4);
    for (Index& size : shape) size = 1 + random() % 5;
    const Box a = random_box(shape, random), b = random_box(shape, random);
    const auto in_a = indices_of(a, shape), in_b = indices_of(b, shape);

    std::vector<Index> both, rest, found;
    std::ranges::set_intersection(in_a, in_b, std::back_inserter(both));
    std::ranges::set_difference(in_a, in_b, std::back_inserter(rest));
    const auto overlap = intersect(a, b);
    REQUIRE((overlap ? indices_of(*overlap, shape) : std::vector<Index>{}) == both);
    for (const Box& part : subtract(a, b)) std::ranges::copy(indices_of(part, shape), std::back_inserter(found));
    std::ranges::sort(found);
    REQUIRE(found == rest);
    REQUIRE(span_of(a, strides_of(shape)) == Range{in_a.front(), in_a.back() + 1});

    const Index begin = random() % a.size(), end = begin + random() % (a.size() - begin + 1);
    found.clear();
    for (const Box& part : boxes_of(a, {begin, end}))
      std::ranges::copy(indices_of(part, shape), std::back_inserter(found));
    REQUIRE(found == std::vector(in_a.begin() + begin, in_a.begin() + end));
  }
}

TEST_CASE("sizes are cut as PyTorch cuts them, and never overflow") {
  CHECK(std::array{chunk(5, 4, 1), chunk(5, 4, 2), chunk(5, 4, 3)} == std::array<Range, 3>{{{2, 4}, {4, 5}, {5, 5}}});
  CHECK(std::array{balanced(5, 4, 0), balanced(5, 4, 3)} == std::array<Range, 2>{{{0, 2}, {4, 5}}});
  CHECK(checked_elements({3, 0, 2}) == 0);
  CHECK_FALSE(checked_elements({0, Index{1} << 40, Index{1} << 40}));
  CHECK_FALSE(checked_elements({-1}));
}

TEST_CASE("a mesh numbers its ranks row by row") {
  const Mesh mesh{{{"ddp", Role::data, 2}, {"fsdp", Role::data, 1}, {"tp", Role::tensor, 3}}};
  CHECK(mesh.place_of(5) == Place{1, 0, 2});
  CHECK(mesh.group_of(4, {"ddp"}) == std::vector{1, 4});
  CHECK(mesh.group_of(4, {"tp"}) == std::vector{3, 4, 5});
  CHECK(mesh.wide({"tp", "fsdp", "other", "ddp"}) == AxisNames{"ddp", "tp"});
}

TEST_CASE("text") {
  CHECK(matches("grad/*.w?", "grad/a.b.wq"));
  CHECK_FALSE(matches("grad/*.w?", "grad/a.wq.bias"));
  CHECK(covers("layers.1", "layers.1.mlp"));
  CHECK_FALSE(covers("layers.1", "layers.10.mlp"));
  CHECK_THAT(suggest("Layer", {"dim", "layers"}), ContainsSubstring("did you mean \"layers\""));
  CHECK(printable("a\x1b[2J\xff\u00e9") == "a\\x1b[2J\\xff\u00e9");
  CHECK(shell_quote("it's $HOME") == "'it'\\''s $HOME'");
  CHECK(scientific(0.0999) == "1.0e-1");
  CHECK(in_bytes(1536) == "1.5 KiB");
  CHECK(list_ranks({0, 1, 2, 6}) == "ranks 0-2, 6");
}

TEST_CASE("JSON errors give the place") {
  CHECK_THROWS_WITH(parse_json("{\n\"a\": ]", "f"), ContainsSubstring("f: line 2, column 6"));
  CHECK_THROWS_WITH(parse_json(std::string(65, '['), "f"), ContainsSubstring("limit of 64"));
  CHECK_THROWS_WITH(parse_written_json(R"({"a": 1, "a": 2})", "f"), ContainsSubstring("given twice"));
  CHECK(parse_json(R"(["a \"NaN", -Infinity, NaN])", "f") == Json{"a \"NaN", "-Infinity", "NaN"});
  const Json json = parse_written_json("{\"a\": [2, 1.5]} // note", "f");
  CHECK_THROWS_WITH(Value(json, "f")["a"].shape(), ContainsSubstring("f: a[1]: found 1.5; give a whole number"));
}

TEST_CASE("a file is replaced whole, and errors name it") {
  const tests::Scratch folder;
  write_file(folder / "file", {"old"});
  std::filesystem::create_symlink(folder / "file", folder / "link");
  write_file(folder / "link", {"one ", "two"});
  check_writable(folder / "file");
  CHECK(read_file(folder / "file", 7) == "one two");
  CHECK(folder.files() == 2);
  CHECK_THROWS_WITH(read_file(folder / "file", 6), ContainsSubstring("file: longer than the limit"));
  CHECK_THROWS_WITH(write_file(folder / "no/file", {"x"}), ContainsSubstring("create its folder"));
  CHECK_THROWS_AS(check_writable(folder / ""), InputError);
}

TEST_CASE("parallel loops nest, and rethrow the first error") {
  std::atomic<std::size_t> sum = 0;
  parallel_for(50, [&](std::size_t i) { parallel_for(20, [&](std::size_t j) { sum += 20 * i + j; }); });
  CHECK(sum == 999 * 1000 / 2);
  const auto fail = [](std::size_t i) {
    if (i >= 7) throw InputError("item {}", i);
  };
  CHECK_THROWS_WITH(parallel_for(100, fail), "item 7");
}
