#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <clocale>
#include <cmath>
#include <mutex>
#include <random>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include "harness/core/dtype.h"
#include "harness/core/error.h"
#include "harness/core/fields.h"
#include "harness/core/mesh.h"
#include "harness/core/parallel.h"
#include "harness/core/text.h"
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

// The definition of a pattern, however slow.
bool fits(std::string_view pattern, std::string_view text) {
  if (pattern.empty()) return text.empty();
  if (pattern[0] == '*') return fits(pattern.substr(1), text) || (!text.empty() && fits(pattern, text.substr(1)));
  return !text.empty() && (pattern[0] == '?' || pattern[0] == text[0]) && fits(pattern.substr(1), text.substr(1));
}

std::string utf16(std::u16string_view text, bool little_endian) {
  std::string bytes;
  for (const char16_t unit : u"\ufeff" + std::u16string(text)) {
    for (const bool high : {!little_endian, little_endian}) bytes += static_cast<char>(high ? unit >> 8U : unit);
  }
  return bytes;
}

// Read at the first loop, so that the tests have threads on any machine.
constexpr int kThreads = 3;
const int kThreadsSet = setenv("GRADPARITY_THREADS", std::to_string(kThreads).c_str(), 1);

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

TEST_CASE("only * and ? are special in a pattern, in any locale") {
  const std::string letters = std::string("***??aa[]\\/.!^-:\u00e9") + '\0';
  std::mt19937 random(0);
  const auto word = [&] {
    std::string text(random() % 7, ' ');
    for (char& letter : text) letter = letters[random() % letters.size()];
    return text;
  };
  for (const char* locale : {"C.UTF-8", "C"}) {
    std::setlocale(LC_ALL, locale);
    for (int trial = 0; trial < 100'000; ++trial) {
      const std::string pattern = word();
      std::string text = trial % 2 == 0 ? word() : pattern;
      if (const std::size_t star = text.find('*'); star != std::string::npos) text.replace(star, 1, word());
      if (matches(pattern, text) != fits(pattern, text)) FAIL(printable(pattern) << " on " << printable(text));
    }
    CHECK(matches("*heads[0]*", ".a/heads[0].weight"));
    CHECK(matches("??", "\u00e9"));
  }
  CHECK_FALSE(matches("*a*a*a*a*a*a*a*a*a*a*a*a*b", std::string(2000, 'a')));
}

TEST_CASE("bidirectional controls are escaped, and their neighbours and right-to-left letters are kept") {
  const std::string override_order{'\xe2', '\x80', '\xae'}, letter_mark{'\xd8', '\x9c'};
  CHECK(printable("a" + override_order + "b" + letter_mark) == R"(a\xe2\x80\xaeb\xd8\x9c)");
  CHECK(escape_bidi_controls("a" + override_order + "b" + letter_mark) == R"(a\u202eb\u061c)");
  const std::string kept = "\u05d0\u061b\u061d\u200d\u2010\u202f\u2065\u206a";
  CHECK(printable(kept) == kept);
  CHECK(escape_bidi_controls(kept + "\xff") == kept + "\xff");
}

TEST_CASE("only whole, printable UTF-8 reaches a terminal") {
  for (const char* kept : {"", "~ \u00a0\u07ff\u0800\ufffd\U00010000\U0010ffff"}) CHECK(printable(kept) == kept);
  CHECK(printable("\x7f\xc2\x9b") == R"(\x7f\xc2\x9b)");                          // controls
  CHECK(printable("\xc0\xaf\xe0\x80\xaf") == R"(\xc0\xaf\xe0\x80\xaf)");          // too long
  CHECK(printable("\xed\xa0\x80\xef\xbf\xbf") == R"(\xed\xa0\x80\xef\xbf\xbf)");  // no characters
  CHECK(printable("\xf4\x90\x80\x80") == R"(\xf4\x90\x80\x80)");                  // past the last
  CHECK(printable("\xe2\x82z\xe2\x82") == R"(\xe2\x82z\xe2\x82)");                // cut short
}

