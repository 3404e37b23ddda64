gradparity_library(isolation
  SOURCES caches.cpp call_handler.cpp call_server.cpp call_table.cpp caller.cpp confinement.cpp
          job_start.cpp large_files.cpp listings.cpp mailbox.cpp posix.cpp programs.cpp scratch_folder.cpp stores.cpp
          supervisor.cpp tracer.cpp view.cpp view_editor.cpp
  LINK gradparity::core)

# These are loaded into every program of a job, so they need the C library alone.
function(gradparity_preloaded name)
  gradparity_module(${name} preload/client.cpp preload/unchanged.cpp ${ARGN})
  target_compile_options(${name} PRIVATE -O2 -fno-exceptions -fno-sanitize=all -fvisibility=hidden -U_FORTIFY_SOURCE)
  target_link_options(${name} PRIVATE -fno-sanitize=all)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
endfunction()
gradparity_preloaded(gradparity-view preload/join.cpp preload/lookups.cpp)
gradparity_preloaded(gradparity-divert preload/files.cpp preload/folders.cpp preload/large_files.cpp
                     preload/programs.cpp preload/system_calls.cpp)
