"""From a kernel's description to its cubin. Nothing here needs torch or a GPU."""
