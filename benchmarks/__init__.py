"""`python -m benchmarks` times torch-tiles beside its peers; `benchmarks.tune` searches tile sizes."""
