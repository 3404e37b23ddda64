# `cmake --install`, the CPack archive, and what `find_package(gradparity)` finds.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradparity)
set(data_dir ${CMAKE_INSTALL_DATADIR}/gradparity)
set(bundle_dir ${CMAKE_INSTALL_LIBDIR}/gradparity)

# The light program carries every library that the system lacks, so that it always starts, and can say what the engine
# is missing. The engine finds LibTorch and MPI where they were at build time, or on LD_LIBRARY_PATH.
file(RELATIVE_PATH to_bundle /${CMAKE_INSTALL_BINDIR} /${bundle_dir})
set_target_properties(gradparity PROPERTIES INSTALL_RPATH "$ORIGIN/${to_bundle}")
install(TARGETS gradparity RUNTIME_DEPENDENCY_SET light RUNTIME)
install(RUNTIME_DEPENDENCY_SET light PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread)\\.so" POST_EXCLUDE_REGEXES "^/lib" "^/usr/lib"
        LIBRARY DESTINATION ${bundle_dir})

install(DIRECTORY scenarios DESTINATION ${data_dir})
install(FILES reports/report.schema.json DESTINATION ${data_dir}/reports)
install(DIRECTORY docs DESTINATION ${data_dir})
install(FILES README.md DESTINATION ${data_dir})
install(DIRECTORY harness reference DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradparity FILES_MATCHING PATTERN "*.h")

install(TARGETS ${judge_libraries} EXPORT judge)
install(EXPORT judge NAMESPACE gradparity:: DESTINATION ${package_dir})
if(GRADPARITY_ENGINE)
  get_property(engine_libraries GLOBAL PROPERTY GRADPARITY_LIBRARIES)
  list(REMOVE_ITEM engine_libraries ${judge_libraries})
  set_target_properties(gradparity-engine PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gradparity-engine RUNTIME)
  install(TARGETS ${engine_libraries} EXPORT engine)
  install(EXPORT engine NAMESPACE gradparity:: DESTINATION ${package_dir})
  install(FILES third_party/torch.cmake DESTINATION ${package_dir})
endif()

# The static libraries may need a newer C++ library than the user's compiler has.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6 OUTPUT_VARIABLE cxx_library
                OUTPUT_STRIP_TRAILING_WHITESPACE)
get_target_property(fmt_location fmt::fmt LOCATION)
cmake_path(REPLACE_FILENAME fmt_location libstdc++.so.6 OUTPUT_VARIABLE beside_fmt)
if(EXISTS ${beside_fmt})
  set(cxx_library ${beside_fmt})
endif()

configure_package_config_file(cmake/gradparityConfig.cmake.in gradparityConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(gradparityConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradparityConfig.cmake ${PROJECT_BINARY_DIR}/gradparityConfigVersion.cmake
        DESTINATION ${package_dir})

set(CPACK_GENERATOR TGZ)
include(CPack)
