// What the scheduler needs of the copy engine.
#pragma once

namespace fa::emulator {

// At the end of a block: its shared memory must be free of copies, and its stores reach memory.
void finish_bulk_copies();

}  // namespace fa::emulator
