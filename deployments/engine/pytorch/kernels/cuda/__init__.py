"""Triton kernels, each behind a function of tensors. None reads a value back, so all can be captured.

Under `TRITON_INTERPRET=1` they run on CPU tensors. An integer that changes from step to step is named in
`do_not_specialize`, or some value of it would have the kernel compiled again in the middle of serving.
"""
