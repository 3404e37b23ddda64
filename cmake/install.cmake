# `cmake --install`, the CPack archive, and what `find_package(gradparity)` finds.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradparity)
set(data_dir ${CMAKE_INSTALL_DATADIR}/gradparity)
set(bundle_dir ${CMAKE_INSTALL_LIBDIR}/gradparity)

# The light program carries every library that the system lacks, so that it always starts, and can say what the engine
# is missing. The engine finds LibTorch and MPI where they were at build time, or on LD_LIBRARY_PATH.
file(RELATIVE_PATH to_bundle /${CMAKE_INSTALL_BINDIR} /${bundle_dir})
# Run paths are linked in as installed: to change them later CMake would pad them with entries that mean the working
# folder.
set(as_installed BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(gradparity PROPERTIES INSTALL_RPATH "$ORIGIN/${to_bundle}" ${as_installed})
install(TARGETS gradparity RUNTIME)
get_property(modules GLOBAL PROPERTY GRADPARITY_MODULES)
install(TARGETS ${modules} LIBRARY DESTINATION ${CMAKE_INSTALL_BINDIR})
foreach(library fmt::fmt hwy::hwy simdjson::simdjson)
  get_target_property(kind ${library} TYPE)
  get_target_property(location ${library} LOCATION)
  if(NOT kind STREQUAL SHARED_LIBRARY OR location MATCHES "^(/usr)?/lib")
    continue()
  endif()
  install(IMPORTED_RUNTIME_ARTIFACTS ${library} LIBRARY DESTINATION ${bundle_dir})
  # Such a library may need a newer C++ runtime than the system's, which then lies beside it.
  foreach(name libgcc_s.so.1 libstdc++.so.6)
    cmake_path(REPLACE_FILENAME location ${name} OUTPUT_VARIABLE beside)
    if(EXISTS ${beside})
      file(REAL_PATH ${beside} cxx_library)
      install(PROGRAMS ${cxx_library} DESTINATION ${bundle_dir} RENAME ${name})
    endif()
  endforeach()
endforeach()

install(DIRECTORY scenarios DESTINATION ${data_dir})
install(FILES reports/report.schema.json DESTINATION ${data_dir}/reports)
install(DIRECTORY python DESTINATION share/gradparity PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs DESTINATION ${data_dir})
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${data_dir})

# The headers that docs/install.md names, and those that they include.
set(judge_headers
  harness/capture/capture.h harness/capture/key.h harness/capture/record.h harness/capture/safetensors.h
  harness/capture/step.h harness/core/box.h harness/core/collective.h harness/core/dtype.h harness/core/enums.h
  harness/core/error.h harness/core/fields.h harness/core/files.h harness/core/json.h harness/core/json_tree.h
  harness/core/mesh.h harness/core/text.h
  harness/diagnose/judge.h harness/diagnose/judgement.h harness/diagnose/names.h harness/report/formats.h
  harness/report/report.h harness/report/summary.h harness/report/terminal.h)
set(engine_headers
  harness/run/engine.h harness/scenario/layout.h harness/scenario/precision.h harness/scenario/scenario.h
  reference/blueprint.h reference/context.h reference/model.h reference/random.h reference/routing.h reference/tensor.h
  reference/watcher.h)
set(with_headers FILE_SET HEADERS DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradparity)

target_sources(gradparity_core INTERFACE FILE_SET HEADERS FILES ${judge_headers})
install(TARGETS ${judge_libraries} EXPORT judge ${with_headers})
install(EXPORT judge NAMESPACE gradparity:: DESTINATION ${package_dir})
if(GRADPARITY_ENGINE)
  get_property(engine_libraries GLOBAL PROPERTY GRADPARITY_LIBRARIES)
  list(REMOVE_ITEM engine_libraries ${judge_libraries})
  set_target_properties(gradparity-engine PROPERTIES ${as_installed})
  install(TARGETS gradparity-engine RUNTIME)
  target_sources(gradparity_run INTERFACE FILE_SET HEADERS FILES ${engine_headers})
  install(TARGETS ${engine_libraries} EXPORT engine ${with_headers})
  install(EXPORT engine NAMESPACE gradparity:: DESTINATION ${package_dir})
  install(FILES third_party/torch.cmake DESTINATION ${package_dir})
endif()

configure_package_config_file(cmake/gradparityConfig.cmake.in gradparityConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(gradparityConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradparityConfig.cmake ${PROJECT_BINARY_DIR}/gradparityConfigVersion.cmake
        DESTINATION ${package_dir})

set(CPACK_GENERATOR TGZ)
include(CPack)
