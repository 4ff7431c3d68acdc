"""Time, profile, tune and compare attention kernels. `fa_bench.cli.main` is the command."""
