"""Runs the compiled PTX of Mosaic GPU kernels in NumPy, by the rules of the PTX ISA. It tells nothing of time.

It checks the bounds and alignment of every access, races between warps in shared memory and between blocks in global
memory, and the fences and waits of TMA and wgmma. `launch.emulated` is the way in.
"""
