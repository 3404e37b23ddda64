// Every process that a job starts, whatever session it moves to.
#pragma once

namespace gradparity::isolation {

// Sends the signal to all descendants of this process, parents first. Orphans are among them if it is a subreaper.
void signal_descendants(int signal);

}  // namespace gradparity::isolation
