"""Compiles and launches fold.cu, with the NVRTC that PyTorch's wheel brings and the driver. No toolkit is needed."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

SOURCE = Path(__file__).with_name("fold.cu")
# Is given the grid, the threads of a block, and the kernel's arguments, which all have 64 bits.
Launch = Callable[[tuple[int, int], int, Sequence[int]], None]


def _call(function: Any, *arguments: Any) -> None:
    if code := function(*arguments):
        raise OSError(f"{function.__name__} returned {code}")


def compile_for(nvrtc: ctypes.CDLL, capability: tuple[int, int]) -> bytes:
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    _call(nvrtc.nvrtcCreateProgram, ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)
    try:
        options = (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)
        _call(nvrtc.nvrtcCompileProgram, program, len(options), options)
        _call(nvrtc.nvrtcGetCUBINSize, program, ctypes.byref(size))
        binary = ctypes.create_string_buffer(size.value)
        _call(nvrtc.nvrtcGetCUBIN, program, binary)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return binary.raw


def load(device: torch.device) -> Launch:
    """Raises OSError where it cannot be had. The launch goes to the device's current stream."""
    if device.type != "cuda" or not torch.version.cuda:
        raise OSError("it is no NVIDIA GPU")
    nvrtc, driver = ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}"), ctypes.CDLL("libcuda.so.1")
    binary = compile_for(nvrtc, torch.cuda.get_device_capability(device))
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the device's context this thread's
        _call(driver.cuModuleLoadData, ctypes.byref(module), binary)
        _call(driver.cuModuleGetFunction, ctypes.byref(function), module, b"gradparity_fold")

    def launch(grid: tuple[int, int], threads: int, arguments: Sequence[int]) -> None:
        values = [ctypes.c_int64(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with torch.cuda.device(device):
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            _call(driver.cuLaunchKernel, function, *grid, 1, threads, 1, 1, 0, stream, pointers, None)

    return launch
