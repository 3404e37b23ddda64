gradparity_library(report
  SOURCES abbreviate.cpp blocks.cpp html.cpp json.cpp junit.cpp markdown.cpp outputs.cpp privacy.cpp progress.cpp
          report.cpp summary.cpp terminal.cpp
  LINK gradparity::diagnose)

# The version and the page's template are compiled in, so that the program needs no file beside it.
set(page "")
foreach(name page.html page.css charts.js mesh.js samples.js page.js)
  set(source ${PROJECT_SOURCE_DIR}/reports/template/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(APPEND page "{\"${name}\", R\"template(${text})template\"},\n")
endforeach()
file(CONFIGURE OUTPUT page.inc CONTENT "@page@" @ONLY)
file(CONFIGURE OUTPUT version.inc CONTENT "\"@PROJECT_VERSION@\"\n" @ONLY)
target_include_directories(gradparity_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
