#include <limits>

#include "harness/core/fields.h"
#include "harness/core/text.h"
#include "harness/diagnose/decision/sweep.h"
#include "harness/report/formats.h"
#include "harness/report/json_fields.h"

namespace gradparity::report {
namespace {

using diagnose::Verdict;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
bool is_set(const T& value) {
  if constexpr (requires { value.empty(); }) {
    return !value.empty();
  } else if constexpr (std::is_same_v<T, bool> || kIs<T, std::optional>) {
    return static_cast<bool>(value);
  } else {
    return true;
  }
}

// Puts short members on one line, as a tensor's are, so that the file can be read and searched with line tools.
std::string enclose(char open, const Strings& members, char close) {
  constexpr std::size_t kLongestLine = 240;
  std::string line = fmt::format("{}{}{}", open, fmt::join(members, ", "), close);
  if (line.size() <= kLongestLine && line.find('\n') == std::string::npos) return line;
  std::string text(1, open);
  for (const std::string& member : members) {
    text += text.size() == 1 ? "\n  " : ",\n  ";
    for (char letter : member) letter == '\n' ? text += "\n  " : text += letter;
  }
  return text + '\n' + close;
}

std::string write_json(const Json& value) {
  if (!value.is_structured()) return dump(value);
  Strings members;
  for (const auto& [key, member] : value.items()) {
    members.push_back((value.is_object() ? dump(key) + ": " : "") + write_json(member));
  }
  return value.is_object() ? enclose('{', members, '}') : enclose('[', members, ']');
}

// JSON has no NaN or infinity. These spellings are the ones that Python's float() and JavaScript's Number() read.
std::string write_real(double value, bool rounded) {
  if (std::isnan(value)) return R"("NaN")";
  if (std::isinf(value)) return value > 0 ? R"("Infinity")" : R"("-Infinity")";
  return rounded ? fmt::format("{:.6g}", value) : fmt::format("{}", value);
}

template <class T>
std::string write(const T& value, bool rounded = false) {
  if constexpr (std::is_same_v<T, Json>) {
    return write_json(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return write_real(value, rounded);
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
    return dump(value);
  } else if constexpr (std::is_enum_v<T>) {
    return dump(name_of(value));
  } else if constexpr (kIs<T, diagnose::Named>) {
    return dump(value.name());
  } else if constexpr (kIs<T, std::optional>) {
    return write(*value);
  } else if constexpr (kIs<T, std::vector>) {
    Strings members;
    for (const auto& item : value) members.push_back(write(item, rounded));
    return enclose('[', members, ']');
  } else if constexpr (kIs<T, std::map>) {
    Strings members;
    for (const auto& [key, item] : value) members.push_back(dump(key) + ": " + write(item));
    return enclose('{', members, '}');
  } else {
    Strings members;
    if constexpr (std::is_same_v<T, Report>) members.push_back(fmt::format("\"format\": {}", kFormat));
    each_field(value, [&](const char* name, const auto& member, Presence presence) {
      if (presence == Presence::if_set && !is_set(member)) return;
      // Tensors' errors are most of a report, and their later digits say nothing.
      members.push_back(fmt::format("\"{}\": {}", name, write(member, std::is_same_v<T, diagnose::TensorResult>)));
    });
    return enclose('{', members, '}');
  }
}

double read_real(const Value& value) {
  if (value.json() == "NaN") return std::numeric_limits<double>::quiet_NaN();
  if (value.json() == "Infinity") return kInfinity;
  return value.json() == "-Infinity" ? -kInfinity : value.number(-kInfinity, kInfinity);
}

template <class T>
void read(const Value& value, T& into) {
  if constexpr (std::is_same_v<T, Json>) {
    into = value.json();
  } else if constexpr (std::is_same_v<T, double>) {
    into = read_real(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    into = value.boolean();
  } else if constexpr (std::is_integral_v<T>) {
    into = static_cast<T>(value.integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else if constexpr (std::is_same_v<T, std::string>) {
    into = value.string();
  } else if constexpr (std::is_same_v<T, DType>) {
    const auto dtype = parse_dtype(value.string());
    if (!dtype) value.refuse("not a dtype; give one such as fp32");
    into = *dtype;
  } else if constexpr (std::is_enum_v<T>) {
    into = *value_named<T>(value.choice(names_of(into)));
  } else if constexpr (kIs<T, diagnose::Named>) {
    into = T(value.string());
  } else if constexpr (kIs<T, std::optional>) {
    read(value, into.emplace());
  } else if constexpr (kIs<T, std::vector>) {
    for (const Value& item : value.items()) read(item, into.emplace_back());
  } else if constexpr (kIs<T, std::map>) {
    for (const std::string& key : value.keys()) read(value[key], into[key]);
  } else {
    each_field(into, [&](const char* name, auto& member, Presence presence) {
      const Value field = value[name];
      if (!field && presence == Presence::required) field.refuse("missing, so this is no whole report; write it again");
      if (field) read(field, member);
    });
  }
}

// A report that says "pass" above a failure would turn into a green page.
void check_verdicts(const Report& report, const Value& document) {
  const std::vector<Value> runs = document["runs"].items();
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const diagnose::Judgement& judgement = report.runs[i].judgement;
    if (judgement.verdict == Verdict::pass && !judgement.findings.empty()) {
      runs[i]["verdict"].refuse("says pass, but the run has findings, so the report is damaged; write it again");
    }
  }
  if (report.verdict == Verdict::pass && diagnose::decision::overall_verdict(report.runs) != Verdict::pass) {
    document["verdict"].refuse("says pass, but the runs do not, so the report is damaged; write it again");
  }
}

}  // namespace

std::string to_json(const Report& report) { return escape_bidi_controls(write(report)) + '\n'; }

Report from_json(std::string_view text, const std::string& source) {
  const Json json = parse_written_json(text, source);
  const Value document(json, source);
  if (!json.is_object() || !(document["runs"] || document["verdict"] || document["format"])) {
    document.refuse("not a report; give the file that --json wrote");
  }
  if (const Index format = document["format"].integer(1); format > kFormat) {
    document["format"].refuse(
        fmt::format("format {} is newer than this program, which reads up to {}; upgrade gradparity", format, kFormat));
  }
  if (document["model"] && !document["runs"]) document.refuse("a scenario, not a report; give it to `gradparity run`");
  Report report;
  read(document, report);
  check_verdicts(report, document);
  return report;
}

}  // namespace gradparity::report
