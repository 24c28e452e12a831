"""Vector code as Python expressions: running one prints its LLVM instructions."""
