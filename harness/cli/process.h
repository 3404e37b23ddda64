// This process's place under a launcher.
#pragma once

namespace gradparity::cli {

// As the launcher's environment variables tell, so without starting MPI. Alone, this is process 0 of 1.
int process_index();
int process_count();

}  // namespace gradparity::cli
