// What the launchers are asked for in a reference.

#include <catch2/catch_test_macros.hpp>

#include "harness/launch/job.h"

using namespace gradparity;
using launch::as_one_process;

TEST_CASE("mpirun starts one process, and the script keeps its own flags") {
  CHECK(as_one_process({"mpirun", "-np", "4", "--bind-to", "none", "python", "train.py", "-n", "4"}, false) ==
        Strings{"mpirun", "-n", "1", "--bind-to", "none", "python", "train.py", "-n", "4"});
}

TEST_CASE("deepspeed is given nothing for which it would ignore the one visible GPU") {
  const Strings plain{"deepspeed", "--hostfile", "", "train.py", "--num_gpus", "2"};
  CHECK(as_one_process({"deepspeed", "--include", "localhost:4,5", "train.py", "--num_gpus", "2"}, true) == plain);
  CHECK(as_one_process({"deepspeed", "--num_gpus=2", "-H", "hosts", "train.py", "--num_gpus", "2"}, true) == plain);
  CHECK(as_one_process({"deepspeed", "--include", "localhost:0,1", "train.py"}, false) ==
        Strings{"deepspeed", "--hostfile", "", "--num_gpus", "1", "train.py"});
}

TEST_CASE("accelerate goes through torchrun where it has GPUs") {
  const Strings command{"accelerate", "launch", "--num_processes", "8", "train.py"};
  CHECK(as_one_process(command, true) == command);
  CHECK(as_one_process(command, false) == Strings{"accelerate", "launch", "--num_processes=1", "train.py"});
}
