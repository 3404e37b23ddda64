// This process's place under mpirun or srun, as their environment variables tell, so without starting MPI.
#pragma once

#include <optional>

namespace gradparity::inline core {

std::optional<int> launcher_rank();  // none if no launcher started it
int launcher_size();                 // 1 then

}  // namespace gradparity::inline core
