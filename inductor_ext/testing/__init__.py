"""Working without a GPU: run the kernels in Triton's interpreter, or compile them for one."""

from inductor_ext.testing.interpreter import use_interpreter

__all__ = ["use_interpreter"]
