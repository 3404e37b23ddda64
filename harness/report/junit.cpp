#include <sstream>

#include "harness/report/formats.h"
#include "harness/report/terminal.h"

namespace gradparity::report {
namespace {

std::string details(const std::vector<Block>& blocks) {
  std::string text;
  for (const Block& block : blocks) {
    std::istringstream lines(to_terminal(block, {.verbose = true}));
    for (std::string line; std::getline(lines, line);) text += escape_xml(line) + '\n';
  }
  return text;
}

std::string test_case(const std::string& suite, const std::string& name, const std::string& cause,
                      const std::vector<Block>& blocks) {
  const std::string& status = blocks[0].status;
  const std::string message = escape_xml(blocks[0].title);
  std::string body;
  if (status == "pass") {
    body = fmt::format("<system-out>{}</system-out>", details(blocks));
  } else if (status == "refused") {
    body = fmt::format(R"(<skipped message="{}"/>)", message);
  } else {
    body = fmt::format(R"(<{0} type="{1}" message="{2}">{3}</{0}>)", status == "fail" ? "failure" : "error",
                       escape_xml(cause), message, details(blocks));
  }
  return fmt::format("    <testcase classname=\"{}\" name=\"{}\" time=\"0\">\n      {}\n    </testcase>\n", suite,
                     escape_xml(name), body);
}

}  // namespace

std::string to_junit(const Report& report) {
  const std::string suite = escape_xml(report.name.empty() ? "gradparity" : report.name);
  std::map<std::string, int> counts;
  std::string cases;
  for (const Run& run : report.runs) {
    const auto& findings = run.judgement.findings;
    cases += test_case(suite, run.layout + " " + run.precision,
                       findings.empty() ? status_of(run) : findings[0].cause.name(), blocks_of(run));
    ++counts[status_of(run)];
  }
  // CI shows green unless a case is red, and an interrupted sweep may hold only passes, or no run at all.
  if (outcome_of(report) != diagnose::Verdict::pass && counts["fail"] + counts["inconclusive"] == 0) {
    const Summary summary = summarize(report);
    cases += test_case(suite, "verdict", summary.status, {summary.whole});
    ++counts[summary.status];
  }
  // A report holds no durations, but some CI pages show NaN where `time` is missing.
  const std::string totals = fmt::format(R"(tests="{}" failures="{}" errors="{}" time="0")",
                                         counts["pass"] + counts["fail"] + counts["inconclusive"] + counts["refused"],
                                         counts["fail"], counts["inconclusive"]);
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="gradparity" {0}>
  <testsuite name="{1}" {0} skipped="{5}">
    <properties>
      <property name="command" value="{2}"/>
      <property name="versions" value="{3}"/>
    </properties>
{4}  </testsuite>
</testsuites>
)",
                     totals, suite, escape_xml(report.command), escape_xml(provenance(report)), cases,
                     counts["refused"]);
}

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (char letter : printable(text)) {
    switch (letter) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      default: escaped += letter;
    }
  }
  return escaped;
}

}  // namespace gradparity::report
