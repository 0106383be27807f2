"""An interpreter of the machine code of Intel's Xe GPUs. It models results, and never time.

It is a witness against xetile's lowering, its lane emulator and Intel's compiler, so it imports nothing else of xetile.
Its rules come from the vISA manual and the sources of Intel's graphics compiler, and from the Khronos extensions for 2D
block messages.
"""
