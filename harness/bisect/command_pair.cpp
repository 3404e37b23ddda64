#include <algorithm>
#include <fmt/ranges.h>
#include <wordexp.h>

#include "harness/bisect/search.h"
#include "harness/core/error.h"

namespace gradparity::bisect {
namespace {

// A variable, a flag with its values, or another word.
struct Piece {
  std::string name;
  Strings words;
};

bool is_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0 && word[1] != '.';
}

bool is_script(const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); }

// A word that is no flag is named after its place among such words, so that two scripts or configurations pair up.
std::vector<Piece> pieces_of(const Strings& words) {
  std::vector<Piece> pieces;
  std::map<std::string, int> seen;
  for (std::size_t i = words[0] == "env" ? 1 : 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool has_value = word.find('=') != std::string::npos;
    const bool is_open =
        !pieces.empty() && is_flag(pieces.back().words[0]) && pieces.back().words[0].find('=') == std::string::npos;
    if (is_open && !is_flag(word) && !is_script(word) && (!has_value || pieces.back().words.size() == 1)) {
      pieces.back().words.push_back(word);
      continue;
    }
    std::string name = is_flag(word) || has_value ? word.substr(0, word.find('='))
                       : is_script(word)          ? "script"
                                                  : "word";
    if (const int count = ++seen[name]; count > 1) name += fmt::format(" {}", count);
    pieces.push_back({std::move(name), {word}});
  }
  return pieces;
}

std::string text_of(const Strings& words) {
  Strings quoted;
  std::ranges::transform(words, std::back_inserter(quoted), shell_quote);
  return fmt::format("{}", fmt::join(quoted, " "));
}

}  // namespace

CommandPair::CommandPair(const Strings& good, const Strings& bad) {
  for (Piece& piece : pieces_of(good)) units_.push_back({piece.name, std::move(piece.words), {}});
  std::ptrdiff_t next = 0;  // what only the bad one has goes behind what it follows there
  for (Piece& piece : pieces_of(bad)) {
    auto unit = std::ranges::find(units_, piece.name, &Unit::name);
    if (unit == units_.end()) unit = units_.insert(units_.begin() + next, {piece.name});
    unit->bad = std::move(piece.words);
    next = unit - units_.begin() + 1;
  }
  for (const Unit& unit : units_) {
    if (unit.good == unit.bad) continue;
    const std::string change = unit.bad.empty() ? "no " + text_of(unit.good) : text_of(unit.bad);
    settings_.push_back({unit.name, {text_of(unit.good), text_of(unit.bad)}, change});
  }
}

Strings CommandPair::command(const Json& values) const {
  Strings words{"env"};  // for the variables before it
  for (const Unit& unit : units_) {
    const bool is_bad = values.contains(unit.name) && values[unit.name] == text_of(unit.bad);
    std::ranges::copy(is_bad ? unit.bad : unit.good, std::back_inserter(words));
  }
  return words;
}

Strings words_of(const std::string& command, std::string_view flag) {
  wordexp_t found{};
  const int error = wordexp(command.c_str(), &found, WRDE_NOCMD);
  const Strings words = error == 0 ? Strings(found.we_wordv, found.we_wordv + found.we_wordc) : Strings{};
  if (error == 0) wordfree(&found);
  if (words.empty())
    throw InputError(
        "{}: give one command, with its quotes closed and no |, ;, &, <, > or $(...); put those in a script", flag);
  return words;
}

}  // namespace gradparity::bisect
