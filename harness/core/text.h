// Patterns, suggestions, and the wording of numbers and lists.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradparity::inline core {

using Strings = std::vector<std::string>;

// Whether all of `text` fits `pattern`, in which * stands for any run of characters and ? for one.
bool matches(std::string_view pattern, std::string_view text);
bool matches_any(const Strings& patterns, std::string_view text);

// Whether `pattern` fits the dotted `name` or a module that holds it: "layers.0" covers "layers.0.mlp.up.weight".
bool covers(std::string_view pattern, std::string_view name);
bool covers_any(const Strings& patterns, std::string_view name);

// `did you mean "layers"? Valid: dim, layers, heads`
std::string suggest(std::string_view word, const Strings& valid);

// The stretches between the separators, the empty ones too.
Strings split(std::string_view text, char separator);
// Lower case, without white space.
std::string squeeze(std::string_view text);

struct Character {
  char32_t code = 0;
  std::size_t bytes = 1;
};

// The character that starts `text`, unless that is empty or starts with broken UTF-8.
std::optional<Character> first_character(std::string_view text);

// JSON text with the same value, in which the invisible characters that reorder the text around them are escapes.
std::string escape_bidi_controls(std::string_view json);

// Control characters and broken UTF-8 as \xNN, so that users' text cannot steer a terminal.
std::string printable(std::string_view text);

// An error's message without the stack trace that LibTorch appends.
std::string without_trace(std::string_view message);

// One argument as a POSIX shell must be given it.
std::string shell_quote(std::string_view argument);

std::string counted(std::int64_t count, std::string_view noun);  // "1 rank", "4 ranks"
std::string scientific(double value);                            // "2.1e-2"
std::string in_bytes(double bytes);                              // "1.5 GiB"
std::string list_ranks(const std::vector<int>& ranks);           // "rank 2", "ranks 0-3, 6"; ascending input

// "a", "a and b", "a, b and c"; past `most` of them, "a, b and 7 more".
std::string in_words(const Strings& items, const std::string& conjunction = "and", std::size_t most = 12);

// "step 2", "steps 0 to 2", "steps 0, 50 and 100", or "none". They must rise.
std::string list_steps(const std::vector<std::int64_t>& steps);

// A list of patterns that is searched many times. Captures list thousands of plain names, which are looked up.
class PatternIndex {
 public:
  PatternIndex() = default;
  explicit PatternIndex(const Strings& patterns);

  void add(const std::string& pattern);
  bool empty() const { return count_ == 0; }

  // As `matches_any`.
  bool matches(std::string_view text) const;

  // The places, in order, of the patterns that `covers` holds for.
  std::vector<std::size_t> covering(std::string_view name) const;

 private:
  std::map<std::string, std::vector<std::size_t>, std::less<>> plain_, wild_;
  std::size_t count_ = 0;
};

}  // namespace gradparity::inline core
