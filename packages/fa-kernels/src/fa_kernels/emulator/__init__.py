"""Runs the real kernel source on a CPU, and fails where a GPU would. See docs/emulator.md."""
