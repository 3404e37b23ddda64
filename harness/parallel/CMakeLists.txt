gradparity_library(parallel
  SOURCES autograd.cpp collectives.cpp context.cpp ddp.cpp fsdp.cpp gradient_buffer.cpp optimizer.cpp placement.cpp
          rank.cpp shard.cpp tensor_parallel.cpp
  LINK gradparity::reference gradparity::comm
  PCH reference)
