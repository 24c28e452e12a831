"""Our ops to Triton templates. Importing this registers the lowerings."""

from inductor_ext.lowering import ops  # noqa: F401
