#include <atomic>
#include <cstdlib>
#include <dlfcn.h>
#include <mpi.h>
#include <thread>

#include "harness/comm/mpi/link.h"
#include "harness/comm/watchdog.h"

namespace gradparity::comm::mpi {
namespace {

std::atomic<const WorldOptions*> guarded = nullptr;

// Says that MPI failed, and gives the exit code.
int report_failure(const WorldOptions* options) {
  const int code = report_fatal(
      options != nullptr ? *options : WorldOptions{},
      {.message = "MPI could not start, so there is no verdict; check what it printed and its settings, such as "
                  "OMPI_MCA_pml and OMPI_MCA_btl, or run without a launcher on --backend threads"});
  // mpirun can hang if one process ends while another is still connecting to it, so slower ones get a moment.
  if (launcher_rank()) std::this_thread::sleep_for(std::chrono::seconds(1));
  return code;
}

void end_if_guarded() {
  if (const WorldOptions* options = guarded.exchange(nullptr)) std::_Exit(report_failure(options));
}

}  // namespace

StartGuard::StartGuard(const WorldOptions& options) {
  guarded = &options;
  std::atexit(end_if_guarded);  // for libraries that give up by calling exit
}

StartGuard::~StartGuard() { guarded = nullptr; }

void start() {
  // Where it can, Open MPI then returns its error.
  setenv("OMPI_MCA_mpi_initial_errhandler", "mpi_errors_return", 0);
  int threading = 0;
  if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading) != MPI_SUCCESS) {
    std::_Exit(report_failure(guarded.exchange(nullptr)));
  }
  for (MPI_Comm comm : {MPI_COMM_WORLD, MPI_COMM_SELF}) MPI_Comm_set_errhandler(comm, MPI_ERRORS_ARE_FATAL);
}

// When a component is missing, Open MPI skips every error handler: it hands exit 1 to the launcher through this
// function of PMIx, and calls _exit. Defining it here is the one way to put our code in its place.
extern "C" [[gnu::weak]] int PMIx_Abort(int status, const char* message, void* processes, std::size_t count) {
  const WorldOptions* options = guarded.exchange(nullptr);
  if (options != nullptr) status = report_failure(options);
  const auto real = reinterpret_cast<decltype(&PMIx_Abort)>(dlsym(RTLD_NEXT, "PMIx_Abort"));
  const int result = real != nullptr ? real(status, message, processes, count) : -1;
  if (options != nullptr) std::_Exit(status);
  return result;
}

}  // namespace gradparity::comm::mpi
