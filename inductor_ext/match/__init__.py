"""A Dynamo graph in, attention sites out. Nothing here knows of Triton."""
