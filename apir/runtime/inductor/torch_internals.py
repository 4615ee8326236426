"""The uses of PyTorch's private API in running Inductor."""


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()
