"""Where we reach into Dynamo, for what a backend is not told. Every change here is undone."""
