"""Operations in plain torch. They are twins of the Triton kernels, and the CPU backend runs most of them as well."""
