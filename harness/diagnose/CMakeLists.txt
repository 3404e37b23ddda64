# Each file of rules/ defines the rule of its name, so the list of files gives the declarations too.
file(GLOB rules CONFIGURE_DEPENDS rules/*.cpp)
file(GLOB parts CONFIGURE_DEPENDS decision/*.cpp evidence/*.cpp rules/*/*.cpp)
list(TRANSFORM rules REPLACE "^.*/([^/]*)\\.cpp$" "Answer \\1(const Question& asked)@end@\n" OUTPUT_VARIABLE declared)
list(JOIN declared "" declared)
set(end ";")
file(CONFIGURE OUTPUT rules.inc CONTENT "#pragma once\n#include \"harness/diagnose/rules/rule.h\"\nnamespace gradparity::diagnose::rules {\n${declared}}\n" @ONLY)

gradparity_library(diagnose
  SOURCES causes.cpp inspect.cpp judge.cpp names.cpp overrides.cpp step_judge.cpp trace.cpp ${parts} ${rules}
  LINK gradparity::compare)
target_include_directories(gradparity_diagnose PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
