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
foreach(library fmt::fmt hwy::hwy libuv::libuv)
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
install(FILES README.md CHANGELOG.md DESTINATION ${data_dir})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/public-headers.txt)
file(STRINGS cmake/public-headers.txt headers REGEX "^[^#]")
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  if(EXISTS ${PROJECT_SOURCE_DIR}/compat/${header})
    set(header compat/${header})
  endif()
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gradparity/${folder})
endforeach()

install(TARGETS ${judge_libraries} EXPORT judge)
install(EXPORT judge NAMESPACE gradparity:: DESTINATION ${package_dir})
install(FILES third_party/Findlibuv.cmake DESTINATION ${package_dir})
if(GRADPARITY_ENGINE)
  get_property(engine_libraries GLOBAL PROPERTY GRADPARITY_LIBRARIES)
  list(REMOVE_ITEM engine_libraries ${judge_libraries})
  set_target_properties(gradparity-engine PROPERTIES ${as_installed})
  install(TARGETS gradparity-engine RUNTIME)
  install(TARGETS ${engine_libraries} EXPORT engine)
  install(EXPORT engine NAMESPACE gradparity:: DESTINATION ${package_dir})
  install(FILES third_party/torch.cmake DESTINATION ${package_dir})
endif()

configure_package_config_file(cmake/gradparityConfig.cmake.in gradparityConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(gradparityConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradparityConfig.cmake ${PROJECT_BINARY_DIR}/gradparityConfigVersion.cmake
        DESTINATION ${package_dir})

set(CPACK_GENERATOR TGZ)
include(CPack)