TEST_CASE("written JSON may be UTF-16, in either order") {
  for (const bool little : {true, false}) {
    const std::string bytes = utf16(u"{\"\u00e9\": \"\U0001f600\"} // \u4e16\r\n", little);
    CHECK(parse_written_json(bytes, "f") == Json{{"\u00e9", "\U0001f600"}});
    CHECK(parse_written_json(bytes + "\n", "f") == parse_written_json(bytes, "f"));
    CHECK_THROWS_WITH(parse_written_json(utf16(u"\"\xd83d\"", little), "f"), ContainsSubstring("f: broken UTF-16"));
    CHECK_THROWS_WITH(parse_written_json(utf16(u"", little), "f"), ContainsSubstring("f: line 1"));
    CHECK_THROWS_WITH(parse_written_json(bytes.substr(2), "f"), ContainsSubstring("save it as UTF-8"));  // no mark
  }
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

TEST_CASE("a replaced file keeps its mode, through a link too") {
  namespace fs = std::filesystem;
  const tests::Scratch folder;
  write_file(folder / "file", {"old"});
  fs::create_symlink(folder / "file", folder / "link");
  for (const auto mode : {fs::perms{0600}, fs::perms{0666}, fs::perms{0750}}) {
    fs::permissions(folder / "file", mode);
    write_file(folder / "link", {"new"});
    CHECK(fs::status(folder / "file").permissions() == mode);
  }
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

TEST_CASE("the lowest index's error wins even if it comes last") {
  const auto fail = [](std::size_t i) {
    if (i == 0) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    parallel_for(2, [i](std::size_t j) { throw InputError("item {}.{}", i, j); });
  };
  CHECK_THROWS_WITH(parallel_for(10, fail), "item 0.0");
}

TEST_CASE("nested loops from several threads use all the allowed threads, and no more") {
  std::mutex mutex;
  int working = 0, most = 0;
  const auto count = [&](int change) {
    const std::scoped_lock lock(mutex);
    most = std::max(most, working += change);
  };
  const auto loops = [&] {
    parallel_for(2, [&](std::size_t) {
      parallel_for(40, [&](std::size_t) {
        count(1);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
        count(-1);
      });
    });
  };
  loops();
  CHECK(most == kThreads);
  std::jthread other(loops);
  loops();
  other.join();
  CHECK(most == kThreads);
}

TEST_CASE("threads that wait for a slow call, or for the next loop, do not spin") {
  const std::clock_t start = std::clock();
  const auto nap = [](std::size_t i) { std::this_thread::sleep_for(std::chrono::milliseconds(i == 0 ? 20 : 200)); };
  parallel_for(2, [&](std::size_t i) { parallel_for(2 * i, nap); });
  nap(1);
  CHECK(std::clock() - start < CLOCKS_PER_SEC / 10);
}

TEST_CASE("a forked child can still loop") {
  parallel_for(10, [](std::size_t) {});
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    std::atomic<int> calls = 0;
    parallel_for(10, [&](std::size_t) { ++calls; });
    _exit(calls);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WEXITSTATUS(status) == 10);
}

TEST_CASE("an index of patterns finds what each of them would") {
  const Strings patterns{"layers.1", "*.mlp", "layers.1.mlp.up", "layers.10", "layers.1", "layers.?", "", "head[0]"};
  const PatternIndex index(patterns);
  for (const char* name : {"layers.1.mlp.up.weight", "layers.1", "layers.10.mlp", "layers", "head[0].bias", ".x", ""}) {
    std::vector<std::size_t> covering;
    for (std::size_t i = 0; i < patterns.size(); ++i) {
      if (covers(patterns[i], name)) covering.push_back(i);
    }
    CAPTURE(name);
    CHECK(index.covering(name) == covering);
    CHECK(index.matches(name) == matches_any(patterns, name));
  }
}
