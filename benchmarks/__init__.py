"""`python -m benchmarks` times us beside our peers; `benchmarks.tune` searches tile sizes."""
